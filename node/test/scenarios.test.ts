/** Known failure modes of replicated stores. Each runs in every order of its deliveries. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

import type { ReplicatedTransaction, Store } from "applyonce";

import { testEachEngine } from "./support.ts";

interface Scenario {
  name: string;
  deliveries: ReplicatedTransaction[];
  dump: unknown[];
  loggedWrites: number;
}

function parseScenario(line: string): Scenario {
  const toCamelCase = (name: string) =>
    name.replace(/_./, (match) => match.charAt(1).toUpperCase());
  return JSON.parse(
    line.replace(/"(log_key|client_time|logged_writes)"/g, toCamelCase),
  ) as Scenario;
}

function* listPermutations<T>(items: T[]): Generator<T[]> {
  if (items.length === 0) yield [];
  const distinct = new Map(items.map((item, index) => [JSON.stringify(item), index]));
  for (const index of distinct.values()) {
    for (const rest of listPermutations(items.toSpliced(index, 1))) {
      yield [items[index] as T, ...rest];
    }
  }
}

/** The records in the form of `applyonce dump`. */
async function dumpRecords(store: Store): Promise<unknown> {
  const entries = (await store.listTables()).flatMap((name) => [...store.table(name).getRange()]);
  const records = entries.map(({ table, key, state, value, stubFields, residency }) => {
    const isOmitted = state === "relocated" && Object.keys(stubFields ?? {}).length === 0;
    return { table, key, state, fields: isOmitted ? undefined : (value ?? stubFields), residency };
  });
  return JSON.parse(JSON.stringify(records));
}

const lines = readFileSync(new URL("scenarios.jsonl", import.meta.url), "utf8")
  .trim()
  .split("\n");
assert.equal(lines.length, 24);

for (const scenario of lines.map(parseScenario)) {
  testEachEngine(scenario.name, async (fixture) => {
    let orderCount = 0;
    for (const deliveries of listPermutations(scenario.deliveries)) {
      const node = `node-${orderCount++}`;
      let store = fixture.open({ node });
      const seen = new Set<string>();
      for (const [index, delivery] of deliveries.entries()) {
        const identity = `${delivery.origin} ${delivery.logKey}`;
        assert.equal((await store.apply(delivery)).duplicate, seen.has(identity));
        seen.add(identity);
        // Each order reopens the store after a different delivery.
        if (index === orderCount % deliveries.length) {
          await store.close();
          store = fixture.open({ node });
        }
      }
      assert.deepEqual(await dumpRecords(store), scenario.dump);
      const log = await Array.fromAsync(store.readLog());
      const writes = log.flatMap((entry) => store.decodeTransaction(entry.bytes).writes);
      assert.equal(writes.length, scenario.loggedWrites);
      await store.close();
    }
  });
}
