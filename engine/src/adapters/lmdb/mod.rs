//! The LMDB adapter. It needs no Cargo feature of `heed`, as those would apply to a host's own LMDB.
#![allow(unsafe_code)]

mod long_keys;
mod map;
mod snapshot;
mod write;

use std::io::{self, Read};
use std::num::NonZero;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::{fs, thread};

use heed::types::Bytes;
use heed::{CommitOrAbort, EnvFlags, EnvOpenOptions, MdbError};

use crate::adapters::reopening::{Instance, ReopeningEngine};
use crate::{Batch, Driver, Engine, Error, Result, Snapshot};
use long_keys::{DATABASE_NAME, LongKeys};
use map::MappedEnv;
use snapshot::LmdbSnapshot;

const MAX_READ_TXNS_PER_SNAPSHOT: usize = 16;
const LOCK_HEADER_BYTES: u64 = 128;
const READER_SLOT_BYTES: u64 = 64;

type Database = heed::Database<'static, Bytes, Bytes>;

/// The driver for LMDB, with the host's options.
#[derive(Clone, Debug)]
pub struct Lmdb {
    map_bytes: usize,
    max_readers: u32,
    read_ahead: bool,
}

impl Default for Lmdb {
    fn default() -> Self {
        Self { map_bytes: 32 << 20, max_readers: 4096, read_ahead: true }
    }
}

impl Lmdb {
    /// The address space to map initially; 32 MiB by default. The map grows by itself.
    pub fn initial_map_bytes(mut self, bytes: usize) -> Self {
        self.map_bytes = bytes;
        self
    }

    /// The number of reader slots; 4,096 by default. All views between two checkpoints share one
    /// slot per core, 16 at most.
    pub fn max_readers(mut self, slots: u32) -> Self {
        self.max_readers = slots;
        self
    }

    /// Whether the kernel reads ahead; `true` by default. `false` suits a store much larger than
    /// memory.
    pub fn read_ahead(mut self, is_enabled: bool) -> Self {
        self.read_ahead = is_enabled;
        self
    }
}

impl Driver for Lmdb {
    fn name(&self) -> &str {
        "lmdb"
    }

    /// Leaf pages are about half full, and a larger row takes whole pages of its own.
    fn estimate_disk_bytes(&self, row_bytes: usize) -> usize {
        const PAGE_BYTES: usize = 4096;
        const HEADER_BYTES: usize = 16;
        let stored_bytes = row_bytes + HEADER_BYTES;
        if stored_bytes <= PAGE_BYTES / 2 {
            stored_bytes * 2
        } else {
            stored_bytes.next_multiple_of(PAGE_BYTES)
        }
    }

    fn open(&self, directory: &Path) -> Result<Box<dyn Engine>> {
        let driver = self.clone();
        ReopeningEngine::open(directory, move |directory| {
            allocate_lock_file(directory, driver.max_readers)?;
            LmdbInstance::open(&driver, directory, EnvFlags::empty())
        })
    }

    fn open_read_only(&self, directory: &Path) -> Result<Box<dyn Engine>> {
        ReopeningEngine::open_read_only(directory, |directory| {
            LmdbInstance::open(self, directory, EnvFlags::READ_ONLY | EnvFlags::NO_LOCK)
        })
    }
}

/// LMDB maps a sparse lock file, and on a full disk the first touch of a page would kill the
/// process with SIGBUS. Filling the file beforehand makes that an error.
fn allocate_lock_file(directory: &Path, max_readers: u32) -> io::Result<()> {
    let path = directory.join("lock.mdb");
    let mut file = fs::File::options().append(true).create(true).mode(0o600).open(path)?;
    let required_bytes = LOCK_HEADER_BYTES + READER_SLOT_BYTES * u64::from(max_readers);
    let missing_bytes = required_bytes.saturating_sub(file.metadata()?.len());
    io::copy(&mut io::repeat(0).take(missing_bytes), &mut file).map(drop)
}

struct LmdbInstance {
    map: Arc<MappedEnv>,
    rows: Database,
    /// The first write creates this database, because opening must work on a full disk.
    long_keys: Option<LongKeys<'static>>,
    read_txn_count: usize,
    is_synced: bool,
}

