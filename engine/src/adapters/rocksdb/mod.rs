//! The RocksDB adapter.
//!
//! A batch arrives sorted, so it is written as a table file and ingested. That is atomic and
//! durable, and skips RocksDB's own log and memtable, which would duplicate those of applyonce.

mod instance;
mod repair;
mod snapshot;

use std::path::Path;
use std::{fmt, io};

use rocksdb::{BlockBasedOptions, Cache, DBCompressionType, ErrorKind, Options};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::adapters::reopening::ReopeningEngine;
use crate::{Driver, Engine, Error, Result};
use instance::RocksInstance;

/// Enough for 128 GiB of tables.
const MAX_OPEN_FILES: u64 = 4096;

/// The driver for RocksDB, with the host's options.
#[derive(Clone)]
pub struct RocksDb {
    options: Options,
}

impl RocksDb {
    /// Uses the host's own options. They must keep the bytewise key order, and must not drop or
    /// change rows, as a compaction filter or FIFO compaction would. They must name no directory
    /// (for the WAL, info logs or tables): a purge opens a second database, and erases by
    /// directory.
    pub fn with_options(mut options: Options) -> Self {
        options.create_if_missing(true);
        // No memtable is ever used, but after a full disk RocksDB resumes only once one would fit.
        options.set_write_buffer_size(1 << 20);
        Self { options }
    }

    /// The default tuning, for a host to adjust: LZ4, bloom filters, a block cache, and at most
    /// a quarter of the process's limit on open files.
    pub fn recommended_options(cache_bytes: usize) -> Options {
        let mut table = BlockBasedOptions::default();
        table.set_bloom_filter(10.0, false);
        table.set_block_cache(&Cache::new_lru_cache(cache_bytes));
        let mut options = Options::default();
        options.set_block_based_table_factory(&table);
        options.set_compression_type(DBCompressionType::Lz4);
        // A compaction holds a hash of each key of the file that it writes, and rows can be tiny.
        options.set_target_file_size_base(32 << 20);
        // A table that reached the disk all at once would delay the syncs of the log.
        options.set_bytes_per_sync(1 << 20);
        options.set_keep_log_file_num(2);
        // Both files grow with each checkpoint, and a cache table makes many.
        options.set_max_log_file_size(1 << 20);
        options.set_max_manifest_file_size(4 << 20);
        options.set_max_open_files(get_open_file_budget());
        // Each shard of the table cache rounds its share of that budget up.
        options.set_table_cache_num_shard_bits(3);
        // With a budget, opening loads only a few tables, and each thread reserves address space.
        options.set_max_file_opening_threads(1);
        options
    }
}

/// A store has up to three engines open during an install, beside its log and the host's own files.
fn get_open_file_budget() -> i32 {
    let process_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (process_limit / 4).min(MAX_OPEN_FILES) as i32
}

impl Default for RocksDb {
    /// The [recommended options](Self::recommended_options) with a 256 MiB cache.
    fn default() -> Self {
        Self::with_options(Self::recommended_options(256 << 20))
    }
}

impl Driver for RocksDb {
    fn name(&self) -> &str {
        "rocksdb"
    }

    /// A compaction writes a second copy, and a read can keep the first until the next compaction.
    fn estimate_disk_bytes(&self, row_bytes: usize) -> usize {
        2 * row_bytes
    }

    fn open(&self, directory: &Path) -> Result<Box<dyn Engine>> {
        let options = self.options.clone();
        ReopeningEngine::open(directory, move |directory| RocksInstance::open(&options, directory))
    }

    fn open_read_only(&self, directory: &Path) -> Result<Box<dyn Engine>> {
        ReopeningEngine::open_read_only(directory, |directory| {
            // RocksDB would create a missing directory.
            directory.metadata()?;
            RocksInstance::open_read_only(&self.options, directory, Error::ReadOnly)
        })
    }
}

impl From<rocksdb::Error> for Error {
    fn from(cause: rocksdb::Error) -> Self {
        match cause.kind() {
            ErrorKind::IOError => io::Error::new(parse_io_kind(cause.as_ref()), cause).into(),
            ErrorKind::Corruption => Self::engine(cause)
                .add_prefix("RocksDB's files are corrupt; restore a backup".into()),
            _ => Self::engine(cause),
        }
    }
}

/// RocksDB reports an `errno` only as the text at the end of its message.
fn parse_io_kind(message: &str) -> io::ErrorKind {
    let description = message.rsplit(": ").next().unwrap_or(message);
    let errnos =
        [Errno::NOSPC, Errno::DQUOT, Errno::FBIG, Errno::NOMEM, Errno::ACCESS, Errno::ROFS];
    let mut errors = errnos.into_iter().map(io::Error::from);
    let matching = errors.find(|error| error.to_string().starts_with(&format!("{description} (")));
    matching.map_or(io::ErrorKind::Other, |error| error.kind())
}

impl fmt::Debug for RocksDb {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("RocksDb").finish_non_exhaustive()
    }
}
