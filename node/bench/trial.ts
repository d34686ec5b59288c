/** Measures one handler, in a process of its own, and prints a `TrialResult` as JSON. */

import assert from "node:assert/strict";
import { createHash } from "node:crypto";

import { HANDLERS, type HandlerName } from "./handlers.ts";
import { BATCH_SIZE, type Delivery, INDEXED_FIELD, Workload } from "./workload.ts";

export interface TrialOptions {
  handler: HandlerName;
  path: string;
  seed: number;
  recordCount: number;
  transactionCount: number;
}

export interface Measurement {
  rate: number;
  /** The CPU time of all threads per operation. */
  cpuMicroseconds: number;
}

export interface TrialResult {
  documents: Measurement;
  redeliveries: Measurement;
  reads: Measurement;
  /** A hash of sampled records and index counts, which must be equal for all handlers. */
  stateHash: string;
}

const LOAD_BATCH_SIZE = 20_000;
const SAMPLE_COUNT = 1000;

const options = JSON.parse(process.argv[2] ?? "") as TrialOptions;
const workload = new Workload(options.seed, options.recordCount);
const openHandler = () => HANDLERS[options.handler](options.path);
let handler = await openHandler();

/** Commits `batches` with two in flight, so that a handler can overlap its sync. */
async function commitBatches(batches: Iterable<Delivery[]>): Promise<number> {
  let appliedCount = 0;
  let previous = Promise.resolve(0);
  for (const batch of batches) {
    const current = handler.commit(batch);
    // Each batch arrives in an event-loop turn of its own.
    await new Promise(setImmediate);
    appliedCount += await previous;
    previous = current;
  }
  return appliedCount + (await previous);
}

async function measure(count: number, run: () => Promise<void> | void): Promise<Measurement> {
  globalThis.gc?.();
  const startCpu = process.cpuUsage();
  const startMs = performance.now();
  await run();
  const { user, system } = process.cpuUsage(startCpu);
  const rate = (1000 * count) / (performance.now() - startMs);
  return { rate, cpuMicroseconds: (user + system) / count };
}

function* createLoadBatches(): Generator<Delivery[]> {
  for (let start = 0; start < options.recordCount; start += LOAD_BATCH_SIZE) {
    yield workload.createLoadBatch(start, LOAD_BATCH_SIZE);
  }
}

function readKeys(keys: string[]): void {
  let totalLength = 0;
  for (const key of keys) totalLength += handler.get(key)?.email?.length ?? 0;
  assert.ok(totalLength > 0);
}

async function reopenAndWarmUp(): Promise<void> {
  handler = await openHandler();
  readKeys(drawKeys());
}

function hashState(): string {
  const hash = createHash("sha256");
  for (let count = 0; count < SAMPLE_COUNT; count++) {
    const document = handler.get(workload.drawKey()) ?? {};
    hash.update(JSON.stringify(Object.entries(document).sort()));
    const city = document[INDEXED_FIELD];
    if (city && count % 20 === 0) hash.update(String(handler.countIndexEntries(city)));
  }
  return hash.digest("hex");
}

assert.equal(await commitBatches(createLoadBatches()), options.recordCount);
const batchCount = Math.ceil(options.transactionCount / BATCH_SIZE);
const count = batchCount * BATCH_SIZE;
const createBatches = (length: number) => Array.from({ length }, () => workload.createBatch());
const drawKeys = () => Array.from({ length: count }, () => workload.drawKey());
// This warms up the JIT compiler. Its writes are flushed before the timed ones begin.
await commitBatches(createBatches(Math.ceil(batchCount / 10)));
await handler.close();

await reopenAndWarmUp();
const batches = createBatches(batchCount);
const documents = await measure(count, async () => {
  assert.equal(await commitBatches(batches), count);
  // The time includes the final checkpoint or flush, which a handler would otherwise defer.
  await handler.close();
});

// The reads start with an empty write buffer or memtable.
await reopenAndWarmUp();
const keys = drawKeys();
const reads = await measure(count, () => {
  readKeys(keys);
});

const redeliver = async () => {
  assert.equal(await commitBatches(batches), 0);
};
await redeliver();
const redeliveries = await measure(count, redeliver);

const result: TrialResult = { documents, redeliveries, reads, stateHash: hashState() };
await handler.close();
console.log(JSON.stringify(result));
