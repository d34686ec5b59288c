/** Exactly-once commits for replicated transactions, over LMDB or RocksDB. */

import { buffer } from "node:stream/consumers";

import { callNative, createInvalidError } from "./errors.ts";
import { addon } from "./native.ts";
import { stringifyStoreOptions } from "./options.ts";
import { Session } from "./session.ts";
import { Store } from "./store.ts";
import { type ByteSource, iterateChunks, sendStream } from "./streams.ts";
import type { OpenOptions } from "./types.ts";

export type { Bodies, BodyTransfer, ListTransfersOptions } from "./bodies.ts";
export { type ErrorCode, StoreError } from "./errors.ts";
export type { ChangeFeed, ChangeOptions, Feed, FeedOptions, LogOptions } from "./feed.ts";
export type { KeyEncoding } from "./keys.ts";
export type { Range } from "./range.ts";
export type { IndexReader, TableReader, View } from "./reader.ts";
export type { Delivery, Store } from "./store.ts";
export type { ByteSource } from "./streams.ts";
export type { Table } from "./table.ts";
export type { Transaction, TransactionOptions, TransactionTable } from "./transaction.ts";
export type * from "./types.ts";

const DEFAULT_MAX_QUEUED_BYTES = 64 << 20;

/**
 * Opens the store in the directory `path`, and creates it if need be. Every `open` of one path in
 * this process, from any worker thread, shares one store.
 */
export function open(path: string, options: OpenOptions = {}): Store {
  const { maxQueuedBytes = DEFAULT_MAX_QUEUED_BYTES } = options;
  if (!(maxQueuedBytes > 0)) throw createInvalidError("maxQueuedBytes must be a positive number");
  const handle = callNative(() =>
    addon.openHandle(path, stringifyStoreOptions(options), maxQueuedBytes),
  );
  return new Store(new Session(handle, maxQueuedBytes));
}

export interface RestoreOptions extends OpenOptions {
  /**
   * The current forget markers, from `exportMarkers`. With `"waived"`, records that were forgotten
   * after the backup come back.
   */
  markers: ByteSource | "waived";
}

/** Creates a store from a backup in the missing or empty directory `path`, and opens it. */
export async function restore(
  path: string,
  backup: ByteSource,
  options: RestoreOptions,
): Promise<Store> {
  const { markers, ...openOptions } = { ...(options as Partial<RestoreOptions>) };
  if (markers === undefined) {
    throw createInvalidError('restore needs markers: the output of exportMarkers, or "waived"');
  }
  const markerBytes = markers === "waived" ? undefined : await buffer(iterateChunks(markers));
  const storeOptions = stringifyStoreOptions(openOptions);
  const pipe = callNative(() => addon.startRestore(path, storeOptions, markerBytes));
  try {
    await sendStream(pipe, backup);
  } finally {
    pipe.close();
  }
  return open(path, openOptions);
}
