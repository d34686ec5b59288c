import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { join } from "node:path";
import { test } from "node:test";
import { promisify } from "node:util";

import { ENGINES } from "./support.ts";

const EXAMPLE = join(import.meta.dirname, "../examples/ring/main.ts");

for (const engine of ENGINES) {
  test(`the ring logs the incident once, and counts exactly (${engine})`, async ({ signal }) => {
    const { stdout } = await promisify(execFile)(process.execPath, [EXAMPLE, engine], { signal });
    const lines = stdout.trim().split("\n");
    const reports = lines.map((line) => JSON.parse(line) as Record<string, unknown>);
    assert.equal(reports.length, 3);
    for (const report of reports) {
      assert.deepEqual(report, {
        loggedTransactionCount: 904,
        incidentWriteCounts: [4, 1, 3, 1],
        users: ["kim"],
        counters: { a: 300, b: 300, c: 300, total: 900 },
        digest: reports[0]?.digest,
        echoCount: report.echoCount,
      });
    }
  });
}
