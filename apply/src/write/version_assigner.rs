//! Choosing the versions of a local transaction's writes.
//!
//! A write needs a higher version than the writes that it overwrites. Usually it takes one above
//! every version in the store. But if the store holds an *outlier*, such as a version from a wrong
//! clock, the transaction takes a normal version, and only the writes to keys that hold a higher
//! one are raised. So the outlier does not spread to other keys.

use applyonce_audit::log::Entry;
use applyonce_audit::{Op, TransactionRef, Version, Write, split_outcomes};
use applyonce_engine::{BufferView, Cursor};
use foldhash::HashMap;

use crate::commit::{Committer, TOLERATED_SKEW};
use crate::error::{Error, Result};
use crate::merge::Row;
use crate::model::{MIN_MICROSECOND_VERSION, Time, Versions};
use crate::storage::{Key, Keyspace, Progress, ReplicatedVersions, keys, read_marker, read_row};

/// Assigns the versions of one local transaction.
pub struct VersionAssigner {
    /// The version of a write that nothing raises.
    base: Version,
    /// The rows before the transaction, if they hold an outlier.
    rows_with_outlier: Option<BufferView>,
    /// The lowest version for further writes to a key, where that is above `base`. A truncate's
    /// entry has its table's empty key, and holds for the whole table.
    minimums: HashMap<Key, Version>,
}

impl VersionAssigner {
    pub fn new(committer: &mut Committer) -> Self {
        let (lowest, min_outlier) = get_normal_version_range(
            committer.settings().versions,
            committer.progress(),
            committer.now(),
        );
        let highest = committer.progress().highest_version;
        let has_outlier = highest >= min_outlier;
        let previous = if has_outlier {
            committer.local_sequence().last_version().filter(|version| *version < min_outlier)
        } else {
            Some(highest)
        };
        let to_exceed = previous.max(committer.horizon().promised).unwrap_or_default();
        let buffer = committer.rows();
        Self {
            base: lowest.max(to_exceed.next()),
            rows_with_outlier: has_outlier.then(|| buffer.view(buffer.sequence())),
            minimums: HashMap::default(),
        }
    }

    /// The version of a write that nothing raises.
    pub fn base(&self) -> Version {
        self.base
    }

    /// The version of `write`, which is the next in the transaction: its own, if it has one.
    pub fn assign(&mut self, committer: &mut Committer, write: &Write) -> Result<Version> {
        let version = match write.version {
            Some(version) if write.op.forgets() => version,
            Some(version) => check_own_version(committer, version)?,
            None => {
                let minimum = self.get_minimum(committer, write)?;
                let minimum = minimum.max(committer.shards().get_min_version(write));
                raise_past_expiry(committer, write, minimum)?
            }
        };
        // A forget erases every write of its version, so later writes need the next one.
        let next = match write.op {
            Op::Forget { .. } => version.next(),
            Op::Erased { forgotten_at } => forgotten_at.next(),
            _ => version,
        };
        if next > self.base {
            let key = Keyspace::Records.build_key(write.table, write.key);
            let minimum = self.minimums.entry(key).or_default();
            *minimum = next.max(*minimum);
        }
        Ok(version)
    }

    fn get_minimum(&self, committer: &Committer, write: &Write) -> Result<Version> {
        if self.minimums.is_empty() && self.rows_with_outlier.is_none() {
            return Ok(self.base);
        }
        let key = Keyspace::Records.build_key(write.table, write.key);
        let in_transaction = if write.op == Op::Truncate {
            let in_table = self.minimums.iter().filter(|(other, _)| other.starts_with(&key));
            in_table.map(|(_, version)| version).max()
        } else {
            self.minimums.get(&key).max(self.minimums.get(keys::get_table_tombstone_key(&key)))
        };
        let mut minimum = in_transaction.copied().unwrap_or(self.base);
        let Some(rows) = &self.rows_with_outlier else { return Ok(minimum) };

        let stored = if write.op == Op::Truncate {
            find_highest_in_table(rows, write.table)?
        } else {
            find_highest_on_key(rows, &key)?
        };
        minimum = minimum.max(stored.unwrap_or_default().next());
        if write.op.forgets() && committer.progress().highest_message > Some(minimum) {
            minimum = minimum.max(find_highest_message(committer, write)?.unwrap_or_default());
        }
        Ok(minimum)
    }
}

/// The lowest version for a local write, and the version from which one is an outlier.
pub fn get_normal_version_range(
    unit: Option<Versions>,
    progress: &Progress,
    now: Time,
) -> (Version, Version) {
    if let None | Some(Versions::Sequence | Versions::FloatMilliseconds) = unit
        && let ReplicatedVersions::Small(highest) = progress.replicated_versions
    {
        return (highest.next(), MIN_MICROSECOND_VERSION);
    }
    let unit = unit.unwrap_or_default();
    match (unit.version_at(now), unit.count_in(TOLERATED_SKEW)) {
        (Some(now), Some(skew)) => (now, Version(now.0.saturating_add(skew))),
        _ => (Version(1), Version(u64::MAX)),
    }
}

/// A write to a record that reads find expired must find it deleted. That takes a higher version
/// only while local writes follow a feed of small versions.
fn raise_past_expiry(committer: &Committer, write: &Write, version: Version) -> Result<Version> {
    let now = committer.get_expiry_version();
    if version >= now
        || !committer.progress().has_extended_rows
        || !matches!(write.op, Op::Patch(_))
    {
        return Ok(version);
    }
    let row = read_row(committer.rows(), &Keyspace::Records.build_key(write.table, write.key))?;
    let expires_at = Row::decode(row.as_deref())?.expires_at();
    Ok(expires_at.filter(|expires_at| *expires_at <= now).unwrap_or_default().max(version))
}

fn check_own_version(committer: &mut Committer, version: Version) -> Result<Version> {
    if let Some(horizon) = committer.horizon().promised
        && version <= horizon
    {
        return Err(Error::BelowHorizon { version, horizon });
    }
    committer.check_clock(version)?;
    Ok(version)
}

fn find_highest_on_key(rows: &BufferView, key: &[u8]) -> Result<Option<Version>> {
    let row = read_row(rows, key)?;
    let written = Row::decode(row.as_deref())?.stamp().map(|stamp| stamp.version);
    let forgotten = read_marker(rows, key)?.map(|marker| marker.version);
    Ok(written.max(forgotten))
}

fn find_highest_in_table(rows: &BufferView, table: &str) -> Result<Option<Version>> {
    let mut cursor = Cursor::forward(Keyspace::Records.name_range(table));
    let mut highest = None;
    while let Some((_, row)) = cursor.next(rows)? {
        highest = highest.max(Row::decode(Some(row))?.stamp().map(|stamp| stamp.version));
    }
    Ok(highest)
}

/// A message leaves no stamp on its record, so only the log has its version.
fn find_highest_message(committer: &Committer, forget: &Write) -> Result<Option<Version>> {
    let log = committer.log();
    log.ticket().wait()?;
    let mut reader = log.read_from(log.positions().start);
    let mut highest = None;
    while let Some((_, entry)) = reader.read()? {
        let Entry::Transaction(entry) = entry else { continue };
        let TransactionRef { header, writes } = TransactionRef::decode(split_outcomes(entry).0)?;
        for write in &writes {
            if matches!(write.op, Op::Publish(_)) && write.reaches(forget.table, forget.key) {
                highest = highest.max(Some(header.version_of(write)));
            }
        }
    }
    Ok(highest)
}