impl LmdbInstance {
    fn open(driver: &Lmdb, directory: &Path, mut flags: EnvFlags) -> Result<Box<dyn Instance>> {
        flags.set(EnvFlags::NO_READ_AHEAD, !driver.read_ahead);
        let mut options = EnvOpenOptions::new().read_txn_without_tls();
        options.max_readers(driver.max_readers).max_dbs(1);
        // SAFETY: `NO_READ_AHEAD` is advice to the kernel. `NO_LOCK` comes only with `READ_ONLY`,
        // and then the caller excludes writers.
        unsafe { options.flags(flags) };
        let map = MappedEnv::open(directory, options, driver.map_bytes)?;
        let opened = map.env.open_databases_and_commit(map.env.read_txn()?, |opener, txn| {
            let rows = opener.open_database::<Bytes, Bytes>(txn, None)?;
            let long_keys = opener.open_database::<Bytes, Bytes>(txn, Some(DATABASE_NAME))?;
            heed::Result::Ok(CommitOrAbort::<_, ()>::Commit((rows, long_keys)))
        })?;
        let Some((Some(rows), long_keys)) = opened.commit() else {
            return Err(Error::engine("LMDB has no main database"));
        };
        let core_count = thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Box::new(Self {
            map: Arc::new(map),
            rows,
            long_keys: long_keys.map(LongKeys),
            read_txn_count: core_count.min(MAX_READ_TXNS_PER_SNAPSHOT),
            is_synced: false,
        }))
    }

    /// LMDB does not sync the directory entry of its file. Nor does it sync its undoing of a failed
    /// meta page write, which must be durable before that transaction's pages are reused.
    fn sync_before_first_write(&mut self) -> Result<()> {
        if !self.is_synced {
            self.map.env.force_sync()?;
            fs::File::open(self.map.env.path())?.sync_all()?;
            self.is_synced = true;
        }
        Ok(())
    }

    /// A batch may copy every page, and growing first is cheaper than writing it twice.
    fn grow_map_for(&self, batch: &dyn Batch) -> Result<()> {
        let file_bytes = usize::try_from(self.map.env.real_disk_size()?).unwrap_or(usize::MAX);
        let expected_bytes = file_bytes.saturating_add(batch.estimate_bytes()).saturating_mul(3);
        if self.map.get_size_bytes()? < expected_bytes {
            self.map.try_grow_in_advance(expected_bytes.saturating_mul(2))?;
        }
        Ok(())
    }

    fn commit_batch(&self, batch: &dyn Batch) -> Result<Option<LongKeys<'static>>> {
        let env = &self.map.env;
        let committed = env.create_databases_and_commit(env.write_txn()?, |opener, txn| {
            let long_keys = opener.create_database::<Bytes, Bytes>(txn, Some(DATABASE_NAME))?;
            write::apply_batch(env, txn, self.rows, LongKeys(long_keys), batch)?;
            Result::<_>::Ok(CommitOrAbort::<_, ()>::Commit(long_keys))
        })?;
        Ok(committed.commit().map(LongKeys))
    }
}

impl Engine for LmdbInstance {
    fn write(&mut self, batch: &dyn Batch) -> Result<()> {
        self.sync_before_first_write()?;
        self.grow_map_for(batch)?;
        loop {
            match self.map.with_mapping(|| self.commit_batch(batch))? {
                Err(error) if is_map_full(&error) => self.map.grow_when_full()?,
                committed => {
                    self.long_keys = committed?;
                    return Ok(());
                }
            }
        }
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        let begin =
            || LmdbSnapshot::begin(&self.map, self.rows, self.long_keys, self.read_txn_count);
        Ok(Box::new(self.map.with_mapping(begin)??))
    }
}

impl Instance for LmdbInstance {
    fn get_version(&self) -> u64 {
        self.map.env.info().last_txn_id as u64
    }

    fn has_failed(&self) -> bool {
        self.map.has_failed()
    }
}

fn is_map_full(error: &Error) -> bool {
    let Error::Engine(cause) = error else { return false };
    matches!(cause.downcast_ref(), Some(heed::Error::Mdb(MdbError::MapFull)))
}

impl From<heed::Error> for Error {
    fn from(cause: heed::Error) -> Self {
        let remedy = match cause {
            heed::Error::Io(cause) => return cause.into(),
            heed::Error::Mdb(MdbError::ReadersFull) => {
                "too many views exist; drop some, or raise Lmdb::max_readers"
            }
            heed::Error::Mdb(MdbError::Corrupted | MdbError::PageNotFound | MdbError::Invalid) => {
                "data.mdb is corrupt; restore a backup"
            }
            _ => return Self::engine(cause),
        };
        Self::engine(cause).add_prefix(remedy.into())
    }
}
