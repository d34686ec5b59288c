//! Named cursors: log positions that the store saves for its readers.

use applyonce_audit::{Limits, Position};
use applyonce_engine::{Cursor, Rows};

use super::keys::{Key, Keyspace};
use crate::error::{Error, Result};
use crate::storage::{keys, metadata};

/// Stored for a cursor that was saved at a position from before a restore or install.
pub const INVALID_POSITION: Position = Position(0);
/// Each cursor's name and its next position, without the [offset](super::PositionOffset).
pub fn read_cursors(rows: &impl Rows) -> Result<Vec<(String, Position)>> {
    let mut cursor = Cursor::forward(Keyspace::Cursors.full_range());
    let mut cursors = Vec::new();
    while let Some((key, value)) = cursor.next(rows)? {
        let (name, suffix) = keys::split_key(key).ok_or(Error::DamagedRow("cursor"))?;
        // The others are change cursors.
        if suffix.is_empty() {
            cursors.push((name, metadata::decode(value, "cursor")?));
        }
    }
    Ok(cursors)
}

pub fn build_cursor_key(name: &str) -> Result<Key> {
    Limits::check_name("cursor name", name)?;
    Ok(Keyspace::Cursors.build_key(name, &[]))
}
