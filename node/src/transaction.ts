/** Optimistic local transactions. */

import { Encoder } from "./encoder.ts";
import { StoreError, checkMembers, createClosedError, createInvalidError } from "./errors.ts";
import { toNativeKey } from "./keys.ts";
import type { Condition, LocalHeader, LocalOperation } from "./local-writes.ts";
import { checkOptions, encodeLocalOperation } from "./local-writes.ts";
import { type View, isExisting } from "./reader.ts";
import type { Session } from "./session.ts";
import type { Commit, Fields, ForgetRequest, Key, Patch, PutOptions } from "./types.ts";
import type { RevisedEntry, Write } from "./types.ts";

/** With `origin` and `logKey`, the transaction has an identity from the host's own log. */
export interface TransactionOptions extends LocalHeader {
  /** How often the callback may run, if the records that it reads keep changing; 100 by default. */
  maxAttempts?: number;
}

export type TransactionCallback<T> = (transaction: Transaction) => T | PromiseLike<T>;

const RETRIED_CODES = new Set(["ERR_CHANGED", "ERR_VIEW_EXPIRED"]);
/** How long a retry waits for the previous one, whose callback may be waiting for this one. */
const RETRY_QUEUE_TIMEOUT_MS = 100;
const OPTION_NAMES = new Set(["origin", "logKey", "prev", "provenance", "maxAttempts"]);

/** Collects writes, and commits them atomically unless a record that it read has changed. */
export class Transaction {
  readonly #session: Session;
  readonly #view: View;
  readonly #header: LocalHeader;
  readonly #writes = new Encoder(8192);
  readonly #conditions = new Map<string, Condition>();
  readonly #writtenAddresses = new Set<string>();
  readonly #truncatedTables = new Set<string>();
  #hasEnded = false;
  #commit: Commit | undefined;

  /** @internal */
  constructor(session: Session, view: View, header: LocalHeader) {
    this.#session = session;
    this.#view = view;
    this.#header = header;
  }

  /** The identity, version and outcomes, once the transaction has been committed. */
  get commit(): Commit | undefined {
    return this.#commit;
  }

  table<V = Fields>(name: string): TransactionTable<V> {
    return new TransactionTable(this, name);
  }

  /** Adds any write. */
  write(write: Write): void {
    this.#checkActive();
    const start = this.#writes.offset;
    try {
      this.#writes.writeWrite(write);
    } catch (error) {
      this.#writes.offset = start;
      throw error;
    }
    if (write.op === "truncate") this.#truncatedTables.add(write.table);
    else this.#writtenAddresses.add(formatAddress(write.table, write.key));
  }

  /** The record in any state, with this transaction's writes so far. */
  async inspect<V = Fields>(table: string, key: Key): Promise<RevisedEntry<V>> {
    this.#checkActive();
    const stored = this.#view.table<V>(table).inspect(key);
    const address = formatAddress(table, key);
    // A copy of the key, since the caller may reuse its array or Buffer.
    const ownKey = Buffer.from(toNativeKey(key).$base64, "base64");
    this.#conditions.set(address, { table, key: ownKey, revision: stored.revision });
    if (!this.#writtenAddresses.has(address) && !this.#truncatedTables.has(table)) return stored;
    // Only the store knows how writes merge.
    const previewed = await this.#submit<RevisedEntry<V>>({ table, key });
    return { ...previewed, key };
  }

  /** @internal */
  async run<T>(callback: TransactionCallback<T>): Promise<T> {
    let result;
    try {
      const returned = callback(this);
      // An `await` here would let the caller's next write overtake a synchronous callback.
      result = isThenable(returned) ? await returned : returned;
    } finally {
      this.#hasEnded = true;
      this.#view.close();
    }
    // What it read came from one view, so a read-only transaction needs no check.
    const isReadOnly = this.#writes.offset === 0 && this.#header.origin === undefined;
    if (!isReadOnly) this.#commit = await this.#submit<Commit>();
    return result;
  }

  #submit<T>(preview?: LocalOperation["preview"]): Promise<T> {
    return this.#session.enqueue((encoder) => {
      encodeLocalOperation(encoder, {
        header: this.#header,
        conditions: this.#conditions.values(),
        encodeWrites: () => {
          encoder.append(this.#writes.getBytes());
        },
        preview,
      });
    });
  }

  #checkActive(): void {
    if (this.#hasEnded) throw createClosedError("the transaction");
  }
}

