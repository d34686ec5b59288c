/** The handlers that the benchmark compares. Each acknowledges a batch only once it is synced. */

import { RocksDatabase } from "@harperfast/rocksdb-js";
import { open } from "applyonce";
import { open as openLmdb } from "lmdb";

import { type Delivery, type Document, INDEXED_FIELD, TABLE } from "./workload.ts";

const BLOCK_CACHE_BYTES = 256 << 20;
const STRUCTURES = { sharedStructuresKey: Symbol.for("structures") };
const EMPTY = Buffer.alloc(0);

export interface Handler {
  /** Resolves to the number of transactions that were new. */
  commit(batch: Delivery[]): Promise<number>;
  get(key: string): Document | undefined;
  countIndexEntries(city: string): number;
  /** Writes all buffered changes to the engine's files, and closes the store. */
  close(): Promise<void>;
}

export const HANDLERS = {
  "applyonce on LMDB": (path: string) => openApplyonce(path, "lmdb"),
  "applyonce on RocksDB": (path: string) => openApplyonce(path, "rocksdb"),
  lmdb: (path: string) => Promise.resolve(openLmdbHandler(path)),
  "rocksdb-js": (path: string) => Promise.resolve(openRocksHandler(path)),
};
export type HandlerName = keyof typeof HANDLERS;

async function openApplyonce(path: string, engine: "lmdb" | "rocksdb"): Promise<Handler> {
  const blockCacheBytes = engine === "rocksdb" ? BLOCK_CACHE_BYTES : undefined;
  const store = open(path, { engine, blockCacheBytes });
  await store.createIndex("byCity", { table: TABLE, fields: [INDEXED_FIELD] });
  const table = store.table<Document>(TABLE);
  return {
    async commit(batch) {
      const outcomes = await store.applyBatch(batch);
      return outcomes.reduce((count, outcome) => count + Number(!outcome.duplicate), 0);
    },
    get: (key) => table.get(key),
    countIndexEntries: (city) => store.index("byCity").find(city).asArray.length,
    close: () => store.close(),
  };
}

/** A record of the baseline. A tombstone has no fields. */
interface Row {
  version: number;
  fields: Document | null;
}

/** An engine's transaction, as the baseline needs it. */
interface EngineTransaction {
  getRows(keys: string[]): (Row | undefined)[];
  putRow(key: string, row: Row): void;
  putIndexEntry(entry: string[]): void;
  removeIndexEntry(entry: string[]): void;
  putAuditRow(version: number, deliveries: Delivery[]): void;
}

/**
 * The baseline: it sorts the batch, reads each record once, and writes one audit row. A write at or
 * below its record's version counts as a duplicate, so unlike applyonce it drops a late patch.
 */
function commitBaselineBatch(transaction: EngineTransaction, batch: Delivery[]): number {
  const keys = [...new Set(batch.map((delivery) => delivery.writes[0].key))].sort();
  const oldRows = transaction.getRows(keys);
  const rows = new Map(keys.map((key, index) => [key, oldRows[index]]));
  const applied = batch.filter(({ logKey: version, writes: [write] }) => {
    const row = rows.get(write.key);
    if (row && row.version >= version) return false;
    let fields = null;
    if (write.op === "put") fields = write.fields;
    else if (write.op === "patch") fields = { ...row?.fields, ...write.set };
    rows.set(write.key, { version, fields });
    return true;
  });
  for (const [index, key] of keys.entries()) {
    const row = rows.get(key);
    if (!row || row === oldRows[index]) continue;
    transaction.putRow(key, row);
    const oldCity = oldRows[index]?.fields?.[INDEXED_FIELD];
    const city = row.fields?.[INDEXED_FIELD];
    if (oldCity === city) continue;
    if (oldCity !== undefined) transaction.removeIndexEntry([oldCity, key]);
    if (city !== undefined) transaction.putIndexEntry([city, key]);
  }
  if (applied[0]) transaction.putAuditRow(applied[0].logKey, applied);
  return applied.length;
}

function getCityRange(city: string) {
  return { start: [city, ""], end: [city, "~"] };
}

function openLmdbHandler(path: string): Handler {
  const root = openLmdb({ path, overlappingSync: true, noMemInit: true });
  const records = root.openDB<Row, string>("records", STRUCTURES);
  const index = root.openDB<Buffer, string[]>("index", { encoding: "binary" });
  const audit = root.openDB<Delivery[], number>("audit", STRUCTURES);
  const transaction: EngineTransaction = {
    getRows: (keys) => keys.map((key) => records.get(key)),
    putRow: (key, row) => void records.put(key, row),
    putIndexEntry: (entry) => void index.put(entry, EMPTY),
    removeIndexEntry: (entry) => void index.remove(entry),
    putAuditRow: (version, deliveries) => void audit.put(version, deliveries),
  };
  return {
    async commit(batch) {
      const appliedCount = await root.transaction(() => commitBaselineBatch(transaction, batch));
      await root.flushed;
      return appliedCount;
    },
    get: (key) => records.get(key)?.fields ?? undefined,
    countIndexEntries: (city) => index.getKeysCount(getCityRange(city)),
    async close() {
      await root.flushed;
      await root.close();
    },
  };
}

function openRocksHandler(path: string): Handler {
  RocksDatabase.config({ blockCacheSize: BLOCK_CACHE_BYTES });
  // This handler is the only writer, so it needs no memtable history for conflict checks.
  const tuning = { maxWriteBufferSizeToMaintain: 1, writeBufferSize: 64 << 20 };
  const records = RocksDatabase.open(path, { ...tuning, ...STRUCTURES, name: "records" });
  const index = RocksDatabase.open(path, { ...tuning, name: "index", encoding: "binary" });
  const audit = RocksDatabase.open(path, { ...tuning, ...STRUCTURES, name: "audit" });
  return {
    async commit(batch) {
      let appliedCount = 0;
      await records.transactionSync(
        (transaction) => {
          const options = { transaction };
          const engineTransaction: EngineTransaction = {
            getRows: (keys) => records.getManySync(keys) as (Row | undefined)[],
            putRow: (key, row) => {
              records.putSync(key, row, options);
            },
            putIndexEntry: (entry) => {
              index.putSync(entry, EMPTY, options);
            },
            removeIndexEntry: (entry) => {
              index.removeSync(entry, options);
            },
            putAuditRow: (version, deliveries) => {
              audit.putSync(version, deliveries, options);
            },
          };
          appliedCount = commitBaselineBatch(engineTransaction, batch);
        },
        { disableSnapshot: true },
      );
      // A commit has no option to sync. This overlaps with the next batch.
      if (appliedCount > 0) await records.syncWal();
      return appliedCount;
    },
    get: (key) => (records.getSync(key) as Row | undefined)?.fields ?? undefined,
    countIndexEntries: (city) => index.getKeysCount(getCityRange(city)),
    async close() {
      // This flushes every column family.
      await records.flush({ allowWriteStall: true });
      for (const database of [audit, index, records]) database.close();
    },
  };
}
