/**
 * Three processes that replicate in a ring, a → b → c → a:
 *
 *     node examples/ring/main.ts [lmdb|rocksdb]
 *
 * It replays the incident in which a re-delivered delete circled such a ring, and was logged on
 * every lap. Then it counts requests while each process is killed. It prints each replica's report.
 */

import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import type { ReplicatedTransaction, Write } from "applyonce";

import { ReplicaProcess } from "./replica-process.ts";

const REQUEST_COUNT = 300;
const CONCURRENT_REQUESTS = 20;
const ULP_MS = 2 ** -12;

const engine = process.argv[2] ?? "lmdb";
await using directory = await mkdtempDisposable(join(tmpdir(), "applyonce-ring-"));
const replicas = Object.entries({ a: "c", b: "a", c: "b" }).map(
  ([node, predecessor]) => new ReplicaProcess([directory.path, node, predecessor, engine]),
);

/** Waits until each replica has logged `count` transactions, and returns their reports. */
async function waitForLogs(count: number, minEchoCount = 0) {
  for (;;) {
    const reports = await Promise.all(replicas.map((replica) => replica.request("getReport")));
    const isComplete = reports.every((report) => report.loggedTransactionCount >= count);
    if (isComplete && reports.some((report) => report.echoCount >= minEchoCount)) return reports;
    await sleep(50);
  }
}

function buildIncident(): ReplicatedTransaction[] {
  const put = (key: string): Write => ({
    op: "put",
    table: "users",
    key,
    fields: { plan: "free" },
  });
  const remove = (key: string): Write => ({ op: "delete", table: "users", key });
  const start = Date.now();
  return [
    [put("ada"), put("bob"), put("eve"), put("kim")],
    [remove("ada")],
    [remove("bob"), put("bob"), remove("bob")],
    Array<Write>(50).fill(remove("eve")),
  ].map((writes, index) => ({ origin: "incident", logKey: start + index * ULP_MS, writes }));
}

async function deliver(replica: ReplicaProcess, transactions: ReplicatedTransaction[]) {
  await Promise.all(transactions.map((transaction) => replica.request("apply", transaction)));
}

/** Sends the increments, and kills `replica` when it has acknowledged `killAt` of them. */
async function countRequests(replica: ReplicaProcess, killAt: number): Promise<void> {
  let sentCount = 0;
  let acknowledgedCount = 0;
  const runClient = async () => {
    while (sentCount < REQUEST_COUNT) {
      await replica.request("increment", ++sentCount);
      if (++acknowledgedCount === killAt) await replica.killAndRestart();
    }
  };
  await Promise.all(Array.from({ length: CONCURRENT_REQUESTS }, runClient));
}

try {
  const incident = buildIncident();
  await Promise.all(replicas.map((replica) => replica.request("waitForPredecessor")));
  await deliver(replicas[0] as ReplicaProcess, incident);
  // The transactions go round the ring, and return to the first replica.
  await waitForLogs(incident.length, incident.length);
  await Promise.all(replicas.map((replica) => deliver(replica, incident)));
  await Promise.all(replicas.map((replica, index) => countRequests(replica, 50 + 70 * index)));
  // The receipts have survived the kills, so this logs nothing either.
  await Promise.all(replicas.map((replica) => deliver(replica, incident)));
  const reports = await waitForLogs(incident.length + replicas.length * REQUEST_COUNT);
  for (const report of reports) console.log(JSON.stringify(report));
} finally {
  await Promise.all(replicas.map((replica) => replica.kill()));
}
