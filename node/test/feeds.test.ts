/** The change feed, the log, snapshots, backups and certificates. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createReadStream, createWriteStream } from "node:fs";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

import { type ChangeBatch, type Store, restore } from "applyonce";

import { expectCode, replicate, testEachEngine } from "./support.ts";

const CAPTURED = { tables: { t: { captureChanges: true } } };
const REQUEST = { requestor: "dsar-7", basis: "gdpr_art17" };

function summarize(batches: ChangeBatch[]): unknown[] {
  const changes = batches.flatMap((batch) => batch.changes);
  return changes.map((change) => [change.key, change.old.value, change.new.value]);
}

/** Writes more than a pipe's chunk and a feed's page can hold. */
async function writeLargeRecords(store: Store): Promise<void> {
  const table = store.table<Buffer>("large");
  await Promise.all(Array.from({ length: 40 }, (_, key) => table.put(key, randomBytes(50_000))));
}

testEachEngine("the change feed follows commits, and resumes at a cursor", async (fixture) => {
  let store = fixture.open(CAPTURED);
  const table = store.table("t");
  await table.put(["k", 1], { v: 1n });
  const feed = store.changes({ withView: true });
  const iterator = feed[Symbol.asyncIterator]();
  const next = iterator.next();
  const commit = await table.patch(["k", 1], { set: { v: 2 } });
  const { value: batch } = await next;
  assert.ok(batch);
  assert.deepEqual(feed.view?.table("t").get(["k", 1]), { v: 1n });
  assert.deepEqual(summarize([batch]), [[["k", 1], { v: 1n }, { v: 2 }]]);
  assert.deepEqual([batch.origin, batch.logKey], [commit.origin, commit.logKey]);
  await store.saveCursor("copy", batch.position);
  await Promise.all([table.remove(["k", 1]), table.put("other", {})]);
  await store.close();

  store = fixture.open();
  const resumed = store.changes({ cursor: "copy", prefix: "k", follow: false });
  assert.deepEqual(summarize(await Array.fromAsync(resumed)), [[["k", 1], { v: 2 }, undefined]]);
  const all = await Array.fromAsync(store.changes({ start: "oldest", follow: false }));
  assert.equal(summarize(all).length, 4);
  assert.throws(() => store.changes({ tables: ["u"] }), expectCode("ERR_NOT_CAPTURED"));
});

testEachEngine(
  "a waiting feed ends on close, abort, return or the store's close",
  async (fixture) => {
    const store = fixture.open(CAPTURED);
    const controller = new AbortController();
    const feeds = [store.changes(), store.changes({ signal: controller.signal }), store.changes()];
    const iterators = [...feeds, store.readLog({ follow: true })].map((feed) =>
      feed[Symbol.asyncIterator](),
    );
    const results = iterators.map((iterator) => iterator.next());
    feeds[0]?.close();
    controller.abort();
    await iterators[2]?.return?.();
    await Promise.all(results.slice(0, 3));
    await store.close();
    for (const result of results) assert.equal((await result).done, true);
  },
);

testEachEngine("a peer is sent what it lacks, and the log resumes at a cursor", async (fixture) => {
  const [store, peer] = [fixture.open(), fixture.open({ node: "b" })];
  await writeLargeRecords(store);
  assert.equal(await replicate(store, peer), 40);
  const { position = 0 } = await store.table("t").publish("topic", "hello");
  assert.equal(await peer.hasReceipts(await store.getReceipts()), false);
  assert.equal(await replicate(store, peer), 1);
  assert.equal(await peer.hasReceipts(await store.getReceipts()), true);
  assert.equal(await peer.getDigest(), await store.getDigest());

  await store.saveCursor("reader", position);
  const entries = await Array.fromAsync(store.readLog({ cursor: "reader" }));
  const writes = entries.flatMap((entry) => store.decodeTransaction(entry.bytes).writes);
  assert.deepEqual(writes, [{ op: "publish", table: "t", key: "topic", value: "hello" }]);
  await store.removeCursor("reader");
  assert.equal((await Array.fromAsync(store.readLog({ cursor: "reader" }))).length, 41);
  const malformed = store.readMissing(Buffer.from("junk"));
  await assert.rejects(Array.fromAsync(malformed), expectCode("ERR_INVALID"));
});

