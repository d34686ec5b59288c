/** Keys, values and versions come back as they were given. */

import assert from "node:assert/strict";
import { hash } from "node:crypto";
import { runInNewContext } from "node:vm";

import type { Key, ReplicatedTransaction } from "applyonce";
import { compareKeys } from "ordered-binary";

import { expectCode, listKeys, replicate, testDefaultEngine, testEachEngine } from "./support.ts";

const VALUES = [
  ...["", "plain", 'quote " and \\', "line\nbreak\0", "\x7f", "é😀", "\ud800", "x".repeat(5000)],
  ...[0, -0, 1, -7, 0.1, 1e20, -1e300, 5e-324, 2 ** 53, Number.MAX_SAFE_INTEGER, 0.1 + 0.2],
  ...[0n, 5n, -5n, 2n ** 53n, 2n ** 63n - 1n, -(2n ** 63n), 10n ** 400n],
  ...[true, false, null, new Date(0), new Date(-1e14), Buffer.alloc(0), Buffer.from([0, 255])],
  ...[[], [[1n], { z: new Date(5), a: Buffer.from("b") }], { $base64: "AA==" }, { $date: "x" }],
  ...[{ $$date: 1, $ref: 2 }, { "$index:a": [1] }, JSON.parse('{"__proto__":{"x":1}}') as object],
];

testEachEngine("values are intact as fields, nested, and as whole records", async (fixture) => {
  const store = fixture.open();
  const table = store.table<unknown>("t");
  const records = VALUES.flatMap((value) => [value, { field: value }, { field: [{ value }] }]);
  await Promise.all(records.map((record, key) => table.put(key, record)));

  const replica = fixture.open({ node: "b" });
  await replicate(store, replica);
  const rebuilt = fixture.open({ node: "c" });
  for await (const { bytes } of store.readLog()) {
    assert.deepEqual(store.encodeTransaction(store.decodeTransaction(bytes)), bytes);
    await rebuilt.apply(store.decodeTransaction(bytes));
  }
  for (const copy of [store, replica, rebuilt]) {
    const copiedTable = copy.table<unknown>("t");
    assert.deepEqual([...copiedTable.getRange().map((entry) => entry.value)], records);
    for (const [key, record] of records.entries()) {
      assert.deepEqual(copiedTable.get(key), record);
      assert.deepEqual(copiedTable.getEntry(key)?.value, record);
    }
  }
});

testDefaultEngine("a value that would not come back intact is refused", async (fixture) => {
  const table = fixture.open().table<unknown>("t");
  const cyclic: Record<string, unknown> = {};
  cyclic.self = cyclic;
  const values = [NaN, Infinity, new Map(), new Date(NaN), new Int32Array(1), Symbol(), cyclic];
  for (const value of [undefined, { "": 1 }, ...values, ...values.map((field) => ({ field }))]) {
    await assert.rejects(table.put("k", value), expectCode("ERR_INVALID"));
  }
  assert.equal(table.get("k"), undefined);
});

testDefaultEngine("values from another realm, as under Jest, are accepted", async (fixture) => {
  const table = fixture.open().table<unknown>("t");
  await table.put("k", runInNewContext("({ bytes: Uint8Array.of(7), list: [new Date(5)] })"));
  assert.deepEqual(table.get("k"), { bytes: Buffer.of(7), list: [new Date(5)] });
});

testDefaultEngine("add, max and min are exact on numbers and BigInts", async (fixture) => {
  const table = fixture.open().table("t");
  await table.put("k", { price: 0.1, large: 2n ** 62n, high: 3n, text: "a" });
  await table.patch("k", { add: { price: 0.2, large: 2n ** 62n }, max: { high: 4n } });
  await table.patch("k", { min: { low: -1.5 }, unset: ["text"] });
  assert.deepEqual(table.get("k"), { price: 0.3, large: 2n ** 63n, high: 4n, low: -1.5 });
});

testEachEngine("keys sort as ordered-binary sorts them", async (fixture) => {
  const table = fixture.open().table("t");
  const keys: Key[] = [false, true, -1e9, -1.5, 0, 2, [2, "a"], 10, 1e300, "", "\x01", "a"];
  keys.push(["a", 1], ["a", 2, "x"], ["a", "b"], "ab", "long ".repeat(100), "é", "😀");
  assert.deepEqual(keys.toSorted(compareKeys), keys);
  await Promise.all(keys.toReversed().map((key) => table.put(key, {})));
  assert.deepEqual(table.getKeys().asArray, keys);
  assert.deepEqual(listKeys(table.getRange({ start: ["a", 2], end: "ab" })), keys.slice(13, 15));
});

testDefaultEngine("a key can follow a large value of any length", async (fixture) => {
  for (let extraBytes = 0; extraBytes < 4; extraBytes++) {
    await using store = fixture.open();
    const table = store.table<Buffer>("t");
    await table.put(1, Buffer.alloc(200_000 + extraBytes));
    await table.put(2, Buffer.alloc(0));
  }
});

testDefaultEngine("binary keys come back as Buffers", async (fixture) => {
  const table = fixture.open().table("t", { keyEncoding: "binary" });
  const keys = [Buffer.from([0, 9]), Buffer.from("text"), Buffer.from([255])];
  await Promise.all(keys.map((key) => table.put(key, {})));
  assert.deepEqual([...table.getKeys()], keys);
});

