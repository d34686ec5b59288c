/** Synchronous reads of a table, an index and a view. */

import { callNative, throwNativeError } from "./errors.ts";
import type { NativeReader } from "./native.ts";
import { type Range, createIndexRange, createKeyRange, createTableRange } from "./range.ts";
import type { Session } from "./session.ts";
import type { Fields, IndexRangeOptions, Key, RangeOptions, RevisedEntry } from "./types.ts";
import type { State, TableEntry } from "./types.ts";
import { parseOutput } from "./values.ts";

export function isExisting(state: State): boolean {
  return state === "live" || state === "stub" || state === "relocated";
}

/** The records of one table. Reads see durable commits only. */
export class TableReader<V = Fields> {
  readonly name: string;
  readonly #session: Session;
  readonly #reader: NativeReader;

  /** @internal */
  constructor(session: Session, reader: NativeReader, name: string) {
    this.name = name;
    this.#session = session;
    this.#reader = reader;
  }

  /**
   * The record's value, or `undefined` if it does not exist.
   *
   * @throws `ERR_NO_BODY` if the record exists but its body is on another node.
   */
  get(key: Key): V | undefined {
    const address = this.#encodeAddress(key);
    let found;
    try {
      found = this.#reader.get(address);
    } catch (error) {
      throwNativeError(error);
    }
    return (typeof found === "string" ? parseOutput(found) : (found ?? undefined)) as V | undefined;
  }

  /** The record with its version and revision, or `undefined` if it does not exist. */
  getEntry(key: Key): RevisedEntry<V> | undefined {
    const entry = this.inspect(key);
    return isExisting(entry.state) ? entry : undefined;
  }

  /** As {@link getEntry}, but also for a key that is absent, deleted, expired or forgotten. */
  inspect(key: Key): RevisedEntry<V> {
    const address = this.#encodeAddress(key);
    const entry = parseOutput(callNative(() => this.#reader.getEntry(address))) as RevisedEntry<V>;
    entry.key = key;
    return entry;
  }

  /** The records that exist, in key order. Nothing is read until the range is iterated. */
  getRange(options: RangeOptions = {}): Range<TableEntry<V>> {
    return createTableRange(this.#session, this.#reader, this.name, options);
  }

  /** The keys of {@link getRange}, without loading the values. */
  getKeys(options: RangeOptions = {}): Range<Key> {
    return createKeyRange(this.#session, this.#reader, this.name, options);
  }

  #encodeAddress(key: Key): Buffer {
    this.#session.checkOpen();
    const encoder = this.#session.addressEncoder;
    encoder.offset = 0;
    encoder.writeAddress(this.name, key);
    return encoder.buffer;
  }
}

/** The records of one index, in order of their values and then of their keys. */
export class IndexReader<V = Fields> {
  readonly name: string;
  readonly #session: Session;
  readonly #reader: NativeReader;

  /** @internal */
  constructor(session: Session, reader: NativeReader, name: string) {
    this.name = name;
    this.#session = session;
    this.#reader = reader;
  }

  /** The records whose leading fields equal `values`. */
  find(...values: unknown[]): Range<TableEntry<V>> {
    return this.getRange({ equal: values });
  }

  getRange(options: IndexRangeOptions = {}): Range<TableEntry<V>> {
    return createIndexRange(this.#session, this.#reader, this.name, options);
  }
}

/** The store as of one durable commit. Close it soon: it holds memory, and expires in time. */
export class View implements Disposable {
  readonly #session: Session;
  readonly #reader: NativeReader;

  /** @internal */
  constructor(session: Session, reader: NativeReader) {
    this.#session = session;
    this.#reader = reader;
  }

  table<V = Fields>(name: string): TableReader<V> {
    return new TableReader(this.#session, this.#reader, name);
  }

  index<V = Fields>(name: string): IndexReader<V> {
    return new IndexReader(this.#session, this.#reader, name);
  }

  close(): void {
    this.#reader.release();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
