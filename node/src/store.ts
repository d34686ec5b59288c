import type { Readable } from "node:stream";
import { isUint8Array } from "node:util/types";

import { Bodies } from "./bodies.ts";
import { type Encoder, OperationTag, checkArray, encodeAlone } from "./encoder.ts";
import { stringifyVersion } from "./encoder.ts";
import { checkMembers, createInvalidError } from "./errors.ts";
import type { ChangeFeed, ChangeOptions, Feed, FeedOptions, LogOptions } from "./feed.ts";
import { openChanges, openLog } from "./feed.ts";
import type { KeyEncoding } from "./keys.ts";
import type { NativeReader } from "./native.ts";
import { IndexReader, View } from "./reader.ts";
import type { Session } from "./session.ts";
import { type ByteSource, createExportStream, importStream } from "./streams.ts";
import { Table } from "./table.ts";
import { type TransactionCallback, type TransactionOptions } from "./transaction.ts";
import { TransactionRunner } from "./transaction.ts";
import type * as types from "./types.ts";
import { COMPUTED_INDEX_PREFIX, escapeName, parseOutput, unescapeName } from "./values.ts";

/** A transaction as an object, or as the bytes that a peer's log yielded. */
export type Delivery = types.ReplicatedTransaction | Uint8Array;

const TABLE_MEMBERS = new Set(["keyEncoding"]);
const BACKUP_MEMBERS = new Set(["label"]);
const SNAPSHOT_MEMBERS = new Set(["label", "forNode"]);
const INSTALL_MEMBERS = new Set(["replace"]);
const DECLARED_INDEX_MEMBERS = new Set(["table", "fields", "unique", "multiEntry"]);
const COMPUTED_INDEX_MEMBERS = new Set(["table", "computed"]);

/** One thread's handle to an open store. */
export class Store implements AsyncDisposable {
  /** This node's name. */
  readonly node: string;
  readonly bodies: Bodies;
  readonly #session: Session;
  readonly #reader: NativeReader;
  readonly #transactions: TransactionRunner;

  /** @internal */
  constructor(session: Session) {
    this.node = session.call((handle) => handle.getNode());
    this.bodies = new Bodies(session);
    this.#session = session;
    this.#reader = session.call((handle) => handle.createReader());
    this.#transactions = new TransactionRunner(session, () => this.view());
  }

  /** With `keyEncoding: "binary"`, this handle returns the table's keys as Buffers from now on. */
  table<V = types.Fields>(name: string, options?: { keyEncoding?: KeyEncoding }): Table<V> {
    if (options !== undefined) {
      checkMembers("the options of table", options, TABLE_MEMBERS);
      if (options.keyEncoding) this.#session.keyEncodings.set(name, options.keyEncoding);
    }
    return new Table(this.#session, this.#reader, name);
  }

  index<V = types.Fields>(name: string): IndexReader<V> {
    return new IndexReader(this.#session, this.#reader, name);
  }

  /** A consistent view for several reads. */
  view(): View {
    return new View(
      this.#session,
      this.#session.call(() => this.#reader.createView()),
    );
  }

  /** Commits a replicated transaction unless it has been seen before, and resolves once durable. */
  apply(delivery: Delivery): Promise<types.Outcome> {
    return this.#session.enqueue((encoder) => {
      encodeDelivery(encoder, delivery);
    });
  }

  /**
   * As {@link apply} for each delivery, with one promise. It rejects with the first error. Other
   * deliveries may have been committed, and applying them again is safe.
   */
  applyBatch(deliveries: readonly Delivery[]): Promise<types.Outcome[]> {
    return new Promise((resolve, reject) => {
      this.#session.checkOpen();
      checkArray("deliveries", deliveries);
      const count = deliveries.length;
      const encode = (encoder: Encoder) => {
        for (let index = 0; index < count; index++) {
          encodeDelivery(encoder, deliveries[index] as Delivery);
        }
      };
      const resolveSlice = (results: unknown[], offset: number) => {
        resolve(results.slice(offset, offset + count) as types.Outcome[]);
      };
      this.#session.batcher.enqueue(encode, { count, resolve: resolveSlice, reject });
    });
  }

