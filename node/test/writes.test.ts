/** Batching, backpressure, conditions and transactions. */

import assert from "node:assert/strict";
import { mock } from "node:test";

import type { Outcome, ReplicatedTransaction, Transaction } from "applyonce";

import { Batcher } from "../src/batcher.ts";
import type { NativeHandle } from "../src/native.ts";
import { expectCode, testDefaultEngine, testEachEngine } from "./support.ts";

function buildAdd(logKey: number, amount = 1): ReplicatedTransaction {
  const add = { logins: amount };
  return { origin: "b", logKey, writes: [{ op: "patch", table: "users", key: "ada", add }] };
}

testEachEngine("a transaction takes effect once, also after a reopen", async (fixture) => {
  let store = fixture.open();
  const { duplicate, writes } = await store.apply(buildAdd(7));
  assert.deepEqual({ duplicate, writes }, { duplicate: false, writes: ["applied"] });
  assert.deepEqual(store.table("users").get("ada"), { logins: 1 });
  await store.close();

  store = fixture.open();
  assert.equal((await store.apply(buildAdd(7))).duplicate, true);
  await assert.rejects(store.apply(buildAdd(7, 2)), {
    name: "StoreError",
    code: "ERR_IDENTITY_CONFLICT",
    retryable: false,
  });
  assert.deepEqual(store.table("users").get("ada"), { logins: 1 });
});

testEachEngine("the writes of one turn commit in order, and fail alone", async (fixture) => {
  const store = fixture.open();
  const users = store.table("users");
  const results = await Promise.allSettled([
    store.apply(buildAdd(1)),
    store.apply(buildAdd(1.5)),
    users.patch("ada", { set: { name: "Ada" } }),
    users.patch("ada", { add: { name: 1 } }),
    store.apply(Buffer.from("not a transaction")),
    store.apply({ origin: "c", logKey: 1, writes: [{ op: "delete", table: "users" } as never] }),
    users.put("bob", { broken: () => 1 }),
    store.applyBatch([]),
    store.applyBatch([buildAdd(1), buildAdd(9)]),
  ]);
  const codes = results.map((result) =>
    result.status === "rejected" ? (result.reason as { code: string }).code : "ok",
  );
  const invalid = "ERR_INVALID";
  const expected = ["ok", invalid, "ok", "ERR_NOT_A_NUMBER", invalid, invalid, invalid, "ok", "ok"];
  assert.deepEqual(codes, expected);
  const batch = (results.at(-1) as PromiseFulfilledResult<Outcome[]>).value;
  assert.deepEqual([batch[0]?.duplicate, batch[1]?.duplicate], [true, false]);
  assert.deepEqual(users.get("ada"), { logins: 2, name: "Ada" });
});

testDefaultEngine("the writes of one turn share one native call", async () => {
  const submit = mock.fn(() => Promise.resolve([" [0,0,0]", null]));
  const batcher = new Batcher({ submit } as unknown as NativeHandle, 1 << 20);
  const enqueue = () =>
    new Promise((resolve, reject) => {
      batcher.enqueue(() => undefined, { count: 1, resolve, reject });
    });
  const first = [enqueue(), enqueue()];
  await Promise.resolve();
  await Promise.all([...first, enqueue()]);
  assert.equal(submit.mock.callCount(), 1);
});

testEachEngine("a producer that never yields is slowed to the store's rate", async (fixture) => {
  const store = fixture.open({ maxQueuedBytes: 256 << 10 });
  const table = store.table<Buffer>("t");
  const value = Buffer.alloc(64 << 10);
  const writes = [];
  for (let key = 0; key < 200; key++) {
    writes.push(table.put(key, value));
    // Reads see only durable commits, so the queue holds at most the last few writes.
    if (key >= 6) assert.ok(table.get(key - 6), `write ${key - 6} is still queued`);
  }
  assert.equal(store.needsDrain, true);
  await store.drain();
  assert.equal(store.needsDrain, false);
  assert.equal((await Promise.all(writes)).length, 200);
});

testDefaultEngine("an unknown member is an error that names it", async (fixture) => {
  const store = fixture.open();
  const table = store.table("t");
  const typo = { typo: 1 } as never;
  const isTypo = expectCode("ERR_INVALID", /typo/);
  await assert.rejects(store.apply({ ...buildAdd(1), typo: 1 } as never), isTypo);
  await assert.rejects(table.put("k", {}, typo), isTypo);
  await assert.rejects(table.patch("k", typo), isTypo);
  await assert.rejects(table.setOptions(typo), isTypo);
  await assert.rejects(store.transaction(mock.fn(), typo), isTypo);
  assert.throws(() => table.getRange(typo), isTypo);
  assert.throws(() => store.changes(typo), isTypo);
  assert.throws(() => fixture.open(typo), isTypo);
  // This is where `lmdb` takes a version.
  await assert.rejects(table.put("k", {}, 5 as never), expectCode("ERR_INVALID"));
});

