/** Ranges, views, indexes and expiry. */

import assert from "node:assert/strict";
import { globSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";

import type { RangeOptions } from "applyonce";

import {
  expectCode,
  listKeys,
  replicate,
  testDefaultEngine,
  testEachEngine,
  waitUntil,
} from "./support.ts";

testEachEngine("ranges have the bounds of lmdb, and are lazy and consistent", async (fixture) => {
  const table = fixture.open().table("t");
  const range = table.getRange();
  await Promise.all(Array.from({ length: 1000 }, (_, key) => table.put(key, { key })));
  const cases: [RangeOptions, number[]][] = [
    [{ start: 2, end: 5 }, [2, 3, 4]],
    [{ start: 2, end: 5, exclusiveStart: true, inclusiveEnd: true }, [3, 4, 5]],
    [{ start: 5, end: 2, reverse: true }, [5, 4, 3]],
    [{ reverse: true, offset: 20, limit: 2 }, [979, 978]],
    [{ start: 5, end: 2 }, []],
    [{ limit: 0 }, []],
    [{ offset: 998 }, [998, 999]],
    [{ offset: Infinity }, []],
  ];
  for (const [options, expected] of cases) {
    assert.deepEqual(listKeys(table.getRange(options)), expected);
    assert.deepEqual([...table.getKeys(options)], expected);
  }
  const odd = range.filter(({ key }) => Number(key) % 2).map(({ value }) => value);
  assert.deepEqual(odd.slice(0, 2).asArray, [{ key: 1 }, { key: 3 }]);

  let count = 0;
  for await (const entry of range) {
    if (count === 0) await table.clear();
    assert.equal(entry.key, count++);
  }
  assert.equal(count, 1000);
  assert.deepEqual([...range], []);
});

testEachEngine("getKeys and offset load no values", async (fixture) => {
  const store = fixture.open();
  await store.table<Buffer>("t").put(1, Buffer.alloc(300 << 10));
  await store.table("t").put(2, {});
  await store.close();
  const table = fixture.open().table("t");
  for (const path of globSync(join(fixture.getPath(), "values", "*"))) truncateSync(path);
  assert.throws(() => [...table.getRange()], expectCode("ERR_STORAGE"));
  assert.deepEqual([...table.getKeys()], [1, 2]);
  assert.deepEqual(listKeys(table.getRange({ offset: 1 })), [2]);
});

// RocksDB's block checksums would report the corruption before the record is decoded.
testDefaultEngine("a damaged record is a storage error, also within an offset", async (fixture) => {
  const store = fixture.open();
  const key = "the key that precedes the row";
  await store.table("t").put(key, { v: 1 });
  await store.close();
  for (const path of globSync(join(fixture.getPath(), "**", "data.mdb"))) {
    const bytes = readFileSync(path);
    const offset = bytes.indexOf(key) + key.length;
    writeFileSync(path, bytes.fill(0xff, offset, offset + 16));
  }
  const table = fixture.open().table("t");
  const isDamaged = expectCode("ERR_STORAGE", /damaged record/);
  assert.throws(() => table.get(key), isDamaged);
  assert.throws(() => [...table.getKeys({ offset: 1 })], isDamaged);
});

testEachEngine("Date bounds outside the years 0 to 9999 are clamped", async (fixture) => {
  const store = fixture.open();
  await store.createIndex("byTime", { table: "t", fields: ["time"] });
  const times = ["0000-01-01T00:00:00Z", "2027-01-08T00:00:00Z", "9999-12-31T23:59:59.999Z"];
  await Promise.all(times.map((time, key) => store.table("t").put(key, { time: new Date(time) })));
  const [min, max] = [new Date(-8.64e15), new Date(8.64e15)];
  const cases: [RangeOptions<Date>, number[]][] = [
    [{ start: new Date(0), end: max }, [1, 2]],
    [{ start: min, end: max, exclusiveStart: true }, [0, 1, 2]],
    [{ start: max, end: min, reverse: true }, [2, 1, 0]],
    [{ start: min, end: max, offset: 2 }, [2]],
    [{ start: max }, []],
    [{ end: min, inclusiveEnd: true }, []],
  ];
  for (const [options, expected] of cases) {
    assert.deepEqual(listKeys(store.index("byTime").getRange(options)), expected);
  }
});

testEachEngine("a view does not change until it is closed", async (fixture) => {
  const store = fixture.open();
  await store.table("t").put("k", { v: 1 });
  const view = store.view();
  await store.table("t").put("k", { v: 2 });
  assert.deepEqual(view.table("t").get("k"), { v: 1 });
  view.close();
  assert.throws(() => view.table("t").get("k"), expectCode("ERR_VIEW_EXPIRED"));
});

testEachEngine("a declared index finds records by their fields", async (fixture) => {
  const store = fixture.open();
  const users = store.table("users");
  await users.put("ada", { city: "Oslo", age: 36n, born: new Date(5), email: "a" });
  await store.createIndex("byAge", { table: "users", fields: ["city", "age"] });
  await store.createIndex("byBirth", { table: "users", fields: ["born"] });
  await store.createIndex("byEmail", { table: "users", fields: ["email"], unique: true });
  await users.put("bob", { city: "Oslo", age: 9, born: new Date(1e12) });
  await users.put("eve", { city: "Ostia", age: 101 });

  const byAge = store.index("byAge");
  assert.deepEqual(listKeys(byAge.find("Oslo")), ["bob", "ada"]);
  assert.deepEqual(listKeys(byAge.getRange({ equal: ["Oslo"], start: 18 })), ["ada"]);
  assert.deepEqual(listKeys(byAge.getRange({ prefix: "Ost" })), ["eve"]);
  assert.deepEqual(listKeys(byAge.getRange({ reverse: true, limit: 2 })), ["eve", "ada"]);
  assert.deepEqual(listKeys(store.index("byBirth").getRange({ start: new Date(6) })), ["bob"]);

  await assert.rejects(users.put("x", { email: "a" }), expectCode("ERR_UNIQUE_VIOLATION"));
  const put = { op: "put", table: "users", key: 1, fields: { email: "a" } } as const;
  await store.apply({ origin: "b", logKey: 1, writes: [put] });
  const violation = { table: "users", values: ["a"], keys: [1, "ada"] };
  assert.deepEqual(await store.listViolations("byEmail"), [violation]);
  assert.equal(await store.dropIndex("byAge"), true);
  assert.throws(() => [...byAge.find("Oslo")], expectCode("ERR_UNKNOWN_INDEX"));
});

testEachEngine("computed entries follow the winning write on every replica", async (fixture) => {
  const [store, replica] = [fixture.open(), fixture.open({ node: "b" })];
  for (const node of [store, replica]) {
    await node.createIndex("words", { table: "notes", computed: true });
  }
  const notes = store.table<unknown>("notes");
  await notes.put(1, Buffer.from("opaque"), { index: { words: ["red", "fox"] } });
  await notes.put(2, { text: "hen" }, { index: { words: ["blue"] } });
  await notes.patch(2, { index: { words: ["red", "hen"] } });
  await notes.put(3, {}, { index: { words: ["red", "forgotten-word"] } });
  await notes.put(1, {}, { version: 5, index: { words: ["late"] } });
  await notes.forget(3, { requestor: "r", basis: "b" });
  await replicate(store, replica);

  for (const node of [store, replica]) {
    const values = node
      .index("words")
      .find("red")
      .map(({ value }) => value);
    assert.deepEqual([...values], [Buffer.from("opaque"), { text: "hen" }]);
    assert.deepEqual(listKeys(node.index("words").getRange()), [1, 2, 1, 2]);
    assert.deepEqual(node.table("notes").get(1), Buffer.from("opaque"));
  }
  await store.purge();
  assert.equal(fixture.filesContain("forgotten-word"), false);
});

testEachEngine("a record expires at its time unless it is renewed", async (fixture) => {
  const table = fixture.open().table("t");
  const expiresAt = Date.now() + 300.5;
  await Promise.all([
    table.put("short", { v: 1 }, { expiresAt }),
    table.put("renewed", { v: 1 }, { expiresAt: Date.now() + 30_000 }),
    table.patch("renewed", { expiresAt: new Date(4e12) }),
  ]);
  await waitUntil(() => table.get("short") === undefined);
  assert.ok(Date.now() + 1 >= expiresAt);
  assert.partialDeepStrictEqual(table.inspect("short"), { state: "expired", expiresAt });
  assert.equal(table.getEntry("renewed")?.expiresAt, 4e12);
});

testEachEngine("a stub does not pass for a missing record, and can be filled", async (fixture) => {
  const table = fixture.open().table("t");
  await table.invalidate("k", { name: "kept" });
  assert.throws(() => table.get("k"), expectCode("ERR_NO_BODY"));
  const stub = table.inspect("k");
  assert.deepEqual(
    [stub.state, stub.value, stub.stubFields],
    ["stub", undefined, { name: "kept" }],
  );
  assert.equal(await table.fill(stub, { name: "kept", body: 1 }), true);
  assert.deepEqual(table.get("k"), { name: "kept", body: 1 });
  await table.invalidate("k");
  assert.equal(await table.fill(stub, { stale: true }), false);
});
