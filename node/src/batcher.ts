/** Collects the writes of one event-loop turn, and submits them in one native call. */

import { Encoder } from "./encoder.ts";
import { type Failure, StoreError, convertNativeError, createInvalidError } from "./errors.ts";
import type { NativeHandle } from "./native.ts";
import type { Outcome } from "./types.ts";
import { parseOutput } from "./values.ts";

/** A batch of this size is submitted before the end of its turn, so that its commit can begin. */
const MAX_BATCH_BYTES = 4 << 20;

const DUPLICATE: Outcome = Object.freeze({ duplicate: true, writes: Object.freeze([]) });
const ONE_APPLIED_WRITE = Object.freeze(["applied"] as const);

/** The result of one operation, as `commit.rs` writes it. */
type NativeResult = number | { error?: Failure };

/** Receives the results of `count` consecutive operations. */
export interface Waiter {
  count: number;
  resolve(results: unknown[], offset: number): void;
  reject(error: Error): void;
}

export class Batcher {
  readonly #handle: NativeHandle;
  readonly #maxBatchBytes: number;
  readonly #encoder = new Encoder(64 << 10);
  #waiters: Waiter[] = [];
  #isEncoding = false;
  #immediate: NodeJS.Immediate | undefined;
  #submittedBytes = 0;
  #lastBatch: Promise<void> = Promise.resolve();

  constructor(handle: NativeHandle, maxQueuedBytes: number) {
    this.#handle = handle;
    this.#maxBatchBytes = Math.min(MAX_BATCH_BYTES, maxQueuedBytes / 4);
  }

  /** The size of the writes that have no result yet. */
  get queuedBytes(): number {
    return this.#submittedBytes + this.#encoder.offset;
  }

  /** Adds the `waiter.count` operations that `encode` writes. If it throws, none is added. */
  enqueue(encode: (encoder: Encoder) => void, waiter: Waiter): void {
    if (this.#isEncoding) throw createInvalidError("a getter in a write cannot make another write");
    const start = this.#encoder.offset;
    this.#isEncoding = true;
    try {
      encode(this.#encoder);
    } catch (error) {
      this.#encoder.offset = start;
      throw error;
    } finally {
      this.#isEncoding = false;
    }
    this.#waiters.push(waiter);
    if (this.#encoder.offset >= this.#maxBatchBytes) this.#submit();
    else this.#immediate ??= setImmediate(this.#submit);
  }

  /** Submits the current batch, and resolves once every write so far has its result. */
  flush(): Promise<void> {
    this.#submit();
    return this.#lastBatch;
  }

  readonly #submit = (): void => {
    if (this.#waiters.length === 0 || this.#isEncoding) return;
    clearImmediate(this.#immediate);
    this.#immediate = undefined;
    this.#lastBatch = this.#commit(this.#waiters.splice(0));
  };

  async #commit(waiters: Waiter[]): Promise<void> {
    const batch = this.#encoder.getBytes();
    this.#encoder.reset(4 * MAX_BATCH_BYTES);
    this.#submittedBytes += batch.length;
    let results: NativeResult[];
    try {
      // The addon copies `batch` before it returns.
      const [json] = await this.#handle.submit(batch);
      results = parseOutput(json ?? "") as NativeResult[];
    } catch (error) {
      for (const waiter of waiters) waiter.reject(convertNativeError(error));
      return;
    } finally {
      this.#submittedBytes -= batch.length;
    }
    let offset = 0;
    for (const waiter of waiters) {
      settleWaiter(waiter, results, offset);
      offset += waiter.count;
    }
  }
}

function settleWaiter(waiter: Waiter, results: NativeResult[], offset: number): void {
  for (let index = offset; index < offset + waiter.count; index++) {
    const result = results[index];
    if (typeof result === "number") {
      (results as unknown[])[index] =
        result === 0
          ? DUPLICATE
          : { duplicate: false, position: result, writes: ONE_APPLIED_WRITE };
    } else if (result?.error) {
      waiter.reject(new StoreError(result.error));
      return;
    }
  }
  waiter.resolve(results, offset);
}
