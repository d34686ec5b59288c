//! Writing a batch in one LMDB transaction, in bounded memory.

use heed::types::Bytes;
use heed::{Env, MdbError, PutFlags, RwIter, RwTxn, WithoutTls};

use super::Database;
use super::long_keys::{DATABASE_NAME, LongKeys, is_long};
use crate::{Batch, Error, MAX_KEY_BYTES, Result};

/// Dirty pages are written out after this many bytes of changes, which is 8,192 rows at most.
const FLUSH_BYTES: usize = 4 << 20;
/// An estimate of how much of its page a changed row makes LMDB copy.
const ROW_BYTES: usize = 512;
/// A value size for which no build of LMDB has room in its list of dirty pages.
const SPILL_VALUE_BYTES: usize = 3 << 30;

type WriteCursor<'txn> = RwIter<'txn, Bytes, Bytes>;

/// Applies `batch` within `txn`.
pub(super) fn apply_batch(
    env: &Env<WithoutTls>,
    txn: &mut RwTxn,
    rows: Database,
    long_keys: LongKeys,
    batch: &dyn Batch,
) -> Result<()> {
    let mut flusher = Flusher { env, unflushed_bytes: 0 };
    if batch.has_shrunk_rows() {
        delete_shrunk_rows(txn, rows, batch, &mut flusher)?;
    }
    let mut has_long_keys = false;
    let mut cursor = rows.iter_mut(txn)?;
    batch.for_each(&mut |key, value| {
        if is_long(key) {
            has_long_keys = true;
            return Ok(());
        }
        set_at_cursor(&mut cursor, key, value)?;
        flusher.record_change(&mut cursor, ROW_BYTES + value.map_or(0, <[u8]>::len))
    })?;
    drop(cursor);
    if !has_long_keys {
        return Ok(());
    }
    // A second pass, because the cursor of the first borrows the transaction.
    batch.for_each(&mut |key, value| {
        if !is_long(key) {
            return Ok(());
        }
        if key.len() > MAX_KEY_BYTES {
            let message = format!("a key has {} bytes; the limit is {MAX_KEY_BYTES}", key.len());
            return Err(Error::engine(message));
        }
        if key != DATABASE_NAME.as_bytes() {
            // Format 1 stored the key directly.
            rows.delete(txn, key)?;
        }
        match value {
            Some(value) => long_keys.put(txn, key, value)?,
            None => long_keys.delete(txn, key)?,
        }
        let change_bytes = ROW_BYTES + key.len() + value.map_or(0, <[u8]>::len);
        flusher.record_change(&mut rows.iter_mut(txn)?, change_bytes)
    })
}

/// LMDB merges pages only after a delete, so a row that shrinks in place would keep its space.
fn delete_shrunk_rows(
    txn: &mut RwTxn,
    rows: Database,
    batch: &dyn Batch,
    flusher: &mut Flusher,
) -> Result<()> {
    batch.for_each(&mut |key, value| {
        let Some(value) = value else { return Ok(()) };
        if is_long(key) || rows.get(txn, key)?.is_none_or(|old| old.len() <= 2 * value.len()) {
            return Ok(());
        }
        rows.delete(txn, key)?;
        flusher.record_change(&mut rows.iter_mut(txn)?, ROW_BYTES)
    })
}

/// A cursor finds a key on its current page without a search from the root.
fn set_at_cursor(cursor: &mut WriteCursor, key: &[u8], value: Option<&[u8]>) -> heed::Result<()> {
    // Only a put moves this kind of cursor to a key.
    let flags = if value.is_some() { PutFlags::empty() } else { PutFlags::NO_OVERWRITE };
    // SAFETY: a write invalidates what was read from the map, and nothing here was.
    match unsafe { cursor.put_current_with_options::<Bytes>(flags, key, value.unwrap_or(&[])) } {
        Ok(()) | Err(heed::Error::Mdb(MdbError::KeyExist)) if value.is_none() => {
            // SAFETY: as above.
            unsafe { cursor.del_current() }.map(drop)
        }
        result => result,
    }
}

/// Writes and syncs dirty pages a few megabytes at a time. That bounds their memory, and keeps the
/// disk's queue short for the log, whose syncs commits wait for.
struct Flusher<'a> {
    env: &'a Env<WithoutTls>,
    unflushed_bytes: usize,
}

impl Flusher<'_> {
    fn record_change(&mut self, cursor: &mut WriteCursor, change_bytes: usize) -> Result<()> {
        self.unflushed_bytes += change_bytes;
        if self.unflushed_bytes >= FLUSH_BYTES {
            self.unflushed_bytes = 0;
            spill_dirty_pages(cursor)?;
            self.env.force_sync()?;
        }
        Ok(())
    }
}

/// Makes LMDB write out the transaction's dirty pages, which it otherwise does only at 131,071 of
/// them, and counts a value of any size as one.
///
/// LMDB has no call for this, but every put first spills enough pages to make room for its value
/// (`mdb_page_spill`). A put on the name of a database is rejected just after that, with nothing
/// allocated or changed and the transaction intact. `tests/limits/memory.rs` checks the effect.
fn spill_dirty_pages(cursor: &mut WriteCursor) -> Result<()> {
    let name = DATABASE_NAME.as_bytes();
    // SAFETY: a write invalidates what was read from the map, and nothing here was.
    let result = unsafe {
        cursor
            .put_current_reserved_with_flags(PutFlags::empty(), name, SPILL_VALUE_BYTES, |_| Ok(()))
    };
    match result {
        Err(heed::Error::Mdb(MdbError::Incompatible)) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => Err(Error::engine("the linked LMDB allows a put on the name of a database")),
    }
}