function isThenable<T>(value: T | PromiseLike<T>): value is PromiseLike<T> {
  return typeof (value as Partial<PromiseLike<T>> | null | undefined)?.then === "function";
}

function formatAddress(table: string, key: Key): string {
  return `${toNativeKey(key).$base64} ${table}`;
}

/** One table in a transaction. Writes are buffered, and reads see them. */
export class TransactionTable<V = Fields> {
  readonly name: string;
  readonly #transaction: Transaction;

  /** @internal */
  constructor(transaction: Transaction, name: string) {
    this.name = name;
    this.#transaction = transaction;
  }

  /** @throws `ERR_NO_BODY` if the record exists but its body is on another node. */
  async get(key: Key): Promise<V | undefined> {
    const entry = await this.getEntry(key);
    if (entry && entry.value === undefined) {
      const message = `the record's state is "${entry.state}", so its body is not on this node`;
      throw new StoreError({ code: "ERR_NO_BODY", message });
    }
    return entry?.value;
  }

  async getEntry(key: Key): Promise<RevisedEntry<V> | undefined> {
    const entry = await this.#transaction.inspect<V>(this.name, key);
    return isExisting(entry.state) ? entry : undefined;
  }

  put(key: Key, value: V, options: PutOptions = {}): void {
    checkOptions(options);
    this.#transaction.write({ ...options, op: "put", table: this.name, key, value });
  }

  patch(key: Key, patch: Patch): void {
    checkOptions(patch);
    this.#transaction.write({ ...patch, op: "patch", table: this.name, key });
  }

  remove(key: Key): void {
    this.#transaction.write({ op: "delete", table: this.name, key });
  }

  forget(key: Key, request: ForgetRequest): void {
    checkOptions(request);
    this.#transaction.write({ ...request, op: "forget", table: this.name, key });
  }
}

/** Runs transactions, and retries those that conflict. */
export class TransactionRunner {
  readonly #session: Session;
  readonly #createView: () => View;
  #lastRetry: Promise<unknown> = Promise.resolve();

  constructor(session: Session, createView: () => View) {
    this.#session = session;
    this.#createView = createView;
  }

  async run<T>(callback: TransactionCallback<T>, options: TransactionOptions): Promise<T> {
    checkMembers("the options of transaction", options, OPTION_NAMES);
    const { maxAttempts = 100, ...header } = options;
    if (!(maxAttempts >= 1)) throw createInvalidError("maxAttempts must be 1 or more");
    const attempt = () => new Transaction(this.#session, this.#createView(), header).run(callback);
    for (let attemptCount = 1; ; attemptCount++) {
      try {
        return await (attemptCount === 1 ? attempt() : this.#queueRetry(attempt));
      } catch (error) {
        const isConflict = error instanceof StoreError && RETRIED_CODES.has(error.code);
        if (!isConflict || attemptCount >= maxAttempts) throw error;
      }
    }
  }

  /** Retries run one at a time. Otherwise N transactions on one key would take N² attempts. */
  async #queueRetry<T>(attempt: () => Promise<T>): Promise<T> {
    const previous = this.#lastRetry;
    const { promise, resolve: startNext } = Promise.withResolvers<undefined>();
    this.#lastRetry = promise;
    await previous;
    const timer = setTimeout(startNext, RETRY_QUEUE_TIMEOUT_MS, undefined);
    try {
      return await attempt();
    } finally {
      clearTimeout(timer);
      startNext(undefined);
    }
  }
}
