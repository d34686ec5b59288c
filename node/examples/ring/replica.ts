/**
 * One replica of the ring. It follows its predecessor's log over a loopback socket, and serves its
 * own log to its successor. Nothing here filters by origin, so every transaction returns to the
 * replica that made it. There it is a duplicate, and is not logged or sent on again.
 */

import { once } from "node:events";
import { readFile, writeFile } from "node:fs/promises";
import { type AddressInfo, type Socket, connect, createServer } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { type OpenOptions, type ReplicatedTransaction, StoreError, open } from "applyonce";

import { readFrames, writeFrame } from "./frames.ts";

const HOST = "127.0.0.1";
const RECONNECT_DELAY_MS = 50;

const [directory = "", node = "", predecessor = "", engine] = process.argv.slice(2);
const store = open(join(directory, node), { node, engine } as OpenOptions);
const connected = Promise.withResolvers<undefined>();
let echoCount = 0;

/** A lost connection is expected, and the successor reconnects. Any other error is fatal. */
function ignoreConnectionError(error: unknown): void {
  if (error instanceof StoreError) throw error;
}

/** Sends what the successor's receipts lack, and then each further transaction. */
async function serveSuccessor(socket: Socket): Promise<void> {
  const closed = new AbortController();
  const { signal } = closed;
  socket.on("close", () => {
    closed.abort();
  });
  for await (const [receipts] of readFrames(socket)) {
    for await (const entry of store.readMissing(receipts as Buffer, { follow: true, signal })) {
      await writeFrame(socket, entry.bytes, signal);
    }
  }
}

async function followPredecessor(): Promise<void> {
  const port = Number(await readFile(join(directory, `${predecessor}.port`), "utf8"));
  const receipts = await store.getReceipts();
  await using socket = connect(port, HOST);
  await once(socket, "connect");
  await writeFrame(socket, receipts, AbortSignal.timeout(10_000));
  connected.resolve(undefined);
  for await (const frames of readFrames(socket)) {
    const outcomes = await store.applyBatch(frames);
    echoCount += outcomes.filter((outcome) => outcome.duplicate).length;
  }
}

/** What the parent process can request. */
const handlers = {
  waitForPredecessor: () => connected.promise,

  apply: (transaction: ReplicatedTransaction) => store.apply(transaction),

  /** The request's number is its identity, so a retry after a crash counts once. */
  increment: (requestNumber: number) =>
    store.transaction(
      (transaction) => {
        transaction.table("counters").patch("requests", { add: { [node]: 1, total: 1 } });
      },
      { origin: `client-${node}`, logKey: requestNumber },
    ),

  async getReport() {
    const log = await Array.fromAsync(store.readLog());
    const incident = log.filter((entry) => entry.origin === "incident");
    return {
      loggedTransactionCount: log.length,
      incidentWriteCounts: incident.map((entry) => entry.writes.length),
      users: [...store.table("users").getKeys()],
      counters: store.table("counters").get("requests"),
      digest: await store.getDigest(),
      echoCount,
    };
  },
};
export type Handlers = typeof handlers;

const server = createServer((socket) => void serveSuccessor(socket).catch(ignoreConnectionError));
await once(server.listen(0, HOST), "listening");
await writeFile(join(directory, `${node}.port`), String((server.address() as AddressInfo).port));

process.on("disconnect", () => process.exit());
process.on("message", ([id, name, argument]: [number, keyof Handlers, unknown]) => {
  void handlers[name](argument as never).then((result) => process.send?.([id, result]));
});
process.send?.("ready");

for (;;) {
  await followPredecessor().catch(ignoreConnectionError);
  await sleep(RECONNECT_DELAY_MS);
}
