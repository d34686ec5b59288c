/**
 * A program for `lifecycle.test.ts`, as a process or a worker. It keeps writes, a feed and a backup
 * in flight, prints each acknowledged count, and never closes the store.
 */

import { writeSync } from "node:fs";
import { Worker, parentPort } from "node:worker_threads";

import { type OpenOptions, open } from "applyonce";

const [path = "", engine, ending = "", key = "count"] = process.argv.slice(2);
const LAST_COUNT = 30;

if (ending === "exit-with-worker") {
  const worker = new Worker(import.meta.filename, { argv: [path, engine, "never"] });
  worker.on("message", (count: number) => {
    writeSync(1, `${count}\n`);
    if (count === LAST_COUNT) process.exit(0);
  });
} else {
  const options = { node: "a", engine, bufferBytes: 64 << 10 } as OpenOptions;
  const store = open(path, options);
  const table = store.table("t");
  await store.table<Buffer>("large").put(key, Buffer.alloc(2 << 20));
  store.backup().once("readable", () => undefined);
  if (ending !== "return") void Array.fromAsync(store.readLog({ follow: true }), () => undefined);

  for (let count = 1; ending !== "return" || count <= LAST_COUNT; count++) {
    await table.patch(key, { add: { value: 1 } });
    void table.put([key, count], { padding: "x".repeat(10_000) });
    if (parentPort) parentPort.postMessage(count);
    else writeSync(1, `${count}\n`);
    if (count === LAST_COUNT) {
      if (ending === "exit") process.exit(0);
      if (ending === "throw") throw new Error("an uncaught error");
      if (ending === "kill") process.kill(process.pid, "SIGKILL");
    }
  }
}