  /**
   * Commits the writes of `callback` atomically, and resolves to its result. If a record that it
   * read has changed by then, it runs again. If it throws, nothing is written.
   *
   * A synchronous callback is ordered among other writes by this call, and an async one by its
   * completion.
   */
  transaction<T>(callback: TransactionCallback<T>, options: TransactionOptions = {}): Promise<T> {
    return this.#session.trackTransaction(() => this.#transactions.run(callback, options));
  }

  /** Whether so many writes are queued that the producer should await {@link drain}. */
  get needsDrain(): boolean {
    return this.#session.needsDrain;
  }

  /** Resolves once every write, transaction and short command so far has succeeded or failed. */
  drain(): Promise<void> {
    return this.#session.drain();
  }

  /** The tables that have a record. */
  listTables(): Promise<string[]> {
    return this.#session.runCommand({ listTables: {} });
  }

  /** Creates the index on this node unless it exists, and resolves once it is built. */
  async createIndex(name: string, definition: types.IndexDefinition): Promise<void> {
    const isComputed = (definition as { computed?: unknown } | undefined)?.computed === true;
    const members = isComputed ? COMPUTED_INDEX_MEMBERS : DECLARED_INDEX_MEMBERS;
    checkMembers("an index definition", definition, members);
    let index = { fields: [COMPUTED_INDEX_PREFIX + name], unique: false, multiEntry: true };
    if (!("computed" in definition)) {
      const { fields, unique = false, multiEntry = false } = definition;
      checkArray("fields", fields);
      index = { fields: fields.map(escapeName), unique, multiEntry };
    }
    await this.#session.runCommand({ createIndex: { name, table: definition.table, ...index } });
  }

  /** Resolves to whether the store had the index. */
  dropIndex(name: string): Promise<boolean> {
    return this.#session.runCommand({ dropIndex: { name } });
  }

