/** The encoding of a local transaction, which a table's writes and `transaction` share. */

import { type Encoder, OperationTag } from "./encoder.ts";
import { createInvalidError } from "./errors.ts";
import type { Key, ReplicatedTransaction } from "./types.ts";
import { isRecord } from "./values.ts";

export type LocalHeader = Partial<Omit<ReplicatedTransaction, "writes" | "version">>;

/** Requires that a record still has `revision`. */
export interface Condition {
  table: string;
  key: Key;
  revision: string;
}

export interface LocalOperation {
  header: LocalHeader;
  conditions: Iterable<Condition>;
  encodeWrites: (encoder: Encoder) => void;
  /** The record to read with the writes, which are then rolled back. */
  preview?: { table: string; key: Key };
}

export function encodeLocalOperation(encoder: Encoder, operation: LocalOperation): void {
  const { header, conditions, encodeWrites, preview } = operation;
  encoder.writeTag(preview ? OperationTag.preview : OperationTag.local);
  const start = encoder.beginSection();
  if (preview) encoder.writeAddress(preview.table, preview.key);
  encoder.writeHeader(header);
  const conditionsStart = encoder.beginSection();
  for (const { table, key, revision } of conditions) {
    encoder.writeAddress(table, key);
    encoder.writeName("ifRevision", revision);
  }
  encoder.endSection(conditionsStart);
  encodeWrites(encoder);
  encoder.endSection(start);
}

/** Throws unless `options` can be spread into a write. The encoder checks its members. */
export function checkOptions(options: unknown): void {
  if (!isRecord(options)) throw createInvalidError("the options of a write must be an object");
}
