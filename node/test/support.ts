import assert from "node:assert/strict";
import { mkdtempSync, readFileSync, readdirSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { type TestContext, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { type ErrorCode, type OpenOptions, type Store, StoreError, open } from "applyonce";

export const ENGINES = ["lmdb", "rocksdb"] as const;
export type Engine = (typeof ENGINES)[number];
const TIMEOUT_MS = 60_000;

/** A temporary directory and the stores in it, which the end of the test removes. */
export class Fixture {
  readonly engine: Engine;
  readonly directory = mkdtempSync(join(tmpdir(), "applyonce-"));
  readonly #stores: Store[] = [];

  constructor(context: TestContext, engine: Engine) {
    this.engine = engine;
    context.after(async () => {
      await Promise.all(this.#stores.map((store) => store.close()));
      rmSync(this.directory, { recursive: true, force: true });
    });
  }

  getPath(name = "a"): string {
    return join(this.directory, name);
  }

  /** Opens the store of the node `options.node`, which is "a" by default. */
  open(options: OpenOptions = {}): Store {
    const store = open(this.getPath(options.node), { node: "a", engine: this.engine, ...options });
    this.#stores.push(store);
    return store;
  }

  /** Whether any file of the store `name` contains `text`. */
  filesContain(text: string, name = "a"): boolean {
    const entries = readdirSync(this.getPath(name), { recursive: true, withFileTypes: true });
    const files = entries.filter((entry) => entry.isFile());
    return files.some((file) => readFileSync(join(file.parentPath, file.name)).includes(text));
  }
}

export function testEachEngine(name: string, run: (fixture: Fixture) => Promise<void>): void {
  for (const engine of ENGINES) {
    test(`${name} (${engine})`, (context) => run(new Fixture(context, engine)));
  }
}

/** For behaviour of the binding that does not reach the engine. */
export function testDefaultEngine(name: string, run: (fixture: Fixture) => Promise<void>): void {
  test(name, (context) => run(new Fixture(context, "lmdb")));
}

/** A validator for `assert.throws` and `assert.rejects`. */
export function expectCode(code: ErrorCode, message = /./) {
  return (error: unknown) => {
    assert.ok(error instanceof StoreError, String(error));
    assert.equal(error.code, code, error.message);
    assert.match(error.message, message);
    return true;
  };
}

export async function waitUntil(condition: () => boolean | Promise<boolean>): Promise<void> {
  const deadline = Date.now() + TIMEOUT_MS;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `timed out waiting for ${String(condition)}`);
    await sleep(10);
  }
}

/** Applies to `target` what it lacks of `source`, and returns the number of transactions. */
export async function replicate(source: Store, target: Store): Promise<number> {
  const entries = await Array.fromAsync(source.readMissing(await target.getReceipts()));
  await target.applyBatch(entries.map((entry) => entry.bytes));
  return entries.length;
}

export function listKeys(entries: Iterable<{ key: unknown }>): unknown[] {
  return Array.from(entries, (entry) => entry.key);
}