  /** Up to `limit` duplicates that replicated writes have made in a unique index. */
  async listViolations(name: string, limit = 1000): Promise<types.Violation[]> {
    const command = { listViolations: { name, limit } };
    const violations = await this.#session.runCommand<types.Violation[]>(command);
    for (const violation of violations) {
      violation.keys = violation.keys.map((key) => this.#session.decodeKey(violation.table, key));
    }
    return violations;
  }

  /** Each change of visible state in the tables that have `captureChanges`. */
  changes(options: ChangeOptions = {}): ChangeFeed {
    return openChanges(this.#session, options);
  }

  /** The durable transactions, in this store's order. */
  readLog(options: LogOptions = {}): Feed<types.LogEntry> {
    return openLog(this.#session, options);
  }

  /**
   * The transactions that a peer lacks, given the result of its {@link getReceipts}. The feed fails
   * with `ERR_NEEDS_SNAPSHOT` if the log does not hold them all.
   */
  readMissing(receipts: Uint8Array, options: FeedOptions = {}): Feed<types.LogEntry> {
    if (!isUint8Array(receipts)) throw createInvalidError("receipts must be bytes");
    return openLog(this.#session, options, receipts);
  }

  /** The identities that this store has received, encoded for a peer. */
  getReceipts(): Promise<Buffer> {
    return this.#session.runBytesCommand({ getReceipts: {} });
  }

  /** Whether this store has every transaction in a peer's `receipts`. */
  hasReceipts(receipts: Uint8Array): Promise<boolean> {
    return this.#session.runCommand({ hasReceipts: {} }, receipts);
  }

  async hasReceived({ origin, logKey }: types.Identity): Promise<boolean> {
    return this.#session.runCommand({ hasReceived: { origin, logKey: stringifyVersion(logKey) } });
  }

  /** The bytes for `transaction` that the log yields and {@link apply} takes. */
  encodeTransaction(transaction: types.ReplicatedTransaction): Buffer {
    const input = encodeAlone((encoder) => {
      encoder.writeTransaction(transaction);
    });
    return this.#session.call((handle) => handle.encodeTransaction(input));
  }

  decodeTransaction(bytes: Uint8Array): types.ReplicatedTransaction {
    const text = this.#session.call((handle) => handle.decodeTransaction(bytes));
    const transaction = parseOutput(text) as types.ReplicatedTransaction;
    for (const write of transaction.writes) {
      if (write.op !== "truncate") write.key = this.#session.decodeKey(write.table, write.key);
      if (write.op === "patch" && write.unset) write.unset = write.unset.map(unescapeName);
    }
    return transaction;
  }

  /**
   * Durably saves the next position that the reader `name` needs: that of a log entry plus 1, or
   * that of a change batch. Retention keeps what follows it, up to a cap.
   */
  saveCursor(name: string, position: number | string): Promise<void> {
    const command = typeof position === "string" ? "saveChangeCursor" : "saveCursor";
    return this.#session.runCommand({ [command]: { name, position } });
  }

  /** Removes the log cursor and the change cursor that are called `name`. */
  removeCursor(name: string): Promise<void> {
    return this.#session.runCommand({ removeCursor: { name } });
  }

  /**
   * The replicated state, for a peer to {@link install}. Certificates list it under `label`. With
   * `forNode`, it has no body whose residency leaves out that node.
   */
  snapshot(options: { label?: string; forNode?: string } = {}): Readable {
    checkMembers("the options of snapshot", options, SNAPSHOT_MEMBERS);
    const { label = "snapshot", forNode } = options;
    return createExportStream(this.#session, { snapshot: { label, forNode } });
  }

  /** All that `restore` needs. Certificates list it under `label`. */
  backup(options: { label?: string } = {}): Readable {
    checkMembers("the options of backup", options, BACKUP_MEMBERS);
    return createExportStream(this.#session, { backup: { label: options.label ?? "backup" } });
  }

  /** The forget markers, which `restore` takes so that what was forgotten stays so. */
  exportMarkers(): Readable {
    return createExportStream(this.#session, { markers: {} });
  }

  /** Installs a snapshot or backup atomically. It keeps the writes that it lacks, unless `replace`. */
  async install(source: ByteSource, options: { replace?: boolean } = {}): Promise<void> {
    checkMembers("the options of install", options, INSTALL_MEMBERS);
    await importStream(this.#session, { install: { replace: options.replace ?? false } }, source);
  }

  /** Promises to make no write at or below `version`, and resolves to this store's receipts. */
  async promiseHorizon(version: types.Version | Date): Promise<Buffer> {
    return this.#session.runBytesCommand({
      promiseHorizon: { version: stringifyVersion(version) },
    });
  }

  /** Declares that no unseen write at or below `version` can arrive, so tombstones are collected. */
  async advanceHorizon(version: types.Version | Date): Promise<void> {
    return this.#session.runCommand({ advanceHorizon: { version: stringifyVersion(version) } });
  }

  /** Completes the physical erasure of every forget so far. */
  purge(): Promise<types.Purge[]> {
    return this.#session.runCommand({ purge: {} });
  }

  /** Returns unused space to the file system. */
  compact(): Promise<void> {
    return this.#session.runCommand({ compact: {} });
  }

  /** Checks the store, and resolves to the problems found. */
  verify(): Promise<string[]> {
    return this.#session.runCommand({ verify: {} });
  }

  /** A hash that is equal on replicas that hold the same records. */
  getDigest(): Promise<string> {
    return this.#session.runCommand({ getDigest: {} });
  }

  getStatus(): Promise<types.Status> {
    return this.#session.runCommand({ getStatus: {} });
  }

  /**
   * Ends this handle's feeds and streams, waits for its writes and transactions, and closes the
   * store if it is the last handle.
   */
  close(): Promise<void> {
    return this.#session.close(this.#reader);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

function encodeDelivery(encoder: Encoder, delivery: Delivery): void {
  if (isUint8Array(delivery)) {
    encoder.writeTag(OperationTag.replicatedBytes);
    encoder.writeBytes(delivery);
    return;
  }
  encoder.writeTag(OperationTag.replicated);
  const start = encoder.beginSection();
  encoder.writeTransaction(delivery);
  encoder.endSection(start);
}
