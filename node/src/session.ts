/** The state that a store, its tables, views and feeds share in one thread. */

import { AsyncLocalStorage } from "node:async_hooks";

import { Batcher } from "./batcher.ts";
import { CommandQueue } from "./command-queue.ts";
import { Encoder } from "./encoder.ts";
import { callNative, createClosedError, throwNativeError } from "./errors.ts";
import { type KeyEncoding, type NativeKey, fromNativeKey } from "./keys.ts";
import type { NativeHandle, NativePipe, NativeReader, NativeResponse } from "./native.ts";
import type { Key } from "./types.ts";
import { parseOutput } from "./values.ts";

/** What a running transaction counts for in `needsDrain`: the initial size of its encoder. */
const TRANSACTION_BYTES = 8192;

export class Session {
  readonly batcher: Batcher;
  readonly keyEncodings = new Map<string, KeyEncoding>();
  /** Holds the table and key of a synchronous read. */
  readonly addressEncoder = new Encoder(8192);
  readonly #handle: NativeHandle;
  readonly #pipes = new Set<NativePipe>();
  readonly #maxQueuedBytes: number;
  readonly #commands: CommandQueue;
  /** For each running transaction, a promise that resolves at its end. */
  readonly #transactions = new Set<Promise<unknown>>();
  readonly #currentTransaction = new AsyncLocalStorage<Promise<unknown>>();
  /** Resolves if a callback calls `close`, which would deadlock if it waited for that callback. */
  readonly #closedByTransaction = Promise.withResolvers<undefined>();
  #closed: Promise<void> | undefined;

  constructor(handle: NativeHandle, maxQueuedBytes: number) {
    this.#handle = handle;
    this.#maxQueuedBytes = maxQueuedBytes;
    this.#commands = new CommandQueue(handle);
    this.batcher = new Batcher(handle, maxQueuedBytes);
  }

  get isClosed(): boolean {
    return this.#closed !== undefined;
  }

  /** A transaction that {@link close} is waiting for can still use the handle. */
  checkOpen(): void {
    if (this.isClosed && !this.#isInTransaction) throw createClosedError();
  }

  call<T>(call: (handle: NativeHandle) => T): T {
    this.checkOpen();
    return callNative(() => call(this.#handle));
  }

  /** Adds the one operation that `encode` writes to this turn's batch. */
  enqueue<T>(encode: (encoder: Encoder) => void): Promise<T> {
    return new Promise((resolve, reject) => {
      this.checkOpen();
      this.batcher.enqueue(encode, {
        count: 1,
        resolve: (results, offset) => {
          resolve(results[offset] as T);
        },
        reject,
      });
    });
  }

  /** Makes {@link drain} and {@link close} wait for `run`, which runs a transaction's attempts. */
  async trackTransaction<T>(run: () => Promise<T>): Promise<T> {
    this.checkOpen();
    const { promise, resolve } = Promise.withResolvers<undefined>();
    this.#transactions.add(promise);
    try {
      return await this.#currentTransaction.run(promise, run);
    } finally {
      this.#transactions.delete(promise);
      resolve(undefined);
    }
  }

  get #isInTransaction(): boolean {
    const current = this.#currentTransaction.getStore();
    return current !== undefined && this.#transactions.has(current);
  }

  /** The transactions that the caller can wait for: none in a callback, which they may await. */
  get #awaitableTransactions(): ReadonlySet<Promise<unknown>> {
    return this.#isInTransaction ? new Set() : this.#transactions;
  }

  get needsDrain(): boolean {
    const transactionBytes = this.#awaitableTransactions.size * TRANSACTION_BYTES;
    const queuedBytes = this.batcher.queuedBytes + this.#commands.queuedBytes + transactionBytes;
    return queuedBytes > this.#maxQueuedBytes / 2;
  }

  async drain(): Promise<void> {
    await Promise.all([
      this.batcher.flush(),
      this.#commands.waitForShortCommands(),
      ...this.#awaitableTransactions,
    ]);
  }

  /** Runs a command of `command.rs`, after the writes and short commands so far. */
  async #runRawCommand(command: object, bytes?: Uint8Array): Promise<NativeResponse> {
    this.checkOpen();
    return this.#commands.run(command, bytes, this.batcher.flush()).catch(throwNativeError);
  }

  async runCommand<T>(command: object, bytes?: Uint8Array): Promise<T> {
    const [json] = await this.#runRawCommand(command, bytes);
    return (json === null ? undefined : (parseOutput(json) ?? undefined)) as T;
  }

  async runBytesCommand<T extends Buffer | undefined>(
    command: object,
    bytes?: Uint8Array,
  ): Promise<T> {
    const [, result] = await this.#runRawCommand(command, bytes);
    return (result ?? undefined) as T;
  }

  /** Makes {@link close} close `pipe`. Returns a function that closes it sooner. */
  trackPipe(pipe: NativePipe): () => void {
    this.#pipes.add(pipe);
    return () => {
      this.#pipes.delete(pipe);
      pipe.close();
    };
  }

  decodeKey(table: string, key: unknown): Key {
    return fromNativeKey(key as NativeKey, this.keyEncodings.get(table));
  }

  /** `reader` is released once no transaction can need it for a retry. */
  close(reader: NativeReader): Promise<void> {
    if (this.#isInTransaction) this.#closedByTransaction.resolve(undefined);
    return (this.#closed ??= this.#closeHandle(reader));
  }

  async #closeHandle(reader: NativeReader): Promise<void> {
    // A command or a callback may be waiting for a stream, so the pipes are closed first.
    this.#closePipes();
    await Promise.race([this.#waitForTransactions(), this.#closedByTransaction.promise]);
    // From here on, `checkOpen` makes no exception for a callback.
    this.#transactions.clear();
    this.#closePipes();
    reader.release();
    await Promise.all([this.batcher.flush(), this.#commands.waitForAllCommands()]);
    await callNative(() => this.#handle.close()).catch(throwNativeError);
  }

  async #waitForTransactions(): Promise<void> {
    // A callback can start another transaction.
    while (this.#transactions.size > 0) await Promise.all(this.#transactions);
  }

  #closePipes(): void {
    for (const pipe of this.#pipes) pipe.close();
    this.#pipes.clear();
  }
}