testEachEngine("a Buffer key comes back as the same key on any handle", async (fixture) => {
  const store = fixture.open({ tables: { t: { captureChanges: true } } });
  const table = store.table<number>("t");
  const keys = [Buffer.from("13fe00000000000000ff", "hex"), Buffer.of(255, 1)];
  await Promise.all(keys.map((key, index) => table.put(key, index)));
  assert.deepEqual(listKeys(table.getRange()), keys);
  const batches = await Array.fromAsync(store.changes({ start: "oldest", follow: false }));
  assert.deepEqual(listKeys(batches.flatMap((batch) => batch.changes)), keys);

  const hashes = Array.from({ length: 2000 }, (_, index) => hash("sha256", `${index}`, "buffer"));
  await Promise.all(hashes.map((key, index) => table.put(key.subarray(index % 31), index)));
  for (const { key, value } of table.getRange()) assert.equal(table.get(key), value);
});

testDefaultEngine("-0 is the key 0, and an array of one number stays one", async (fixture) => {
  const table = fixture.open().table("t");
  await Promise.all([-0, 0, [-0, "a"], [1]].map((key) => table.put(key, {})));
  assert.deepEqual([...table.getKeys()], [0, [0, "a"], [1]]);
});

testDefaultEngine("a string key that would not come back intact is refused", async (fixture) => {
  const table = fixture.open().table("t");
  const padding = "k".repeat(63);
  for (const text of [`${padding}\0`, `${padding}\x04`, `${padding}\ud800`, "\udc00"]) {
    for (const key of [text, [1, text]]) {
      await assert.rejects(table.put(key, {}), expectCode("ERR_INVALID", /cannot contain/));
    }
  }
  const keys = [`${padding.slice(1)}\0`, `${padding}\x05`, `${padding}😀`];
  await Promise.all(keys.map((key) => table.put(key, {})));
  assert.deepEqual([...table.getKeys()], keys);
});

testDefaultEngine("a key past the limit or of another type is refused", async (fixture) => {
  const table = fixture.open().table("t");
  const keys = ["k".repeat(1025), "k".repeat(1e6), Array(9999).fill("k"), Buffer.alloc(1e6)];
  for (const key of [...keys, { secret: 1 }, undefined, []] as Key[]) {
    await assert.rejects(table.put(key, {}), expectCode("ERR_INVALID", /^(?!.*secret).*key/));
    assert.throws(() => table.get(key), expectCode("ERR_INVALID"));
  }
  await table.put("k".repeat(1024), {});
});

function addUlps(number: number, ulpCount: number): number {
  const floats = Float64Array.of(number);
  const bits = new BigInt64Array(floats.buffer);
  bits[0] = (bits[0] ?? 0n) + BigInt(ulpCount);
  return floats[0] ?? NaN;
}

function buildPut(logKey: number | bigint, key: Key = "k"): ReplicatedTransaction {
  return { origin: "b", logKey, writes: [{ op: "put", table: "t", key, value: logKey }] };
}

testEachEngine("float versions one ulp apart stay distinct, ordered and exact", async (fixture) => {
  const store = fixture.open();
  const table = store.table<number>("t");
  for (const base of [1e12, addUlps(2 ** 40, -2), Date.now() + 0.25]) {
    const logKeys = [1, 3, 0, 2].map((ulpCount) => addUlps(base, ulpCount));
    const outcomes = await store.applyBatch(logKeys.map((logKey) => buildPut(logKey, base)));
    const writeOutcomes = outcomes.flatMap((outcome) => outcome.writes);
    assert.deepEqual(writeOutcomes, ["applied", "applied", "superseded", "superseded"]);
    assert.equal(table.getEntry(base)?.version, addUlps(base, 3));
    const logged = await Array.fromAsync(store.readLog(), (entry) => entry.logKey);
    assert.deepEqual(logged.slice(-4), logKeys);
    assert.equal(await store.hasReceived({ origin: "b", logKey: addUlps(base, 3) }), true);
    assert.equal(await store.hasReceived({ origin: "b", logKey: addUlps(base, 4) }), false);
  }
  const ahead = Date.now() + 10_000.5;
  await store.apply(buildPut(ahead));
  assert.equal((await table.put("k", 1)).version, addUlps(ahead, 1));
});

testDefaultEngine("errors name float versions as the host gave them", async (fixture) => {
  const store = fixture.open();
  const version = Date.now() + 1e9 + 0.5;
  const error = { code: "ERR_VERSION_AHEAD", retryable: true, message: new RegExp(`${version}`) };
  await assert.rejects(store.apply(buildPut(version)), error);
  for (const logKey of [0, -1, 1.5, NaN, -1n, 2n ** 63n, "7" as never]) {
    await assert.rejects(store.apply({ origin: "b", logKey, writes: [] }), { code: "ERR_INVALID" });
  }
});

testDefaultEngine("a store with integer versions returns BigInts past 2^53", async (fixture) => {
  const store = fixture.open({ versionUnit: "sequence" });
  for (const logKey of [2 ** 52, 2n ** 60n + 1n]) {
    await store.apply(buildPut(logKey));
    assert.equal(store.table("t").getEntry("k")?.version, logKey);
  }
  await assert.rejects(store.apply(buildPut(1.7e12 + 0.5)), expectCode("ERR_INVALID", /sequence/));
  await assert.rejects(replicate(store, fixture.open({ node: "c" })), expectCode("ERR_MISMATCH"));
  await store.close();
  assert.equal((await fixture.open().getStatus()).versionUnit, "sequence");
});
