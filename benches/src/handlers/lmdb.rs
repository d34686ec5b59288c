//! The baseline handler's tables in LMDB: a named database each.

use std::ops::Bound;
use std::path::Path;

use heed::types::Bytes;
use heed::{CommitOrAbort, Database, Env, EnvOpenOptions, RwTxn};

use super::baseline::{Commit, Read, Table, Tables};
use crate::Result;

const MAP_BYTES: usize = 64 << 30;

type Rows = Database<'static, Bytes, Bytes>;

pub struct LmdbTables {
    env: Env,
    tables: Vec<Rows>,
}

impl LmdbTables {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut options = EnvOpenOptions::new();
        options.map_size(MAP_BYTES).max_dbs(Table::NAMES.len() as u32);
        #[expect(unsafe_code, reason = "heed has no safe way to open an environment")]
        // SAFETY: the directory is a temporary one that nothing else changes while it is mapped.
        let env = unsafe { options.open(directory) }?;
        let create = |name| -> Result<Rows> {
            let created = env.create_databases_and_commit(env.write_txn()?, |opener, txn| {
                opener
                    .create_database::<Bytes, Bytes>(txn, Some(name))
                    .map(CommitOrAbort::<_, ()>::Commit)
            })?;
            Ok(created.commit().ok_or("LMDB created no database")?)
        };
        let tables = Table::NAMES.into_iter().map(create).collect::<Result<_>>()?;
        Ok(Self { env, tables })
    }
}

impl Tables for LmdbTables {
    fn commit(&self, work: impl FnOnce(&mut dyn Commit) -> Result<()>) -> Result<()> {
        let mut commit = LmdbCommit { txn: self.env.write_txn()?, tables: &self.tables };
        work(&mut commit)?;
        Ok(commit.txn.commit()?)
    }

    fn get<T>(&self, table: Table, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let txn = self.env.read_txn()?;
        Ok(self.tables[table as usize].get(&txn, key)?.map(read))
    }

    fn scan_records(
        &self,
        from: &[u8],
        limit: usize,
        mut visit: impl FnMut(&[u8], &[u8]),
    ) -> Result<()> {
        let txn = self.env.read_txn()?;
        let range = (Bound::Included(from), Bound::Unbounded);
        for row in self.tables[Table::Records as usize].range(&txn, &range)?.take(limit) {
            let (key, value) = row?;
            visit(key, value);
        }
        Ok(())
    }
}

struct LmdbCommit<'a> {
    txn: RwTxn<'a>,
    tables: &'a [Rows],
}

impl Commit for LmdbCommit<'_> {
    fn get(&self, table: Table, key: &[u8], read: Read) -> Result<()> {
        read(self.tables[table as usize].get(&self.txn, key)?)
    }

    fn set(&mut self, table: Table, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let rows = self.tables[table as usize];
        Ok(match value {
            Some(value) => rows.put(&mut self.txn, key, value),
            None => rows.delete(&mut self.txn, key).map(drop),
        }?)
    }
}