testEachEngine("a snapshot streams into the other engine", async (fixture) => {
  const store = fixture.open();
  const peer = fixture.open({ node: "b", engine: fixture.engine === "lmdb" ? "rocksdb" : "lmdb" });
  await writeLargeRecords(store);
  const snapshot = await buffer(store.snapshot());
  await assert.rejects(peer.install(snapshot.subarray(0, 600_000)), expectCode("ERR_BAD_STREAM"));
  function* failMidway() {
    yield snapshot.subarray(0, 600_000);
    throw new RangeError("the connection failed");
  }
  await assert.rejects(peer.install(failMidway()), RangeError);
  assert.deepEqual(await peer.listTables(), []);

  await peer.install(store.snapshot());
  assert.equal(await peer.getDigest(), await store.getDigest());
  const third = fixture.open({ node: "c" });
  await assert.rejects(replicate(peer, third), expectCode("ERR_NEEDS_SNAPSHOT"));
});

testEachEngine(
  "a large field streams in and out, and a failed source sets nothing",
  async (fixture) => {
    const table = fixture.open().table("videos");
    const content = randomBytes(3 << 20);
    await table.put(1, { title: "Intro" });
    function* failMidway() {
      yield content;
      throw new RangeError("the upload failed");
    }
    await assert.rejects(table.writeField(1, "content", failMidway()), RangeError);
    await assert.rejects(buffer(table.readField(1, "content")), expectCode("ERR_NO_FIELD"));

    await table.writeField(1, "content", [
      content.subarray(0, 5),
      Buffer.alloc(0),
      content.subarray(5),
    ]);
    assert.ok(content.equals(await buffer(table.readField(1, "content"))));
    assert.deepEqual(table.get(1), { title: "Intro", content });
  },
);

testEachEngine("an abandoned stream blocks neither a purge nor close", async (fixture) => {
  const store = fixture.open();
  await writeLargeRecords(store);
  const destroyed = store.backup();
  await once(destroyed, "readable");
  destroyed.destroy();
  await store.table("large").forget(0, REQUEST);
  assert.equal((await store.purge()).length, 1);

  const stalled = store.backup();
  await once(stalled, "readable");
  await store.close();
  await assert.rejects(buffer(stalled), expectCode("ERR_CLOSED"));
});

testEachEngine("a forget is certified, and survives the restore of a backup", async (fixture) => {
  const store = fixture.open();
  const table = store.table("t");
  await Promise.all([table.put(17, { email: "canary@example.org" }), table.put(18, { v: 1 })]);
  await pipeline(store.backup({ label: "nightly" }), createWriteStream(fixture.getPath("backup")));
  assert.equal(await table.getCertificate(17), undefined);
  const { version } = await table.forget(17, REQUEST);
  assert.equal((await table.getCertificate(17))?.stage, "logical");
  assert.equal(fixture.filesContain("canary@"), true);
  await store.purge();
  assert.equal(fixture.filesContain("canary@"), false);
  const certificate = await table.getCertificate(17);
  assert.partialDeepStrictEqual(certificate, {
    stage: "physical",
    forgets: [{ ...REQUEST, version }],
    earlierCopies: [{ label: "nightly" }],
  });
  assert.match(certificate?.text ?? "", /dsar-7/);

  const path = fixture.getPath("restored");
  await assert.rejects(restore(path, [], {} as never), expectCode("ERR_INVALID", /markers/));
  await assert.rejects(restore(path, [], { markers: "waived" }), expectCode("ERR_BAD_STREAM"));
  const backup = createReadStream(fixture.getPath("backup"));
  await using restored = await restore(path, backup, { markers: store.exportMarkers() });
  assert.equal(restored.table("t").inspect(17).state, "forgotten");
  assert.equal(restored.table("t").getEntry(18)?.version, table.getEntry(18)?.version);
  assert.deepEqual(await restored.verify(), []);
});

testEachEngine("the horizon refuses an unseen write below it", async (fixture) => {
  const store = fixture.open();
  const horizon = Date.now() - 1000.25;
  assert.equal(await store.hasReceipts(await store.promiseHorizon(horizon)), true);
  await store.advanceHorizon(horizon);
  await store.compact();
  assert.equal((await store.getStatus()).horizon.effective, horizon);
  const writes = [{ op: "delete", table: "t", key: "k" }] as const;
  const late = store.apply({ origin: "b", logKey: horizon, writes });
  await assert.rejects(late, expectCode("ERR_BELOW_HORIZON"));
});
