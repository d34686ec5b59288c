/** The order of transactions and commands, and how `drain` and `close` wait for them. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as waitForNextTurn, setTimeout as sleep } from "node:timers/promises";

import type { Transaction } from "applyonce";

import { CommandQueue } from "../src/command-queue.ts";
import type { NativeHandle, NativeResponse } from "../src/native.ts";
import { expectCode, testDefaultEngine, testEachEngine } from "./support.ts";

async function incrementSlowly(transaction: Transaction): Promise<void> {
  const table = transaction.table<number>("t");
  await sleep(20);
  table.put("k", ((await table.get("k")) ?? 0) + 1);
}

testEachEngine("a synchronous transaction commits in call order", async (fixture) => {
  const store = fixture.open();
  const table = store.table("t");
  const first = store.transaction((transaction) => {
    transaction.table("t").put("k", { v: 1 });
  });
  await Promise.all([first, table.put("k", { v: 2 })]);
  assert.deepEqual(table.get("k"), { v: 2 });
});

testEachEngine("drain and close wait for transactions and their retries", async (fixture) => {
  const store = fixture.open();
  const transactions = [1, 2].map(() => store.transaction(incrementSlowly));
  await store.drain();
  assert.equal(store.table<number>("t").get("k"), 2);

  transactions.push(...[1, 2].map(() => store.transaction(incrementSlowly)));
  const closed = store.close();
  await assert.rejects(store.transaction(incrementSlowly), expectCode("ERR_CLOSED"));
  await Promise.all([closed, ...transactions]);
  assert.equal(fixture.open().table<number>("t").get("k"), 4);
});

testDefaultEngine("a callback can await drain and close", async (fixture) => {
  const store = fixture.open();
  const closing = store.transaction(async (transaction) => {
    transaction.table("t").put("k", {});
    await store.drain();
    await store.close();
  });
  await assert.rejects(closing, expectCode("ERR_CLOSED"));
  assert.equal(fixture.open().table("t").get("k"), undefined);
});

testDefaultEngine("needsDrain counts transactions and commands", async (fixture) => {
  const store = fixture.open({ maxQueuedBytes: 64 << 10 });
  const putLargeValue = (transaction: Transaction) => {
    transaction.table<Buffer>("t").put("large", Buffer.alloc(40 << 10));
  };
  const producers: [number, () => Promise<unknown>][] = [
    [1, () => store.transaction(putLargeValue)],
    [5, () => store.transaction(incrementSlowly)],
    [40, () => store.saveCursor("c", 1)],
  ];
  for (const [count, produce] of producers) {
    const results = Array.from({ length: count }, produce);
    assert.equal(store.needsDrain, true);
    await store.drain();
    assert.equal(store.needsDrain, false);
    await Promise.all(results);
  }
});

testEachEngine("short commands take effect in call order", async (fixture) => {
  const store = fixture.open();
  await Promise.all(Array.from({ length: 40 }, (_, key) => store.table("t").put(key, {})));
  const positions = Array.from({ length: 40 }, (_, index) => index + 1);
  const statuses = positions.map(async (position) => {
    const [, status] = await Promise.all([store.saveCursor("c", position), store.getStatus()]);
    return status.cursors;
  });
  const expected = positions.map((position) => [["c", position]]);
  assert.deepEqual(await Promise.all(statuses), expected);
});

test("a command waits for a short command, even a failing one, but not a long one", async () => {
  const calls: PromiseWithResolvers<NativeResponse>[] = [];
  const runCommand = () => {
    const call = Promise.withResolvers<NativeResponse>();
    calls.push(call);
    return call.promise;
  };
  const queue = new CommandQueue({ runCommand } as unknown as NativeHandle);
  const commands = [{ purge: {} }, { evict: {} }, { verify: {} }, { fill: {} }, { evict: {} }];
  void Promise.allSettled(
    commands.map((command) => queue.run(command, undefined, Promise.resolve())),
  );
  await waitForNextTurn();
  assert.equal(calls.length, 2);
  calls[1]?.reject(new Error("injected failure"));
  await waitForNextTurn();
  assert.equal(calls.length, 4);
});
