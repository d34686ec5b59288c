//! An open RocksDB database, and the ingestion of batches into it.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rocksdb::properties::{self, PropName};
use rocksdb::{DB, ErrorKind, IngestExternalFileOptions, Options, SstFileWriter};

use super::repair;
use super::snapshot::RocksSnapshot;
use crate::adapters::reopening::Instance;
use crate::{Batch, Engine, Error, Result, Snapshot};

const INCOMING_TABLE_NAME: &str = "incoming.table";
/// One more than the default `level0_file_num_compaction_trigger`.
const MAX_SHRINKING_LEVEL0_FILES: u64 = 5;
/// A pending compaction never starts if the host has disabled them.
const PENDING_COMPACTION_TIMEOUT: Duration = Duration::from_secs(2);
const STALL_POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct RocksInstance {
    db: Arc<DB>,
    options: Options,
    incoming_path: PathBuf,
    /// Why the database is open for reading only, if it is.
    read_only_cause: Option<Error>,
    has_ingestion_failed: bool,
}

impl RocksInstance {
    /// Opening for writing needs disk space. If it fails, reads are served until it succeeds.
    pub fn open(options: &Options, directory: &Path) -> Result<Box<dyn Instance>> {
        repair::restore_ingested_table(options, directory, &directory.join(INCOMING_TABLE_NAME))?;
        match DB::open(options, directory) {
            Ok(db) => Ok(Box::new(Self::new(db, options, None))),
            Err(error) if error.kind() == ErrorKind::IOError => {
                tracing::warn!(%error, "RocksDB cannot be opened for writing");
                // Without the lock, the files may be those of another handle.
                if !error.as_ref().contains("/LOCK:")
                    && let Err(error) = repair::remove_files_of_failed_open(directory)
                {
                    tracing::warn!(%error, "cannot remove the files of the failed open");
                }
                let error = Error::from(error);
                Self::open_read_only(options, directory, error.clone()).map_err(|_| error)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Every write fails with `cause`.
    pub fn open_read_only(
        options: &Options,
        directory: &Path,
        cause: Error,
    ) -> Result<Box<dyn Instance>> {
        let db = repair::open_for_reading(options, directory)?;
        Ok(Box::new(Self::new(db, options, Some(cause))))
    }

    fn new(db: DB, options: &Options, read_only_cause: Option<Error>) -> Self {
        Self {
            incoming_path: db.path().join(INCOMING_TABLE_NAME),
            db: Arc::new(db),
            options: options.clone(),
            read_only_cause,
            has_ingestion_failed: false,
        }
    }

    fn is_property_set(&self, name: &PropName) -> bool {
        self.db.property_int_value(name).is_ok_and(|value| value.unwrap_or(0) > 0)
    }

    /// Ingestion ignores write stalls, so this applies them: it waits while RocksDB would delay a
    /// write, which it does from `level0_slowdown_writes_trigger` files in level 0.
    fn wait_for_compaction(&self) -> Result<()> {
        let is_any_set =
            |names: [&PropName; 2]| names.iter().any(|name| self.is_property_set(name));
        while is_any_set([properties::ACTUAL_DELAYED_WRITE_RATE, properties::IS_WRITE_STOPPED]) {
            if self.is_property_set(properties::BACKGROUND_ERRORS) {
                let message = "RocksDB's compactions fail, and it accepts no more tables until one \
                               succeeds; check disk space and quota, and see its LOG file";
                return Err(io::Error::other(message).into());
            }
            if !is_any_set([properties::COMPACTION_PENDING, properties::NUM_RUNNING_COMPACTIONS]) {
                break;
            }
            thread::sleep(STALL_POLL_INTERVAL);
        }
        Ok(())
    }

    /// Only a compaction frees the space of shrunk rows, so their writer must not get far ahead of it.
    fn wait_for_level0(&self) {
        let count_files = || self.db.property_int_value(properties::num_files_at_level(0));
        let deadline = Instant::now() + PENDING_COMPACTION_TIMEOUT;
        while count_files().is_ok_and(|count| count >= Some(MAX_SHRINKING_LEVEL0_FILES)) {
            let is_starting =
                Instant::now() < deadline && self.is_property_set(properties::COMPACTION_PENDING);
            let is_running = self.is_property_set(properties::NUM_RUNNING_COMPACTIONS);
            if !(is_starting || is_running) || self.is_property_set(properties::BACKGROUND_ERRORS) {
                break;
            }
            thread::sleep(STALL_POLL_INTERVAL);
        }
    }

    /// Writes `batch` to the incoming table. Returns whether it has any change.
    fn write_table(&self, batch: &dyn Batch) -> Result<bool> {
        let mut table = SstFileWriter::create(&self.options);
        table.open(&self.incoming_path)?;
        let mut has_changes = false;
        batch.for_each(&mut |key, value| {
            has_changes = true;
            Ok(match value {
                Some(value) => table.put(key, value),
                None => table.delete(key),
            }?)
        })?;
        if has_changes {
            table.finish()?;
            // The writer has dropped the file from the page cache, and its C interface has no option
            // against that. One pass now is far cheaper than a disk read for each block later.
            let mut file = BufReader::with_capacity(1 << 20, File::open(&self.incoming_path)?);
            io::copy(&mut file, &mut io::sink())?;
        }
        Ok(has_changes)
    }

    fn remove_incoming_table(&self) -> Result<()> {
        match fs::remove_file(&self.incoming_path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }
}

impl Engine for RocksInstance {
    fn write(&mut self, batch: &dyn Batch) -> Result<()> {
        if let Some(cause) = &self.read_only_cause {
            return Err(cause.clone());
        }
        // After a crash the file may be a second link to a live table: never write through it.
        self.remove_incoming_table()?;
        self.wait_for_compaction()?;
        if batch.has_shrunk_rows() {
            self.wait_for_level0();
        }
        let written = self.write_table(batch);
        if let Ok(true) = written {
            let mut options = IngestExternalFileOptions::default();
            options.set_move_files(true);
            let ingested = self.db.ingest_external_file_opts(&options, vec![&self.incoming_path]);
            self.has_ingestion_failed = ingested.is_err();
            // A failure leaves the incoming table in place, for `restore_ingested_table`.
            ingested?;
        }
        let removed = self.remove_incoming_table();
        written?;
        removed
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        Ok(Box::new(RocksSnapshot::new(Arc::clone(&self.db))))
    }
}

impl Instance for RocksInstance {
    /// An ingestion takes a new sequence number whenever a snapshot exists.
    fn get_version(&self) -> u64 {
        self.db.latest_sequence_number()
    }

    /// RocksDB resumes by itself only after ENOSPC, and does not say which error it had.
    fn has_failed(&self) -> bool {
        self.has_ingestion_failed || self.is_property_set(properties::BACKGROUND_ERRORS)
    }

    fn is_degraded(&self) -> bool {
        self.read_only_cause.is_some()
    }
}
