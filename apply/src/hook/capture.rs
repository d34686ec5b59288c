//! Change capture: appending each change of a captured table to the change feed, in its commit.

use std::borrow::Cow;
use std::time::SystemTime;

use applyonce_audit::Header;
use applyonce_engine::Rows;
use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::change::{Cause, Change};
use crate::error::Result;
use crate::record::Record;
use crate::storage::{
    ChangeBounds, ChangeHead, Image, Journal, Key, Keyspace, Meta, StoredChange, generate_epoch,
    keys,
};

/// Writes the entries of the change feed.
#[derive(Default)]
pub struct ChangeRecorder {
    /// The record key prefix of each captured table.
    table_prefixes: HashSet<Key>,
    /// Random, so that a copy of the store's files gets other epochs.
    seed: u64,
    /// The identity of the current transaction. `origin` is kept for its allocation.
    origin: String,
    log_key: Option<u64>,
    /// Whether the current transaction has an entry.
    has_entry: bool,
}

impl ChangeRecorder {
    /// Reads the captured tables again, and draws a new seed.
    pub fn reload(&mut self, rows: &impl Rows) -> Result<()> {
        let bounds = ChangeBounds::load(rows)?;
        let tables = bounds.list_captured_tables();
        self.table_prefixes = tables.map(|table| Keyspace::Records.build_key(table, &[])).collect();
        if !self.table_prefixes.is_empty() {
            self.seed = generate_epoch()?;
        }
        Ok(())
    }

    pub fn captures(&self, record_key: &[u8]) -> bool {
        !self.table_prefixes.is_empty()
            && self.table_prefixes.contains(keys::get_table_tombstone_key(record_key))
    }

    /// Starts a group of changes: those of the transaction with `header`, or of none.
    pub fn begin_transaction(&mut self, header: Option<&Header>) {
        if self.table_prefixes.is_empty() {
            return;
        }
        self.has_entry = false;
        self.log_key = header.map(|header| header.log_key.0);
        self.origin.clear();
        self.origin.push_str(header.map_or("", |header| header.origin));
    }

    /// Stages an entry for `change`, if its table is captured.
    pub fn record_change(&mut self, change: &Change, journal: &mut Journal) -> Result<()> {
        // A backfill changes no record, and an install invalidates every position.
        if self.table_prefixes.is_empty()
            || matches!(change.cause, Cause::Backfill | Cause::Install)
        {
            return Ok(());
        }
        let record = Keyspace::Records.build_key(change.new.table(), change.new.key());
        if !self.captures(&record) {
            return Ok(());
        }
        let old_row = change.old.get_image_row();
        let new_row = change.new.get_image_row();
        let stored = StoredChange {
            continues_transaction: self.has_entry,
            identity: self.log_key.map(|log_key| (self.origin.as_str(), log_key)),
            record: &record,
            is_forget: change.is_forget,
            old: build_image(change.old, &old_row),
            new: build_image(change.new, &new_row),
        };
        if change.old.has_large_values() || change.new.has_large_values() {
            ChangeHead::retain_values(journal, &stored)?;
        }
        ChangeHead::append(journal, self.compute_salt(), Some(stored))?;
        self.has_entry = true;
        Ok(())
    }

    /// A process that resumes from a memory snapshot has the same seed, so the salt also covers the
    /// identity, and the system's time, since local identities then repeat. It covers no payload.
    fn compute_salt(&self) -> u64 {
        if self.has_entry {
            return self.seed;
        }
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let numbers = [self.log_key.unwrap_or(0), nanos].map(u64::to_le_bytes);
        let origin_hash = xxh3_64_with_seed(self.origin.as_bytes(), self.seed);
        xxh3_64_with_seed(numbers.as_flattened(), origin_hash)
    }
}

fn build_image<'a>(record: &Record, row: &'a Option<Cow<[u8]>>) -> Image<'a> {
    Image { state: record.state(), is_erased: false, row: row.as_deref() }
}
