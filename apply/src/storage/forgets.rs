//! The durable record of each forget. Forgets are numbered in commit order, and a purge covers all
//! of them up to some number.

use applyonce_audit::{Header, Op, Position, Stamp, Write, codec};
use applyonce_engine::{Cursor, Direction, KeyRange, Rows};
use serde::{Deserialize, Serialize};

use super::change_log::ChangeHead;
use super::journal::Journal;
use super::keys::Keyspace;
use super::metadata::Meta;
use crate::error::{Error, Result};
use crate::model::Time;
use crate::storage::{keys, metadata};

/// How many forgets there have been, and how many of them have been purged.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ForgetBacklog {
    pub requested: u64,
    pub purged: u64,
}

impl Meta for ForgetBacklog {
    const NAME: &str = "forgets";
}

impl ForgetBacklog {
    /// When the oldest forget that awaits its purge was committed.
    pub fn read_oldest_time(&self, rows: &impl Rows) -> Result<Option<Time>> {
        let row = rows.get(&Keyspace::Forgets.build_numbered_key(self.purged + 1))?;
        row.map(|row| Ok(StoredForget::decode(&row)?.time)).transpose()
    }
}

/// An upper bound on the log positions of the forgets that format 1 stored without a position.
#[derive(Default, Serialize, Deserialize)]
pub struct ForgetPositionBound(Option<Position>);
impl Meta for ForgetPositionBound {
    const NAME: &str = "forget position bound";
}
impl ForgetPositionBound {
    /// Stores `last_position` as the bound, if the store has forgets and no bound yet.
    pub fn save_if_missing(journal: &mut Journal, last_position: Position) -> Result<()> {
        let has_forgets = ForgetBacklog::load(&journal.buffer)?.requested > 0;
        if has_forgets && Self::load(&journal.buffer)?.0.is_none() {
            journal.save(&Self(Some(last_position)))?;
        }
        Ok(())
    }
}

/// Where a forget is in the log and in the change feed: the value of its index row.
#[derive(Default)]
pub struct ForgetLocation {
    /// An upper bound on its internal log position, if one is known.
    pub log_position: Option<Position>,
    /// The number of its change entry, or of the next entry if it has none. It is 0 if the store
    /// had no change feed.
    pub change_number: u64,
}

impl ForgetLocation {
    /// The location of the last forget of `record`.
    pub fn read_last(rows: &impl Rows, record: &[u8]) -> Result<Self> {
        let index_range = KeyRange::prefix(&keys::build_forget_index_key(record, None));
        match Cursor::new(index_range, Direction::Reverse).next(rows)? {
            None => Ok(Self::default()),
            Some((_, [])) => {
                Ok(Self { log_position: ForgetPositionBound::load(rows)?.0, change_number: 0 })
            }
            Some((_, value)) => Self::decode(value),
        }
    }

    /// Format 1 stored an empty value.
    pub fn decode(mut value: &[u8]) -> Result<Self> {
        const WHAT: &str = "forget position";
        if value.is_empty() {
            return Ok(Self::default());
        }
        let position = codec::take(&mut value).ok_or(Error::DamagedRow(WHAT))?;
        let change_number = if value.is_empty() { 0 } else { metadata::decode(value, WHAT)? };
        Ok(Self { log_position: Some(position), change_number })
    }

    fn encode(log_position: Position, change_number: u64) -> Vec<u8> {
        let mut value = codec::encode(&log_position);
        if change_number > 0 {
            codec::append(&mut value, &change_number);
        }
        value
    }
}

/// A forget as it is stored.
#[derive(Serialize, Deserialize)]
pub struct StoredForget<'a> {
    #[serde(with = "serde_bytes")]
    pub record: &'a [u8],
    pub stamp: Stamp,
    pub requestor: Option<&'a str>,
    pub basis: Option<&'a str>,
    pub actor: Option<&'a str>,
    pub time: Time,
}

impl<'a> StoredForget<'a> {
    /// A forget that arrived only as a marker, without requestor, basis or actor.
    pub fn from_marker(record: &'a [u8], stamp: Stamp, time: Time) -> Self {
        Self { record, stamp, requestor: None, basis: None, actor: None, time }
    }

    /// Adds the requestor, basis and actor if `write` is a forget. An erased write has none.
    pub fn with_provenance(self, header: &Header<'a>, write: &Write<'a>) -> Self {
        let Op::Forget { requestor, basis } = write.op else { return self };
        Self {
            requestor: Some(requestor),
            basis: Some(basis),
            actor: header.provenance.actor,
            ..self
        }
    }

    /// Numbers the forget and stages its rows. `position` is its internal log position.
    ///
    /// Replay cannot derive the time or the position, so the original commit passes `is_logged`
    /// to journal the rows that hold them.
    pub fn stage_rows(
        &self,
        journal: &mut Journal,
        position: Position,
        is_logged: bool,
    ) -> Result<()> {
        let mut backlog = ForgetBacklog::load(&journal.buffer)?;
        backlog.requested += 1;
        journal.buffer.set(&ForgetBacklog::key(), Some(&codec::encode(&backlog)))?;
        let rows = [
            (Keyspace::Forgets.build_numbered_key(backlog.requested), codec::encode(self)),
            (
                keys::build_forget_index_key(self.record, Some(backlog.requested)),
                ForgetLocation::encode(position, ChangeHead::load(&journal.buffer)?.next.number),
            ),
        ];
        for (key, value) in rows {
            if is_logged {
                journal.set(&key, Some(&value))?;
            } else {
                journal.buffer.set(&key, Some(&value))?;
            }
        }
        Ok(())
    }

    pub fn decode(row: &'a [u8]) -> Result<Self> {
        metadata::decode(row, "forget request")
    }
}