testEachEngine("a conditional write fails once the record has changed", async (fixture) => {
  const table = fixture.open().table("t");
  const ifRevision = table.inspect("k").revision;
  await table.put("k", { v: 1 }, { ifRevision });
  await assert.rejects(table.remove("k", { ifRevision }), expectCode("ERR_CHANGED"));
  await table.remove("k", { ifRevision: table.getEntry("k")?.revision });
  assert.equal(table.getEntry("k"), undefined);
  assert.equal(table.inspect("k").state, "deleted");
  const unconditional = table.put("k", {}, { ifRevision: table.getEntry("k")?.revision });
  await assert.rejects(unconditional, expectCode("ERR_INVALID"));
});

testEachEngine("a transaction reads its own writes, and is atomic", async (fixture) => {
  const store = fixture.open();
  await store.table("stock").put("kettle", { left: 1, name: "Kettle" });
  const sell = async (transaction: Transaction) => {
    const stock = transaction.table<{ left: number }>("stock");
    stock.patch("kettle", { add: { left: -1 } });
    transaction.table("sales").patch("kettle", { add: { count: 1 } });
    const kettle = await stock.get("kettle");
    if (!kettle || kettle.left < 0) throw new RangeError("sold out");
    return kettle;
  };
  assert.deepEqual(await store.transaction(sell), { left: 0, name: "Kettle" });
  await assert.rejects(store.transaction(sell), RangeError);
  assert.deepEqual(store.table("sales").get("kettle"), { count: 1 });
  assert.equal((await Array.fromAsync(store.readLog())).length, 2);

  const ended = await store.transaction((transaction) => transaction);
  await assert.rejects(ended.table("stock").get("kettle"), expectCode("ERR_CLOSED"));
});

testEachEngine("concurrent transactions on one record lose no update", async (fixture) => {
  const store = fixture.open();
  const increment = async (transaction: Transaction) => {
    const table = transaction.table<number>("t");
    table.put("k", ((await table.get("k")) ?? 0) + 1);
  };
  await Promise.all(Array.from({ length: 120 }, () => store.transaction(increment)));
  assert.equal(store.table<number>("t").get("k"), 120);

  const attempts = [1, 2].map(() => store.transaction(increment, { maxAttempts: 1 }));
  await assert.rejects(Promise.all(attempts), expectCode("ERR_CHANGED"));
});

testEachEngine("a transaction with the host's identity is committed once", async (fixture) => {
  const store = fixture.open();
  const options = { origin: "host", logKey: Date.now() + 0.5, provenance: { actor: "billing" } };
  const duplicates = [];
  for (let count = 0; count < 2; count++) {
    const { commit } = await store.transaction((transaction) => {
      transaction.table("t").patch("k", { add: { v: 1 } });
      return transaction;
    }, options);
    duplicates.push(commit?.duplicate);
  }
  assert.deepEqual(duplicates, [false, true]);
  assert.deepEqual(store.table("t").get("k"), { v: 1 });
  const [entry] = await Array.fromAsync(store.readLog());
  assert.partialDeepStrictEqual(entry && store.decodeTransaction(entry.bytes), options);
});

testEachEngine("table options and followers are enforced", async (fixture) => {
  const store = fixture.open({ tables: { users: { updateOnly: true } } });
  assert.deepEqual((await store.apply(buildAdd(1))).writes, ["no_record"]);
  const tags = store.table("tags");
  await tags.setOptions({ merge: "set_union" });
  await Promise.all([["b"], ["a", "b"]].map((all) => tags.patch("k", { merge: { all } })));
  assert.deepEqual(tags.get("k"), { all: ["a", "b"] });
  await tags.clear();
  assert.deepEqual(await store.listTables(), []);

  const follower = fixture.open({ node: "f", follower: true });
  await assert.rejects(follower.table("t").put("k", {}), expectCode("ERR_READ_ONLY"));
  const feed = store.readMissing(await follower.getReceipts());
  await assert.rejects(Array.fromAsync(feed), expectCode("ERR_MISMATCH", /table/));
});
