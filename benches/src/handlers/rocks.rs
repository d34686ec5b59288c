//! The baseline handler's tables in RocksDB: a column family each.

use std::path::Path;

use foldhash::HashMap;
use rocksdb::{ColumnFamily, DB, ReadOptions, WriteBatch, WriteOptions};

use super::CACHE_BYTES;
use super::baseline::{Commit, Read, Table, Tables};
use crate::Result;

pub struct RocksTables {
    db: DB,
    read_options: ReadOptions,
    write_options: WriteOptions,
}

impl RocksTables {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut options = applyonce::RocksDb::recommended_options(CACHE_BYTES);
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        let mut families = Table::NAMES.map(|name| (name, options.clone()));
        // Most reads miss the memtable, and a Bloom filter skips its lookup.
        let records = &mut families[Table::Records as usize].1;
        records.set_memtable_whole_key_filtering(true);
        records.set_memtable_prefix_bloom_ratio(0.02);
        let db = DB::open_cf_with_opts(&options, directory, families)?;
        let mut write_options = WriteOptions::default();
        write_options.set_sync(true);
        Ok(Self { db, read_options: ReadOptions::default(), write_options })
    }

    fn get_family(&self, table: usize) -> &ColumnFamily {
        self.db.cf_handle(Table::NAMES[table]).expect("`open` created it")
    }
}

impl Tables for RocksTables {
    fn commit(&self, work: impl FnOnce(&mut dyn Commit) -> Result<()>) -> Result<()> {
        let mut commit = RocksCommit {
            tables: self,
            families: std::array::from_fn(|table| self.get_family(table)),
            batch: WriteBatch::default(),
            unsorted: Default::default(),
        };
        work(&mut commit)?;
        // In key order, each insert into the memtable starts near the one before.
        for (rows, family) in commit.unsorted.iter().zip(commit.families) {
            let mut rows: Vec<_> = rows.iter().collect();
            rows.sort_unstable();
            for (key, value) in rows {
                add_to_batch(&mut commit.batch, family, key, value.as_deref());
            }
        }
        if !commit.batch.is_empty() {
            self.db.write_opt(commit.batch, &self.write_options)?;
        }
        Ok(())
    }

    fn get<T>(&self, table: Table, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let row =
            self.db.get_pinned_cf_opt(self.get_family(table as usize), key, &self.read_options)?;
        Ok(row.as_deref().map(read))
    }

    fn scan_records(
        &self,
        from: &[u8],
        limit: usize,
        mut visit: impl FnMut(&[u8], &[u8]),
    ) -> Result<()> {
        let mut rows = self.db.raw_iterator_cf(self.get_family(Table::Records as usize));
        rows.seek(from);
        for _ in 0..limit {
            let Some((key, value)) = rows.item() else { break };
            visit(key, value);
            rows.next();
        }
        Ok(rows.status()?)
    }

    fn compact(&self) -> Result<()> {
        for family in (0..Table::NAMES.len()).map(|table| self.get_family(table)) {
            self.db.flush_cf(family)?;
            self.db.compact_range_cf(family, None::<&[u8]>, None::<&[u8]>);
        }
        Ok(())
    }
}

struct RocksCommit<'a> {
    tables: &'a RocksTables,
    families: [&'a ColumnFamily; Table::NAMES.len()],
    batch: WriteBatch,
    /// The records and index entries written so far, which are sorted into `batch` at the end.
    unsorted: [HashMap<Vec<u8>, Option<Vec<u8>>>; 2],
}

impl Commit for RocksCommit<'_> {
    fn get(&self, table: Table, key: &[u8], read: Read) -> Result<()> {
        if let Some(row) = self.unsorted.get(table as usize).and_then(|rows| rows.get(key)) {
            return read(row.as_deref());
        }
        let RocksTables { db, read_options, .. } = self.tables;
        read(db.get_pinned_cf_opt(self.families[table as usize], key, read_options)?.as_deref())
    }

    fn set(&mut self, table: Table, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        match self.unsorted.get_mut(table as usize) {
            Some(rows) => _ = rows.insert(key.into(), value.map(Vec::from)),
            None => add_to_batch(&mut self.batch, self.families[table as usize], key, value),
        }
        Ok(())
    }
}

fn add_to_batch(batch: &mut WriteBatch, family: &ColumnFamily, key: &[u8], value: Option<&[u8]>) {
    match value {
        Some(value) => batch.put_cf(family, key, value),
        None => batch.delete_cf(family, key),
    }
}
