/** The data types of the API. */

/** A key, which sorts as `ordered-binary` encodes it. */
export type Key = string | number | bigint | boolean | symbol | null | Uint8Array | Key[];

/**
 * A version or log key. It is returned as a `bigint` only where a number would not be exact, which
 * with the default `versionUnit` happens only if it was given as one.
 */
export type Version = number | bigint;

export type Fields = Record<string, unknown>;

export interface Identity {
  origin: string;
  logKey: Version;
}

export interface Provenance {
  actor?: string;
  /** The client's clock, by convention in microseconds since 1970. It never affects order. */
  clientTime?: number;
}

export interface Expiry {
  /** When the record expires: a `Date`, or a version. On a patch, 0 removes the expiry. */
  expiresAt?: Version | Date;
  /** The record's entries in each computed index, by the index's name. */
  index?: Record<string, readonly unknown[]>;
}

export interface PutOptions extends Expiry {
  /** The nodes that serve the body; all by default. */
  residency?: readonly string[];
}

/** Edits to the fields of one record. Each field may be named once. */
export interface Patch extends Expiry {
  set?: Fields;
  unset?: readonly string[];
  add?: Record<string, number | bigint>;
  max?: Record<string, number | bigint>;
  min?: Record<string, number | bigint>;
  /** Operands for the table's merge function. */
  merge?: Fields;
}

export interface ForgetRequest {
  requestor: string;
  /** The legal basis. */
  basis: string;
}

/** `fields` is an object. `value` is any value, such as a `Buffer` that the host encoded. */
export type Payload = { fields: object; value?: never } | { value: unknown; fields?: never };

export type Write = {
  table: string;
  version?: Version;
  /** Marks a decoded write that has only the stub fields of the one that its origin made. */
  projected?: boolean;
} & (
  | ({ op: "put"; key: Key } & Payload & PutOptions)
  | ({ op: "invalidate"; key: Key } & Partial<Payload> & PutOptions)
  | ({ op: "patch"; key: Key } & Patch)
  | { op: "delete"; key: Key }
  | ({ op: "forget"; key: Key } & ForgetRequest)
  | { op: "relocate"; key: Key; residency: readonly string[] }
  | ({ op: "publish"; key: Key } & Payload)
  | { op: "erased"; key: Key; forgottenAt: Version }
  | { op: "truncate" }
);

/** A transaction that has an identity, as `apply` takes it. */
export interface ReplicatedTransaction extends Identity {
  /** The origin's previous log key. Without it, each sparse log key costs a receipt interval. */
  prev?: Version;
  /** The version of the writes; the log key by default. */
  version?: Version;
  provenance?: Provenance;
  writes: readonly Write[];
}

export type WriteOutcome =
  | "applied"
  | "merged"
  | "superseded"
  | "no_op"
  | "rejected"
  | "not_a_number"
  | "merge_refused"
  | "no_record"
  | "unrecorded";

export interface Outcome {
  /** Whether the identity had been seen before, so that nothing was written. */
  readonly duplicate: boolean;
  /** The position in this store's log, if the transaction was logged. */
  readonly position?: number;
  readonly writes: readonly WriteOutcome[];
}

/** The result of a local write. */
export interface Commit extends Outcome, Partial<Identity> {
  readonly version?: Version;
}

export interface LocalOptions {
  /** Fails the write with `ERR_CHANGED` unless the record still has this revision. */
  ifRevision?: string;
  /** Replaces the version that the store would assign, so the write can be superseded. */
  version?: Version;
  provenance?: Provenance;
}

export type State = "absent" | "live" | "stub" | "relocated" | "expired" | "deleted" | "forgotten";

export interface Entry<V = Fields> {
  key: Key;
  state: State;
  /** The whole value, if the record is live or its body has been cached by `fill`. */
  value?: V;
  /** The fields that a record without its body keeps for search. */
  stubFields?: Fields;
  version?: Version;
  expiresAt?: Version;
  residency?: string[];
}

export interface RevisedEntry<V = Fields> extends Entry<V> {
  /** Identifies this state of the record on this node. */
  revision: string;
}

export interface TableEntry<V = Fields> extends Entry<V> {
  table: string;
}

export interface RangeOptions<T = Key> {
  /** The first item, which in `reverse` is the highest. */
  start?: T;
  /** The item before which the range ends. */
  end?: T;
  exclusiveStart?: boolean;
  inclusiveEnd?: boolean;
  reverse?: boolean;
  offset?: number;
  limit?: number;
}

