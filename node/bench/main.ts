/**
 * Compares the package with batched handlers on `lmdb` and `@harperfast/rocksdb-js`, and prints the
 * table of docs/node.md. `scripts/bench node` builds the release addon and runs this.
 */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomInt } from "node:crypto";
import { mkdirSync, mkdtempDisposableSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";

import type { HandlerName } from "./handlers.ts";
import type { Measurement, TrialOptions, TrialResult } from "./trial.ts";
import { Workload } from "./workload.ts";

const { values } = parseArgs({
  options: {
    records: { type: "string", default: "1000000" },
    transactions: { type: "string", default: "200000" },
    seed: { type: "string", default: String(randomInt(1 << 30)) },
    // Not the system's temporary directory, where a sync may do nothing.
    directory: { type: "string", default: join(import.meta.dirname, "../../target/bench") },
  },
});
const seed = Number(values.seed);
const recordCount = Number(values.records);
const transactionCount = Number(values.transactions);

function runTrial(handler: HandlerName): TrialResult {
  console.error(`measuring ${handler}`);
  mkdirSync(values.directory, { recursive: true });
  using directory = mkdtempDisposableSync(join(values.directory, "node-"));
  const path = join(directory.path, "store");
  const options: TrialOptions = { handler, path, seed, recordCount, transactionCount };
  const args = ["--expose-gc", join(import.meta.dirname, "trial.ts"), JSON.stringify(options)];
  const output = execFileSync(process.execPath, args, { stdio: ["ignore", "pipe", "inherit"] });
  return JSON.parse(output.toString()) as TrialResult;
}

function formatMeasurement({ rate, cpuMicroseconds }: Measurement): string {
  return `${Math.round(rate / 1000)}k/s, ${cpuMicroseconds.toFixed(1)} µs`;
}

const baselines = { lmdb: runTrial("lmdb"), "rocksdb-js": runTrial("rocksdb-js") };
const engines = [
  { engine: "LMDB", result: runTrial("applyonce on LMDB"), peer: "lmdb" },
  { engine: "RocksDB", result: runTrial("applyonce on RocksDB"), peer: "rocksdb-js" },
] as const;
for (const result of [baselines["rocksdb-js"], ...engines.map(({ result }) => result)]) {
  assert.equal(result.stateHash, baselines.lmdb.stateHash, "the handlers' states differ");
}

const parameters = JSON.stringify(new Workload(seed, recordCount).parameters);
console.log(
  `${recordCount} records, ${transactionCount} operations, seed ${seed}: ${parameters}\n`,
);
console.log("| operation | engine | applyonce | `lmdb` | `rocksdb-js` | ratio | target |");
console.log("|---|---|--:|--:|--:|--:|---|");
for (const [name, operation, target] of [
  ["document workload", "documents", 2],
  ["re-deliveries", "redeliveries", 5],
  ["point reads", "reads", 0.8],
] as const) {
  const measurements = Object.values(baselines).map((baseline) => baseline[operation]);
  const fastestRate = Math.max(...measurements.map(({ rate }) => rate));
  for (const { engine, result, peer } of engines) {
    const baselineRate = operation === "reads" ? baselines[peer].reads.rate : fastestRate;
    const ratio = result[operation].rate / baselineRate;
    const rates = [result[operation], ...measurements].map(formatMeasurement).join(" | ");
    const verdict = ratio >= target ? "met" : "**missed**";
    console.log(
      `| ${name} | ${engine} | ${rates} | ${ratio.toFixed(2)}x | ${target}x, ${verdict} |`,
    );
  }
}
