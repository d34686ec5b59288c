/** The log and the change feed as async iterators. */

import { checkMembers, convertNativeError, createInvalidError } from "./errors.ts";
import { toNativeKey } from "./keys.ts";
import type { NativePipe } from "./native.ts";
import { View } from "./reader.ts";
import type { Session } from "./session.ts";
import type { ChangeBatch, Key, LogEntry } from "./types.ts";
import { parseOutput } from "./values.ts";

export interface FeedOptions {
  /** Waits for further commits at the end, until the feed or the store is closed. */
  follow?: boolean;
  /** Closes the feed when it is aborted. */
  signal?: AbortSignal;
}

export interface LogOptions extends FeedOptions {
  /** Leaves out the bodies whose residency leaves out this node. */
  forNode?: string;
  /** The first position; by default the oldest that the log holds. */
  start?: number;
  /** A saved cursor, which replaces `start` if it exists. */
  cursor?: string;
}

/** Unlike the log, the change feed follows by default. */
export interface ChangeOptions extends FeedOptions {
  /** By default, every table that captures changes. */
  tables?: readonly string[];
  /** Selects the keys whose encoding begins with that of `prefix`. */
  prefix?: Key;
  /** The `position` of a batch, or `"oldest"`; by default the changes from now on. */
  start?: string;
  /** A saved cursor, which replaces `start` if it exists. */
  cursor?: string;
  /** Gives the feed a `view` of the state before its first change. */
  withView?: boolean;
}

const FEED_MEMBERS = new Set(["follow", "signal"]);
const LOG_MEMBERS = new Set([...FEED_MEMBERS, "start", "cursor", "forNode"]);
const CHANGE_MEMBERS = new Set([
  ...FEED_MEMBERS,
  "start",
  "cursor",
  "tables",
  "prefix",
  "withView",
]);

type ParsePage<T> = (items: unknown, bytes: Buffer) => T[];

/** Iterates once. It holds a thread until it has ended, failed or been closed. */
export class Feed<T> implements AsyncIterable<T>, Disposable {
  readonly #session: Session;
  readonly #signal: AbortSignal | undefined;
  readonly #closePipe: () => void;
  readonly #items: AsyncGenerator<T, undefined>;
  #isClosed = false;

  /** @internal */
  constructor(session: Session, pipe: NativePipe, parsePage: ParsePage<T>, signal?: AbortSignal) {
    this.#session = session;
    this.#signal = signal;
    this.#closePipe = session.trackPipe(pipe);
    this.#items = this.#readItems(pipe, parsePage);
    signal?.addEventListener("abort", this.close);
    if (signal?.aborted) this.close();
  }

  /** Ends the iteration, also while it waits for a commit. */
  readonly close = (): void => {
    this.#isClosed = true;
    this.#signal?.removeEventListener("abort", this.close);
    this.#closePipe();
  };

  [Symbol.dispose](): void {
    this.close();
  }

  [Symbol.asyncIterator](): AsyncIterator<T, undefined> {
    return {
      next: () => this.#items.next(),
      return: () => {
        // A generator would handle `return` only after a pending `next`.
        this.close();
        return this.#items.return(undefined);
      },
    };
  }

  #hasEnded(): boolean {
    return this.#isClosed || this.#session.isClosed;
  }

  async *#readItems(pipe: NativePipe, parsePage: ParsePage<T>): AsyncGenerator<T, undefined> {
    try {
      while (!this.#hasEnded()) {
        const [json, bytes] = await pipe.request();
        if (json === null || bytes === null) return;
        for (const item of parsePage(parseOutput(json), bytes)) {
          if (this.#hasEnded()) return;
          yield item;
        }
      }
    } catch (error) {
      if (!this.#hasEnded()) throw convertNativeError(error);
    } finally {
      this.close();
    }
  }
}

export interface ChangeFeed extends Feed<ChangeBatch> {
  /** The position at which the feed was opened. */
  readonly start: string;
  /** With `withView`, the store before the feed's first change. Close it once it is copied. */
  readonly view: View | undefined;
}

/** Opens the log, or with `receipts` the transactions that a peer lacks. */
export function openLog(session: Session, options: LogOptions, receipts?: Uint8Array) {
  checkMembers("the options of a feed", options, receipts ? FEED_MEMBERS : LOG_MEMBERS);
  const { signal, ...query } = options;
  const pipe = session.call((handle) => handle.openLog(JSON.stringify(query), receipts));
  return new Feed(session, pipe, parseLogPage, signal);
}

function parseLogPage(items: unknown, bytes: Buffer): LogEntry[] {
  let startOffset = 0;
  return (items as (LogEntry & { endOffset: number })[]).map(({ endOffset, ...entry }) => {
    entry.bytes = bytes.subarray(startOffset, endOffset);
    startOffset = endOffset;
    return entry;
  });
}

export function openChanges(session: Session, options: ChangeOptions): ChangeFeed {
  checkMembers("the options of changes", options, CHANGE_MEMBERS);
  const { signal, prefix, follow = true, withView = false, ...selection } = options;
  if (withView && (options.start ?? options.cursor) !== undefined) {
    throw createInvalidError("withView cannot be combined with start or cursor");
  }
  const nativePrefix = prefix === undefined ? null : toNativeKey(prefix);
  const query = JSON.stringify({ ...selection, prefix: nativePrefix, follow, withView });
  const [pipe, start, reader] = session.call((handle) => handle.openChanges(query));
  const parsePage = (items: unknown) => {
    const batches = items as ChangeBatch[];
    for (const change of batches.flatMap((batch) => batch.changes)) {
      change.key = change.old.key = change.new.key = session.decodeKey(change.table, change.key);
    }
    return batches;
  };
  const view = reader ? new View(session, reader) : undefined;
  return Object.assign(new Feed(session, pipe, parsePage, signal), { start, view });
}
