//! Making a new store from a backup.

use std::fmt;
use std::io::Read;

use applyonce_audit::log::{Entry, LogBuilder};
use applyonce_audit::{Limits, Position};
use applyonce_engine::Driver;

use super::loader::{Loader, decode_tables};
use super::staging_store::StagingStore;
use super::stream::{Item, StreamHeader, StreamReader};
use crate::error::{Error, Result};
use crate::index::IndexCatalog;
use crate::model::{Settings, Time};
use crate::storage::{
    HookVersions, ImportGaps, Keyspace, LockedDirectory, LogBounds, Meta, PositionOffset,
    RestoreCount, StoredTables, create_directory, erase_covered,
};
use crate::table::{MergeFunctions, Tables};

/// The forget markers that a restore applies to its backup.
pub enum Markers<'a> {
    /// The current forget markers: what [`export_markers`](crate::Store::export_markers) wrote on a
    /// peer, or on this store before it was lost. A snapshot or a later backup also works.
    From(&'a mut dyn Read),
    /// None. Records that were forgotten after the backup are restored.
    Waived,
}

impl fmt::Debug for Markers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::From(_) => f.debug_tuple("From").finish_non_exhaustive(),
            Self::Waived => f.write_str("Waived"),
        }
    }
}
/// Loads the markers of `input`, and returns their count.
fn load_markers(input: impl Read, staging: &mut StagingStore, mut loader: Loader) -> Result<u64> {
    let (mut stream, _) = StreamReader::new(input)?;
    loop {
        match stream.read()? {
            Item::Row { key, value } if Keyspace::Markers.contains_key(key) => {
                loader.load(staging, key, value)?;
            }
            // Markers come first in every kind of stream.
            _ => return Ok(loader.new_markers),
        }
    }
}

/// Writes the engine and the log of a new store from the rest of the backup `stream`.
pub fn restore_files(
    (settings, merge_functions): (&Settings, &MergeFunctions),
    locked: &LockedDirectory,
    driver: &dyn Driver,
    stream: &mut StreamReader<impl Read>,
    header: &StreamHeader,
    markers: Markers,
) -> Result<()> {
    create_directory(&locked.engine_path(1))?;
    create_directory(&locked.log_path())?;
    let mut staging = StagingStore::new(
        driver.open(&locked.engine_path(1))?,
        settings.buffer_bytes,
        Tables::default(),
    )?;
    staging.highest_version = header.highest_version;
    staging.highest_message = Some(header.highest_version);
    let given_marker_count = match markers {
        Markers::From(input) => load_markers(input, &mut staging, Loader::new(&locked.values))?,
        Markers::Waived => 0,
    };

    if !(1..=Limits::HIGHEST_NUMBER).contains(&header.first_position.0) {
        return Err(Error::BadStream("its header is malformed"));
    }
    let mut log = LogBuilder::new(&locked.log(), header.first_position, settings.segment_bytes)?;
    let mut loader = Loader::new(&locked.values);
    loop {
        match stream.read()? {
            Item::Row { key, value } => {
                if *key == *StoredTables::key() {
                    let stored = decode_tables(value)?;
                    staging.tables = Tables::new(&stored, merge_functions, settings.limits);
                }
                // Derived rows may hold payloads of the forgets that the backup lacks, so they are
                // dropped and rebuilt.
                let is_stale = |loader: &Loader| {
                    loader.matched_markers < given_marker_count
                        && (Keyspace::HookRows.contains_key(key)
                            || Keyspace::IndexEntries.contains_key(key)
                            || *key == *HookVersions::key())
                };
                if !loader.load(&mut staging, key, value)? && !is_stale(&loader) {
                    staging.set(key, value)?;
                }
            }
            Item::Logged(encoded) => {
                let marker =
                    |record: &[u8], _| Ok(staging.marker(record)?.map(|marker| marker.version));
                let redacted = erase_covered(encoded, marker)?;
                log.push(Entry::Transaction(redacted.as_deref().unwrap_or(encoded)))?;
            }
            Item::Skipped(count) => (0..count).try_for_each(|_| log.push(Entry::Local(&[])))?,
            Item::ValueChunk(chunk) => loader.values.receive_chunk(chunk)?,
            Item::End => break,
        }
    }
    loader.values.finish()?;
    let last = Position(log.position().0 - 1);
    log.finish()?;
    staging.apply_markers()?;
    if loader.matched_markers < given_marker_count {
        let mut indexes = IndexCatalog::load(&staging.journal.buffer)?;
        indexes.restart_builds();
        staging.save(&indexes)?;
    }
    staging.request_new_forgets(Time(settings.clock.now_micros()), last.next())?;
    let RestoreCount(earlier) = RestoreCount::load(&staging.journal.buffer)?;
    staging.save(&RestoreCount(earlier.saturating_add(1)))?;
    let mut bounds = LogBounds::load(&staging.journal.buffer)?;
    bounds.complete_from = bounds.complete_from.max(header.first_position);
    let offset = PositionOffset::load(&staging.journal.buffer)?;
    staging.save(&bounds)?;
    staging.save(&ImportGaps::default())?;
    staging.save(&offset.rebase(bounds.complete_from, last.next())?)?;
    staging.finish(last)
}
