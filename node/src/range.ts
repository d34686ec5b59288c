/** Lazy ranges of a table or an index. */

import { isDate } from "node:util/types";

import { ExtendedIterable } from "@harperfast/extended-iterable";

import { checkArray } from "./encoder.ts";
import { callNative, checkMembers, createInvalidError } from "./errors.ts";
import { toNativeKey } from "./keys.ts";
import type { NativeReader } from "./native.ts";
import type { Session } from "./session.ts";
import type { IndexRangeOptions, Key, RangeOptions, TableEntry } from "./types.ts";
import { parseOutput, stringifyValue } from "./values.ts";

/**
 * The iterable that `lmdb` and `@harperfast/rocksdb-js` return, with lazy `map`, `filter` and
 * `slice`, and `asArray`. Each iteration reads one consistent view.
 */
export type Range<T> = ExtendedIterable<T> & AsyncIterable<T>;

// The library's declarations omit the constructor.
const RangeClass = ExtendedIterable as unknown as new <T>(source: Iterable<T>) => Range<T>;

const RANGE_MEMBERS = new Set(
  "start end exclusiveStart inclusiveEnd reverse offset limit".split(" "),
);
const INDEX_RANGE_MEMBERS = new Set([...RANGE_MEMBERS, "equal", "prefix"]);
/** Pages double between these sizes, so that a loop that ends early has read little. */
const MIN_PAGE_COUNT = 16;
const MAX_PAGE_COUNT = 512;
/** Outside these, a Date's text has a signed year and does not sort by time, so bounds are clamped. */
const MIN_SORTED_DATE = new Date("0000-01-01T00:00:00.000Z");
const MAX_SORTED_DATE = new Date("9999-12-31T23:59:59.999Z");

export function createTableRange<V>(
  session: Session,
  reader: NativeReader,
  name: string,
  options: RangeOptions,
): Range<TableEntry<V>> {
  const query = { source: buildTableSource(name, options), keysOnly: false };
  return createRange(session, reader, query, options, (item) => decodeEntry<V>(session, item));
}

export function createKeyRange(
  session: Session,
  reader: NativeReader,
  name: string,
  options: RangeOptions,
): Range<Key> {
  const query = { source: buildTableSource(name, options), keysOnly: true };
  return createRange(session, reader, query, options, (key) => session.decodeKey(name, key));
}

export function createIndexRange<V>(
  session: Session,
  reader: NativeReader,
  name: string,
  options: IndexRangeOptions,
): Range<TableEntry<V>> {
  checkMembers("the options of getRange", options, INDEX_RANGE_MEMBERS);
  const { equal = [], prefix } = options;
  checkArray("equal", equal);
  const index = {
    name,
    equal: equal.map((value) => stringifyValue(value)),
    prefix: prefix === undefined ? null : stringifyValue(prefix),
    ...buildBounds(options, stringifyValue),
  };
  const query = { source: { index }, keysOnly: false };
  return createRange(session, reader, query, options, (item) => decodeEntry<V>(session, item));
}

function buildTableSource(name: string, options: RangeOptions): object {
  checkMembers("the options of getRange", options, RANGE_MEMBERS);
  return { table: { name, ...buildBounds(options, toNativeKey) } };
}

/** The lower and upper bound, in the JSON form of Rust's `Bound`. */
function buildBounds<T>(options: RangeOptions<T>, encode: (item: T) => unknown): object {
  const encodeBound = (item: T, isIncluded: boolean) => ({
    [isIncluded ? "Included" : "Excluded"]: encode(item),
  });
  const buildBound = (item: T | undefined, isIncluded: boolean, isLower: boolean) => {
    if (item === undefined) return "Unbounded";
    if (isDate(item) && item > MAX_SORTED_DATE) return encodeBound(MAX_SORTED_DATE as T, !isLower);
    if (isDate(item) && item < MIN_SORTED_DATE) return encodeBound(MIN_SORTED_DATE as T, isLower);
    return encodeBound(item, isIncluded);
  };
  const reverse = Boolean(options.reverse);
  const start = buildBound(options.start, !options.exclusiveStart, !reverse);
  const end = buildBound(options.end, Boolean(options.inclusiveEnd), reverse);
  return { range: reverse ? [end, start] : [start, end], reverse };
}

function decodeEntry<V>(session: Session, item: unknown): TableEntry<V> {
  const entry = item as TableEntry<V>;
  entry.key = session.decodeKey(entry.table, entry.key);
  return entry;
}

function createRange<T>(
  session: Session,
  reader: NativeReader,
  query: { source: object; keysOnly: boolean },
  { offset = 0, limit = Infinity }: RangeOptions<unknown>,
  decodeItem: (item: unknown) => T,
): Range<T> {
  for (const count of [offset, limit]) {
    if (count !== Infinity && !(Number.isInteger(count) && count >= 0)) {
      throw createInvalidError("offset and limit must be non-negative integers");
    }
  }
  const queryText = JSON.stringify({ ...query, offset: Math.min(offset, Number.MAX_SAFE_INTEGER) });
  function* readItems(): Generator<T> {
    const cursor = session.call(() => reader.openCursor(queryText));
    try {
      let readCount = 0;
      while (readCount < limit) {
        session.checkOpen();
        const pageCount = Math.min(Math.max(readCount, MIN_PAGE_COUNT), MAX_PAGE_COUNT);
        const text = callNative(() => cursor.readPage(Math.min(pageCount, limit - readCount)));
        const page = parseOutput(text) as unknown[];
        if (page.length === 0) return;
        readCount += page.length;
        for (const item of page) yield decodeItem(item);
      }
    } finally {
      cursor.close();
    }
  }
  return new RangeClass({ [Symbol.iterator]: readItems });
}