/** `start`, `end` and `prefix` apply to the field after those that `equal` fixes. */
export interface IndexRangeOptions extends RangeOptions<unknown> {
  equal?: readonly unknown[];
  prefix?: string | Uint8Array;
}

/** An index on fields, or on the entries that writes send in their `index` member. */
export type IndexDefinition =
  | { table: string; fields: readonly string[]; unique?: boolean; multiEntry?: boolean }
  | { table: string; computed: true };

/** The records that share their values in a unique index. */
export interface Violation {
  table: string;
  values: unknown[];
  keys: Key[];
}

export interface TableOptions {
  /** Makes a patch change only a record that exists. */
  updateOnly?: boolean;
  captureChanges?: boolean;
  merge?: "json_merge_patch" | "set_union";
  /** The fields that a node keeps outside a record's residency, and after an eviction. */
  stubFields?: readonly string[];
  /** The computed indexes whose entries it keeps too. */
  stubIndexes?: readonly string[];
  /** Declares that the bodies also live elsewhere, so that `evict` may drop the last copy. */
  cache?: boolean;
  /** Makes this node evict the least recently used bodies above this size. */
  budgetBytes?: number;
}

export interface OpenOptions {
  /** This node's name; `"local"` in a new store by default. */
  node?: string;
  /** `"lmdb"` in a new store by default. */
  engine?: "lmdb" | "rocksdb";
  /** `"float-milliseconds"` in a new store by default. */
  versionUnit?: "float-milliseconds" | "milliseconds" | "microseconds" | "nanoseconds" | "sequence";
  tables?: Record<string, TableOptions>;
  /** Makes `readMissing` send a peer no body whose residency leaves it out. Set it on all replicas. */
  partialReplica?: boolean;
  /** Refuses local writes. */
  follower?: boolean;
  /** The size of the write buffer; 128 MiB by default. */
  bufferBytes?: number;
  /** The size of RocksDB's block cache; 256 MiB by default. */
  blockCacheBytes?: number;
  /** How long a forget waits for others to share its purge; 10 minutes by default. */
  purgeDelayMs?: number;
  /** The log is pruned to `bytes`, and cursors delay that up to `capBytes`; 1 and 8 GiB. */
  retention?: { bytes: number; capBytes: number };
  /** The size of this thread's unsynced writes at which a further one blocks; 64 MiB by default. */
  maxQueuedBytes?: number;
}

export interface LogEntry extends Identity {
  position: number;
  writes: WriteOutcome[];
  /** The encoded transaction, which `apply` takes on any node. */
  bytes: Buffer;
}

export interface RecordChange {
  table: string;
  key: Key;
  old: Entry<unknown>;
  new: Entry<unknown>;
  /** Whether the change is a forget. Erase whatever you derived from the key's earlier changes. */
  forget: boolean;
}

/** The changes of one transaction, or of an expiry, which has no identity. */
export interface ChangeBatch extends Partial<Identity> {
  changes: RecordChange[];
  /** False if the next batch continues the transaction. */
  endsTransaction: boolean;
  /** The `start` of a feed that continues after this batch. */
  position: string;
}

export interface Purge {
  firstForget: number;
  lastForget: number;
  startedAt: string;
  finishedAt: string;
  [detail: string]: unknown;
}

export interface Certificate {
  node: string;
  stage: "logical" | "physical";
  forgets: {
    table: string;
    version: Version;
    identity: Identity;
    requestor: string | null;
    basis: string | null;
    requestedAt: string;
    purge: Purge | null;
    [detail: string]: unknown;
  }[];
  erasedFrom: string[];
  earlierCopies: { kind: string; label: string; madeAt: string }[];
  laggingCursors: string[];
  notCovered: string[];
  /** The certificate as a document. */
  text: string;
}

export interface Status {
  node: string;
  engine: string;
  versionUnit: string;
  firstPosition: number;
  lastPosition: number;
  highestVersion: Version;
  horizon: Record<"promised" | "effective" | "collected", Version | null>;
  pendingForgets: number;
  readOnly: string | null;
  writeFailure: string | null;
  counts: { applied: number; duplicates: number; [outcome: string]: number };
  [detail: string]: unknown;
}
