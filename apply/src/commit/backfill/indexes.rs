//! Creating, building and dropping indexes. A build stores its progress with each batch, so any
//! program can resume it.

use serde_bytes::ByteBuf;

use super::{Backfiller, visit_batch};
use crate::error::Result;
use crate::index::{Index, IndexCatalog, build_entries};
use crate::storage::{Journal, Keyspace, Meta};

impl Backfiller<'_> {
    /// Adds `definition` to the catalog, unless it is there. Commits maintain it from now on.
    pub fn declare_index(&mut self, definition: &Index) -> Result<()> {
        let mut catalog = IndexCatalog::load(self.commit_log.rows())?;
        if catalog.contains(definition)? {
            return Ok(());
        }
        catalog.insert(definition.clone(), false);
        self.save_indexes(catalog)
    }

    /// Removes an index from the catalog, which orphans its entries. Returns whether it was there.
    pub fn drop_index(&mut self, name: &str) -> Result<bool> {
        let mut catalog = IndexCatalog::load(self.commit_log.rows())?;
        if !catalog.remove(name) {
            return Ok(false);
        }
        self.save_indexes(catalog)?;
        self.orphans.restart();
        Ok(true)
    }

    /// The name of an index whose build has not finished.
    pub fn find_unbuilt_index(&self) -> Result<Option<String>> {
        let mut indexes = IndexCatalog::load(self.commit_log.rows())?.indexes.into_iter();
        Ok(indexes.find(|index| !index.is_ready()).map(|index| index.definition.name))
    }

    /// Adds the entries of a batch of records. Returns whether the index is ready.
    pub fn build_index(&mut self, name: &str) -> Result<bool> {
        let mut catalog = IndexCatalog::load(self.commit_log.rows())?;
        let index = catalog.get(name)?.clone();
        let Some(build_from) = &index.build_from else { return Ok(true) };
        let unbuilt = Keyspace::Records.name_range(&index.definition.table).at_least(build_from);
        self.commit_log.commit_rows(|journal| {
            let add_entry = |journal: &mut Journal, key: &[u8], row: &[u8]| {
                let record = self.runner.decode_record(&journal.buffer, key, row)?;
                for entry in build_entries(&index, &record) {
                    journal.set(&entry.key, Some(&entry.encode_value()))?;
                }
                Ok(())
            };
            let resume_from = visit_batch(journal, unbuilt, add_entry)?;
            let is_ready = resume_from.is_none();
            if let Some(stored) = catalog.indexes.iter_mut().find(|stored| stored.id == index.id) {
                stored.build_from = resume_from.map(ByteBuf::from);
            }
            journal.save(&catalog)?;
            Ok(is_ready)
        })
    }

    fn save_indexes(&mut self, catalog: IndexCatalog) -> Result<()> {
        self.commit_log.commit_rows(|journal| journal.save(&catalog))?;
        self.runner.set_indexes(catalog);
        Ok(())
    }
}
