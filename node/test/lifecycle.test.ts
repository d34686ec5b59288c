/** Opening and closing, worker threads, exits and panics. */

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { on } from "node:events";
import { symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";

import { type Store, open } from "applyonce";

import { type Fixture, expectCode, testDefaultEngine, testEachEngine } from "./support.ts";

const WRITER = join(import.meta.dirname, "writer.ts");
/** A debug build of the addon panics on this name. */
const PANIC_NAME = "\0inject a panic";

function runWriter(fixture: Fixture, ending: string) {
  const args = [WRITER, fixture.getPath(), fixture.engine, ending];
  return spawnSync(process.execPath, args, { encoding: "utf8" });
}

function getCount(store: Store, key = "count"): number {
  return store.table<{ value: number }>("t").get(key)?.value ?? 0;
}

/** Terminates a writer once it has acknowledged `count` increments of `key`. */
async function terminateWriter(fixture: Fixture, key: string, count: number): Promise<void> {
  const worker = new Worker(WRITER, { argv: [fixture.getPath(), fixture.engine, "never", key] });
  for await (const [acknowledged] of on(worker, "message")) {
    if (acknowledged === count) break;
  }
  await worker.terminate();
}

testEachEngine("handles to one directory share a store until the last closes", async (fixture) => {
  const first = fixture.open();
  symlinkSync(fixture.getPath(), fixture.getPath("link"));
  const second = open(fixture.getPath("link"));
  assert.throws(() => open(fixture.getPath(), { node: "b" }), expectCode("ERR_MISMATCH", /node/));
  const table = first.table("t");
  const unawaited = table.put("k", { v: 1 });
  await Promise.all([first.close(), first.close()]);
  assert.equal((await unawaited).duplicate, false);
  assert.throws(() => table.get("k"), expectCode("ERR_CLOSED"));
  await assert.rejects(table.put("k", {}), expectCode("ERR_CLOSED"));
  await assert.rejects(first.getStatus(), expectCode("ERR_CLOSED"));

  assert.deepEqual(second.table("t").get("k"), { v: 1 });
  assert.match(runWriter(fixture, "return").stderr, /code: 'ERR_IN_USE',\s+retryable: true/);
  await second.close();
  assert.equal(runWriter(fixture, "return").status, 0);
});

testDefaultEngine("a failed open names its cause, and leaves the path usable", async (fixture) => {
  writeFileSync(fixture.getPath("file"), "");
  assert.throws(() => open(fixture.directory), expectCode("ERR_NOT_A_STORE"));
  assert.throws(() => open(7 as never), expectCode("ERR_INVALID"));
  assert.throws(() => fixture.open({ engine: "x" as never }), expectCode("ERR_INVALID", /engine/));
  await fixture.open().close();
  assert.throws(() => fixture.open({ engine: "rocksdb" }), expectCode("ERR_MISMATCH"));
  assert.equal(fixture.open().node, "a");
});

testEachEngine("terminated workers lose no write, and leave the store open", async (fixture) => {
  const store = fixture.open({ bufferBytes: 64 << 10 });
  const keys = ["first", "second", "third"];
  await Promise.all(keys.map((key, index) => terminateWriter(fixture, key, 5 + index)));
  for (const [index, key] of keys.entries()) assert.ok(getCount(store, key) >= 5 + index);
  await store.table("t").forget("first", { requestor: "r", basis: "b" });
  // It would wait for a backup that a worker had left running.
  assert.equal((await store.purge()).length, 1);
});

testEachEngine("a terminated worker releases a store that only it had open", async (fixture) => {
  await terminateWriter(fixture, "count", 10);
  assert.equal(runWriter(fixture, "return").status, 0);
  assert.ok(getCount(fixture.open()) >= 40);
});

const ENDINGS = { return: 0, exit: 0, "exit-with-worker": 0, throw: 1, kill: "SIGKILL" };
for (const [ending, expectedStatus] of Object.entries(ENDINGS)) {
  testEachEngine(`a store that is open at "${ending}" loses no write`, async (fixture) => {
    const { status, signal, stdout, stderr } = runWriter(fixture, ending);
    assert.equal(status ?? signal, expectedStatus, stderr);
    assert.doesNotMatch(stderr, /panicked/);
    assert.ok(stdout.endsWith("\n30\n"));
    const store = fixture.open();
    assert.ok(ending === "exit-with-worker" ? getCount(store) >= 30 : getCount(store) === 30);
    assert.deepEqual(await store.verify(), []);
  });
}

testEachEngine("a panic fails only its own call", async (fixture) => {
  const store = fixture.open();
  const table = store.table("t");
  const panicking = store.transaction(async (transaction) => {
    transaction.table("t").put("rolled back", {});
    await transaction.table("t").get("rolled back");
    transaction.table(PANIC_NAME).remove("k");
  });
  const writes = [table.put(1, {}), store.table(PANIC_NAME).remove("k"), table.put(2, {})];
  const results = await Promise.allSettled(writes);
  assert.deepEqual(
    results.map((result) => result.status),
    ["fulfilled", "rejected", "fulfilled"],
    "the addon must be a debug build: npm run build -- --debug",
  );
  await assert.rejects(panicking, expectCode("ERR_PANIC"));
  await assert.rejects(store.dropIndex(PANIC_NAME), expectCode("ERR_PANIC"));
  assert.throws(() => store.table(PANIC_NAME).get("k"), expectCode("ERR_PANIC"));
  await table.put(3, {});
  assert.deepEqual([...table.getKeys()], [1, 2, 3]);
});
