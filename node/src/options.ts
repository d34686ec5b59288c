/** Converts options for `options.rs`, which checks them. */

import { checkArray } from "./encoder.ts";
import type { OpenOptions, TableOptions } from "./types.ts";
import { COMPUTED_INDEX_PREFIX, escapeName } from "./values.ts";

export function toNativeTableOptions(options: TableOptions): object {
  const { stubFields = [], stubIndexes = [], ...otherOptions } = options;
  checkArray("stubFields", stubFields);
  checkArray("stubIndexes", stubIndexes);
  const indexFields = stubIndexes.map((name) => COMPUTED_INDEX_PREFIX + name);
  return { ...otherOptions, stubFields: [...stubFields.map(escapeName), ...indexFields] };
}

/** `maxQueuedBytes` is left out, as it belongs to one handle. */
export function stringifyStoreOptions(options: OpenOptions): string {
  const entries = Object.entries(options.tables ?? {});
  const converted = entries.map(([name, table]) => [name, toNativeTableOptions(table)] as const);
  const tables = options.tables && Object.fromEntries(converted);
  return JSON.stringify({ ...options, tables, maxQueuedBytes: undefined });
}
