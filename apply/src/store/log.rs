//! The methods of [`Store`] that read its log, and that remember positions in it.

use applyonce_audit::{Header, Identity, Limits, Position, Receipts, Transaction, codec};
use applyonce_engine::Rows;

use super::Store;
use crate::commit::matches_logged;
use crate::error::Result;
use crate::read::{
    Feed, Logged, Selection, find_logged, open_feed_at, open_missing_feed, open_rejected_feed,
    open_retained_feed,
};
use crate::storage::{ForgetPositionBound, INVALID_POSITION, Keyspace, build_cursor_key, metadata};

impl Store {
    /// A feed of the transactions that become durable from now on.
    pub fn subscribe(&self) -> Feed {
        self.inner.sync_deferred();
        Feed::new(&self.inner, self.inner.log.positions().end, Selection::Complete)
    }

    /// A feed of every change at `position` and after. It fails with `NeedsSnapshot` if the log has
    /// been pruned past `position`, if a restore, install or import came after it, or if it is
    /// beyond the end of the log.
    pub fn read_log_from(&self, position: Position) -> Feed {
        open_feed_at(&self.inner, position)
    }

    /// A feed of every change since the store was created. It fails with `NeedsSnapshot` unless
    /// the log holds them all. After a restore, the first of them is not at position 1.
    pub fn read_log_from_start(&self) -> Feed {
        Feed::new(&self.inner, Position(1), Selection::Complete)
    }

    /// A feed of whatever transactions the log still holds.
    pub fn read_log(&self) -> Feed {
        open_retained_feed(&self.inner)
    }

    /// A feed of the transactions that a store with `receipts` lacks, now and as they come. If the
    /// log does not hold them all, this call or the feed fails with `NeedsSnapshot`.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsSnapshot`](crate::Error::NeedsSnapshot), or a storage error.
    pub fn read_missing(&self, receipts: &Receipts) -> Result<Feed> {
        open_missing_feed(&self.inner, receipts)
    }

    /// The logged transactions that wrote to one key, oldest first, each with only those writes.
    /// Provenance stays readable after a forget; payloads do not. It scans the whole log, and
    /// covers only what retention has kept.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `table` or `key` exceeds the limits.
    pub fn history(
        &self,
        table: &str,
        key: &[u8],
    ) -> Result<impl Iterator<Item = Result<Logged>> + Send + use<>> {
        Limits::check_name("table name", table)?;
        Limits::check_key(key)?;
        let table = table.to_owned();
        let key = key.to_vec();
        let selection = Selection::Key { table: table.clone(), key: key.clone() };
        Ok(Feed::new(&self.inner, self.inner.log.positions().start, selection)
            .map(move |logged| Ok(logged?.only(|write| write.reaches(&table, &key)))))
    }

    /// Whether the log holds this transaction's identity with different writes. It changes nothing.
    /// An erased write matches any write to its key, so the result reveals nothing about a
    /// forgotten payload.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `transaction` is malformed, or a storage error.
    pub fn conflicts_with_log(&self, transaction: impl AsRef<[u8]>) -> Result<bool> {
        let Header { origin, log_key, .. } = Header::take(&mut transaction.as_ref())?;
        let Some(logged) = find_logged(&self.inner, origin, log_key)? else { return Ok(false) };
        Ok(!matches_logged(&logged, transaction.as_ref())?)
    }

    /// The transaction `identity` as the log holds it, with `erased` for what is forgotten. It is
    /// `None` if the log never held it or has been pruned past it. This takes the commit lock.
    ///
    /// # Errors
    /// If the log cannot be read.
    pub fn read_logged(&self, identity: &Identity) -> Result<Option<Transaction>> {
        let logged = find_logged(&self.inner, &identity.origin, identity.log_key)?;
        Ok(logged.map(Transaction::decode).transpose()?)
    }

    /// Durably saves `position`, such as a feed's [`position`](Feed::position), as the next one
    /// that the reader `name` needs. Retention keeps the log from there, up to its cap.
    ///
    /// # Errors
    ///
    /// `NeedsSnapshot` if `position` is beyond the end of the log.
    pub fn save_cursor(&self, name: &str, position: Position) -> Result<()> {
        let key = build_cursor_key(name)?;
        self.inner.with_commit_lock_synced(|committer| {
            let internal = committer.position_offset().to_internal(position);
            let internal = internal.unwrap_or(INVALID_POSITION);
            if internal > committer.last_position().next() {
                return Err(self.inner.build_needs_snapshot_error());
            }
            let row = codec::encode(&internal);
            let last_position = committer.last_position();
            committer.commit_rows(|journal| {
                ForgetPositionBound::save_if_missing(journal, last_position)?;
                journal.set(&key, Some(&row))
            })
        })
    }

    /// Removes a cursor, if it is there.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `name` exceeds the limits, or a write error.
    pub fn remove_cursor(&self, name: &str) -> Result<()> {
        let key = build_cursor_key(name)?;
        self.inner.with_commit_lock_synced(|committer| {
            committer.commit_rows(|journal| journal.set(&key, None))
        })
    }

    /// A feed from the position of the cursor `name`, or `None` if there is no such cursor.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn resume_cursor(&self, name: &str) -> Result<Option<Feed>> {
        let row = self.inner.read(|rows| Ok(rows.get(&Keyspace::Cursors.build_key(name, &[]))?))?;
        let Some(row) = row else { return Ok(None) };
        Ok(Some(match metadata::decode(&row, "cursor")? {
            INVALID_POSITION => open_rejected_feed(&self.inner, Position(1)),
            position => Feed::new(&self.inner, position, Selection::Complete),
        }))
    }

    /// Renumbers the log, so that every position that this store or one that it replaces has
    /// returned gets `NeedsSnapshot`. Saved cursors and open feeds stay valid.
    ///
    /// A restore, an install and [`note_restore`](Self::note_restore) do this themselves. Call it
    /// on a new store that replaces a lost one and is filled by `apply`.
    ///
    /// # Errors
    ///
    /// If the store cannot write.
    pub fn rebase_positions(&self) -> Result<()> {
        self.inner.rebase_positions(|_| Ok(()))
    }
}
