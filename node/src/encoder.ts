/**
 * Encodes transactions for the addon, whose `input.rs` decodes them. This is not the wire format:
 * the addon sorts fields, canonicalizes JSON and converts versions.
 *
 * ```text
 * header = origin, logKey?, prev?, version?, actor?, clientTime?
 * write  = op tag, table, key, version?, expiresAt?, the members of that op
 * ```
 *
 * Text, keys and lists are sections. Each optional item begins with a tag, which is 0 for none.
 */

import { isDate, isUint8Array } from "node:util/types";

import { BufferWriter } from "./buffer-writer.ts";
import { checkMembers, createInvalidError } from "./errors.ts";
import type { Key, Patch, PutOptions, ReplicatedTransaction, Version, Write } from "./types.ts";
import { COMPUTED_INDEX_PREFIX, escapeName, isRecord, stringifyValue } from "./values.ts";

export const OperationTag = { replicated: 0, replicatedBytes: 1, local: 2, preview: 3 } as const;
const NumberTag = { none: 0, number: 1, bigint: 2, date: 3 } as const;
const ValueTag = { quotedText: 0, json: 1, bytes: 2, integer: 3 } as const;
const EditTag = { set: 0, unset: 1, add: 2, max: 3, min: 4, merge: 5 } as const;
/** Stands for the edit tag in the fields of a put, which have none. */
const NO_EDIT = -1;
/** Is set in the op tag of a projected write. */
const PROJECTED_FLAG = 0x80;

const PUT_MEMBERS = "key fields value residency expiresAt index";
const OPS = new Map(
  Object.entries({
    put: PUT_MEMBERS,
    invalidate: PUT_MEMBERS,
    delete: "key",
    forget: "key requestor basis",
    patch: "key set unset add max min merge expiresAt index",
    relocate: "key residency",
    publish: "key fields value",
    erased: "key forgottenAt",
    truncate: "",
  }).map(([op, members], tag) => {
    const names = new Set(`op table version projected ${members}`.trim().split(" "));
    return [op, { tag, subject: `a write with op "${op}"`, names }];
  }),
);
const TRANSACTION_MEMBERS = new Set([
  "origin",
  "logKey",
  "prev",
  "version",
  "provenance",
  "writes",
]);
const PROVENANCE_MEMBERS = new Set(["actor", "clientTime"]);

type Header = Partial<Omit<ReplicatedTransaction, "writes">>;

/** The form of a version or log key in a command. */
export function stringifyVersion(version: Version | Date): string {
  return isDate(version) ? `date:${version.getTime()}` : `${typeof version}:${version}`;
}

export class Encoder extends BufferWriter {
  /** Writes `name`, which the caller knows as `subject`. */
  writeName(subject: string, name: unknown): void {
    if (typeof name !== "string") throw createInvalidError(`${subject} must be a string`);
    this.writeText(name);
  }

  writeAddress(table: string, key: Key): void {
    this.writeName("table", table);
    this.writeKey(key);
  }

  writeTransaction(transaction: ReplicatedTransaction): void {
    checkMembers("a transaction", transaction, TRANSACTION_MEMBERS);
    checkArray("writes", transaction.writes);
    this.writeHeader(transaction);
    for (const write of transaction.writes) this.writeWrite(write);
  }

  writeHeader({ origin = "", logKey, prev, version, provenance }: Header): void {
    this.writeName("origin", origin);
    this.#writeVersion("logKey", logKey);
    this.#writeVersion("prev", prev);
    this.#writeVersion("version", version);
    if (provenance !== undefined) checkMembers("provenance", provenance, PROVENANCE_MEMBERS);
    const actor = provenance?.actor;
    const clientTime = provenance?.clientTime;
    this.writeTag(actor === undefined ? 0 : 1);
    if (actor !== undefined) this.writeName("actor", actor);
    if (clientTime === undefined) this.writeTag(0);
    else if (Number.isSafeInteger(clientTime)) this.writeFloat(1, clientTime);
    else throw createInvalidError("clientTime must be a safe integer");
  }

  writeWrite(write: Write): void {
    const op = OPS.get((write as Write | null | undefined)?.op ?? "");
    if (!op) throw createInvalidError(`a write's op must be one of ${[...OPS.keys()].join(", ")}`);
    checkMembers(op.subject, write, op.names);
    this.writeTag(write.projected ? op.tag | PROJECTED_FLAG : op.tag);
    this.writeName("table", write.table);
    if (write.op === "truncate") this.writeText("");
    else this.writeKey(write.key);
    this.#writeVersion("version", write.version);
    this.#writeVersion("expiresAt", (write as PutOptions).expiresAt);
    switch (write.op) {
      case "put":
      case "invalidate":
        this.#writePayload(write);
        this.#writeResidency(write.residency ?? []);
        break;
      case "patch":
        this.#writePatch(write);
        break;
      case "forget":
        this.writeName("requestor", write.requestor);
        this.writeName("basis", write.basis);
        break;
      case "relocate":
        this.#writeResidency(write.residency);
        break;
      case "publish":
        this.#writePayload(write);
        break;
      case "erased":
        this.#writeVersion("forgottenAt", write.forgottenAt);
        break;
      case "delete":
      case "truncate":
        break;
    }
  }

