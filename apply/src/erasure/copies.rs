//! The record of the backups and snapshots that a store has written. A purge cannot erase them.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::Arc;

use applyonce_audit::codec;
use applyonce_engine::{Cursor, Direction};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::copies_file::CopiesFile;
use super::forgets::Forget;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::model::Time;
use crate::read::View;
use crate::storage::{ForgetBacklog, Keyspace, Meta, keys, metadata};

/// The kind of an exported copy of the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyKind {
    /// A snapshot.
    Snapshot,
    /// A backup.
    Backup,
}

/// A backup or snapshot that was started before a forget. A purge cannot erase it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EarlierCopy {
    /// Whether it is a backup or a snapshot.
    pub kind: CopyKind,
    /// The label that the caller gave it, such as the name of its file.
    pub label: String,
    /// When it was begun.
    pub made_at: Time,
}

/// A backup or snapshot that this store has begun, whether or not it was completed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RecordedCopy {
    /// Its number in this store, from 1. A restored or re-created store reuses numbers.
    pub number: u64,
    /// The copy as a certificate lists it.
    pub copy: EarlierCopy,
    /// The copy reflects this store's forgets up to this [`Forget::number`].
    pub forget_count: u64,
}

impl RecordedCopy {
    /// Whether the copy may hold what `forget`, a forget of the same store, erased.
    pub fn predates(&self, forget: &Forget) -> bool {
        self.forget_count < forget.number
    }
}

/// The row of a [`RecordedCopy`], whose key has the number.
#[derive(Serialize, Deserialize)]
pub struct StoredCopy {
    pub copy: EarlierCopy,
    pub forgets: u64,
}

impl View {
    /// Every backup and snapshot that this store has recorded, oldest first.
    pub fn copies(&self) -> impl Iterator<Item = Result<RecordedCopy>> + Send + use<> {
        self.copies_after(0)
    }

    /// The [`copies`](Self::copies) whose number is above `number`. It reads no others.
    pub fn copies_after(
        &self,
        number: u64,
    ) -> impl Iterator<Item = Result<RecordedCopy>> + Send + use<> {
        let rows = self.rows.clone();
        let mut cursor = Cursor::forward(
            Keyspace::Copies.full_range().above(&Keyspace::Copies.build_numbered_key(number)),
        );
        let mut read_next = move || {
            let Some((key, row)) = cursor.next(&rows)? else { return Ok(None) };
            let StoredCopy { copy, forgets } = metadata::decode(row, "record of a copy")?;
            Ok(Some(RecordedCopy { number: keys::parse_number(key)?, copy, forget_count: forgets }))
        };
        std::iter::from_fn(move || read_next().transpose())
    }
}

/// Records the copies that a store begins.
pub struct CopyRecorder {
    inner: Arc<StoreInner>,
    /// Copies that the store could not record when they were made.
    deferred_copies: Mutex<Vec<StoredCopy>>,
}

impl CopyRecorder {
    pub fn new(inner: Arc<StoreInner>) -> Self {
        Self { inner, deferred_copies: Mutex::default() }
    }

    /// Records a copy of `view`, or of a later one, so that every forget it lacks will list it.
    pub fn record_copy(&self, kind: CopyKind, label: &str, view: &View) -> Result<()> {
        let forgets = ForgetBacklog::load(&view.rows)?.requested;
        let copy = EarlierCopy { kind, label: label.into(), made_at: self.inner.now() };
        let stored = StoredCopy { copy, forgets };
        if self.inner.directory.locked.is_read_only() {
            if let Err(error) = self.locate_file().and_then(|file| file.append_copy(&stored)) {
                tracing::warn!(%error, label, "the store is read-only, so certificates will not list this copy");
            }
            return Ok(());
        }
        match self.append_copy(&stored) {
            Err(Error::Closed) => Err(Error::Closed),
            // A backup must succeed even on a full disk.
            Err(error) if kind == CopyKind::Backup => {
                tracing::warn!(%error, label, "the backup will be recorded once writes succeed");
                // The file outlasts this process, if its disk can be written.
                let _ = self.locate_file().and_then(|file| file.append_copy(&stored));
                self.deferred_copies.lock().push(stored);
                Ok(())
            }
            result => result,
        }
    }

    /// Moves the copies in the [`CopiesFile`] into the store. After a write error they are deferred.
    pub fn import_copies_file(&self) -> Result<()> {
        if self.inner.directory.locked.is_read_only() {
            return Ok(());
        }
        let (copies, file) =
            match self.locate_file().and_then(|file| Ok((file.read_copies()?, file))) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                result => result?,
            };
        let view = View::new(&self.inner);
        let forget_count = ForgetBacklog::load(&view.rows)?.requested;
        let mut known = BTreeSet::new();
        for recorded in view.copies() {
            known.insert(codec::encode(&recorded?.copy));
        }
        for StoredCopy { copy, forgets } in copies {
            if known.insert(codec::encode(&copy)) {
                // The file may be from an earlier store at this path.
                let forgets = forgets.min(forget_count);
                self.deferred_copies.lock().push(StoredCopy { copy, forgets });
            }
        }
        self.record_deferred_copies()?;
        // If it remains, the next import finds its copies known.
        let _ = file.remove();
        Ok(())
    }

    fn locate_file(&self) -> std::io::Result<CopiesFile> {
        CopiesFile::locate(&self.inner.directory.locked.path)
    }

    /// Records the copies that were made while the store could not be written.
    pub fn record_deferred_copies(&self) -> Result<()> {
        let mut deferred = self.deferred_copies.lock();
        while let Some(stored) = deferred.first() {
            self.append_copy(stored)?;
            deferred.remove(0);
        }
        Ok(())
    }

    fn append_copy(&self, stored: &StoredCopy) -> Result<()> {
        self.inner.with_commit_lock_synced(|committer| {
            let rows = committer.rows();
            let mut newest = Cursor::new(Keyspace::Copies.full_range(), Direction::Reverse);
            let count = newest.next(rows)?.map_or(Ok(0), |(key, _)| keys::parse_number(key))?;
            let key = Keyspace::Copies.build_numbered_key(count + 1);
            let row = codec::encode(stored);
            committer.commit_rows(|journal| journal.set(&key, Some(&row)))
        })
    }
}
