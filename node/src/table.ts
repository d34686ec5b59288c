import type { Readable } from "node:stream";

import { encodeAlone } from "./encoder.ts";
import { createInvalidError } from "./errors.ts";
import { toNativeKey } from "./keys.ts";
import { checkOptions, encodeLocalOperation } from "./local-writes.ts";
import type { NativeReader } from "./native.ts";
import { toNativeTableOptions } from "./options.ts";
import { TableReader } from "./reader.ts";
import type { Session } from "./session.ts";
import { type ByteSource, createExportStream, importStream } from "./streams.ts";
import type { Certificate, Commit, Fields, ForgetRequest, Key, LocalOptions } from "./types.ts";
import type { Patch, PutOptions, RevisedEntry, TableOptions, Write } from "./types.ts";
import { escapeName } from "./values.ts";

/**
 * One table of a store. Each write is a local transaction of its own, and resolves once it is
 * durable. The writes of one event-loop turn commit in order, with one sync.
 */
export class Table<V = Fields> extends TableReader<V> {
  readonly #session: Session;

  /** @internal */
  constructor(session: Session, reader: NativeReader, name: string) {
    super(session, reader, name);
    this.#session = session;
  }

  /** Replaces the record. A `value` that is not an object, such as a `Buffer`, is stored whole. */
  put(key: Key, value: V, options: PutOptions & LocalOptions = {}): Promise<Commit> {
    return this.#write({ op: "put", key, value }, options);
  }

  /** Edits fields, which merge with concurrent edits of other fields. */
  patch(key: Key, patch: Patch & LocalOptions): Promise<Commit> {
    return this.#write({ op: "patch", key }, patch);
  }

  remove(key: Key, options: LocalOptions = {}): Promise<Commit> {
    return this.#write({ op: "delete", key }, options);
  }

  /** Replaces the record with a stub, which keeps only `stubFields`. */
  invalidate(
    key: Key,
    stubFields: Fields = {},
    options: PutOptions & LocalOptions = {},
  ): Promise<Commit> {
    return this.#write({ op: "invalidate", key, fields: stubFields }, options);
  }

  /** Sets the nodes that serve the record's body; none means all. */
  relocate(key: Key, residency: readonly string[], options: LocalOptions = {}): Promise<Commit> {
    return this.#write({ op: "relocate", key, residency }, options);
  }

  /** Logs a message for the log's readers. It changes no record. */
  publish(key: Key, value: unknown, options: LocalOptions = {}): Promise<Commit> {
    return this.#write({ op: "publish", key, value }, options);
  }

  /** Deletes the record, and erases its earlier payloads: from reads now, and from files by a purge. */
  forget(key: Key, request: ForgetRequest & LocalOptions): Promise<Commit> {
    return this.#write({ op: "forget", key }, request);
  }

  /** Deletes every record, on every replica. */
  clear(options: Omit<LocalOptions, "ifRevision"> = {}): Promise<Commit> {
    return this.#write({ op: "truncate" }, options);
  }

  /** A stream of one field: its bytes, or the JSON of any other value. `""` is a value stored whole. */
  readField(key: Key, field: string): Readable {
    return createExportStream(this.#session, { readField: this.#describeField(key, field) });
  }

  /** Sets one field to the bytes of `source`, without holding them in memory. */
  async writeField(key: Key, field: string, source: ByteSource): Promise<void> {
    await importStream(this.#session, { writeField: this.#describeField(key, field) }, source);
  }

  /** Caches the body of a stub on this node, unless the record has changed since `entry` was read. */
  async fill({ key, revision }: RevisedEntry<V>, value: V): Promise<boolean> {
    const table = this.name;
    const body = encodeAlone((encoder) => {
      encoder.writeWrite({ op: "put", table, key, value });
    });
    return this.#session.runCommand({ fill: { table, key: toNativeKey(key), revision } }, body);
  }

  /** Drops the body on this node, unless the record has changed since `entry` was read. */
  async evict({ key, revision }: RevisedEntry<V>): Promise<boolean> {
    return this.#session.runCommand({
      evict: { table: this.name, key: toNativeKey(key), revision },
    });
  }

  /** The certificate of erasure, or `undefined` if the key has never been forgotten. */
  async getCertificate(key: Key): Promise<Certificate | undefined> {
    return this.#session.runCommand({
      getCertificate: { table: this.name, key: toNativeKey(key) },
    });
  }

  /** Replaces the table's options on this node. The store remembers them. */
  async setOptions(options: TableOptions): Promise<void> {
    const setTableOptions = { table: this.name, options: toNativeTableOptions(options) };
    await this.#session.runCommand({ setTableOptions });
  }

  #describeField(key: Key, field: string): object {
    return { table: this.name, key: toNativeKey(key), field: escapeName(field) };
  }

  #write(members: { op: Write["op"]; key?: Key } & Fields, options: LocalOptions): Promise<Commit> {
    return this.#session.enqueue((encoder) => {
      checkOptions(options);
      const { ifRevision: revision, provenance, ...writeOptions } = options;
      if (revision === undefined && "ifRevision" in options) {
        // `getEntry(key)?.revision` would otherwise make the write unconditional.
        throw createInvalidError(
          "ifRevision is undefined; inspect(key) has one for a missing record",
        );
      }
      const table = this.name;
      encodeLocalOperation(encoder, {
        header: { provenance },
        conditions: revision === undefined ? [] : [{ table, key: members.key ?? [], revision }],
        encodeWrites: () => {
          encoder.writeWrite({ ...writeOptions, ...members, table } as Write);
        },
      });
    });
  }
}