  #writeVersion(subject: string, version: unknown): void {
    if (version === undefined) {
      this.writeTag(NumberTag.none);
    } else if (typeof version === "number") {
      this.writeFloat(NumberTag.number, version);
    } else if (typeof version === "bigint" && BigInt.asUintN(64, version) === version) {
      this.writeUint64(NumberTag.bigint, version);
    } else if (isDate(version)) {
      this.writeFloat(NumberTag.date, version.getTime());
    } else {
      throw createInvalidError(`${subject} must be a number, or a BigInt from 0 to 2^63 - 1`);
    }
  }

  #writeResidency(nodes: readonly string[]): void {
    checkArray("residency", nodes);
    const start = this.beginSection();
    for (const node of nodes) this.writeName("a node in residency", node);
    this.endSection(start);
  }

  #writePayload(write: { op: string; fields?: unknown; value?: unknown } & PutOptions): void {
    const { fields, value, index } = write;
    const start = this.beginSection();
    if (value === undefined) {
      if (fields !== undefined) this.#writeFields("fields", fields, NO_EDIT);
      else if (write.op !== "invalidate") throw createInvalidError(`a ${write.op} needs a value`);
    } else if (fields !== undefined) {
      throw createInvalidError("a write has both fields and value");
    } else if (isRecord(value)) {
      this.#writeFields("value", value, NO_EDIT);
    } else {
      this.#writeField("", value, NO_EDIT);
    }
    if (index !== undefined) this.#writeIndexEntries(index, NO_EDIT);
    this.endSection(start);
  }

  #writePatch({ set, unset, add, max, min, merge, index }: Patch): void {
    const start = this.beginSection();
    if (set !== undefined) this.#writeFields("set", set, EditTag.set);
    if (add !== undefined) this.#writeFields("add", add, EditTag.add);
    if (max !== undefined) this.#writeFields("max", max, EditTag.max);
    if (min !== undefined) this.#writeFields("min", min, EditTag.min);
    if (merge !== undefined) this.#writeFields("merge", merge, EditTag.merge);
    if (index !== undefined) this.#writeIndexEntries(index, EditTag.set);
    if (unset !== undefined) {
      checkArray("unset", unset);
      for (const name of unset) {
        this.writeName("a name in unset", typeof name === "string" ? escapeName(name) : name);
        this.writeTag(EditTag.unset);
      }
    }
    this.endSection(start);
  }

  #writeFields(subject: string, fields: unknown, editTag: number): void {
    if (!isRecord(fields)) throw createInvalidError(`${subject} must be an object`);
    for (const name in fields) {
      const value = fields[name];
      // V8 optimizes this form of the check inside `for...in`, and not `Object.hasOwn`.
      if (value === undefined || !Object.prototype.hasOwnProperty.call(fields, name)) continue;
      if (name === "") throw createInvalidError(`${subject} has a member with an empty name`);
      this.#writeField(escapeName(name), value, editTag);
    }
  }

  #writeIndexEntries(index: unknown, editTag: number): void {
    if (!isRecord(index)) throw createInvalidError("index must be an object");
    for (const [name, entries] of Object.entries(index)) {
      checkArray(`the entries of index "${name}"`, entries);
      this.#writeField(COMPUTED_INDEX_PREFIX + name, entries, editTag);
    }
  }

  #writeField(name: string, value: unknown, editTag: number): void {
    this.writeText(name);
    if (editTag !== NO_EDIT) this.writeTag(editTag);
    if (typeof value === "string") {
      if (this.writeQuotedText(ValueTag.quotedText, value)) return;
    } else if (Number.isSafeInteger(value) && !Object.is(value, -0)) {
      this.writeFloat(ValueTag.integer, value as number);
      return;
    } else if (isUint8Array(value)) {
      this.writeTag(ValueTag.bytes);
      this.writeBytes(value);
      return;
    }
    this.writeTag(ValueTag.json);
    this.writeText(stringifyValue(value));
  }
}

export function checkArray(subject: string, value: unknown): void {
  if (!Array.isArray(value)) throw createInvalidError(`${subject} must be an array`);
}

/** Returns the bytes that `encode` writes. */
export function encodeAlone(encode: (encoder: Encoder) => void): Buffer {
  const encoder = new Encoder(8192);
  encode(encoder);
  return encoder.getBytes();
}
