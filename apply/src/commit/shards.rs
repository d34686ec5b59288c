//! Fenced shards in the commit path. It flags each shard that receives a non-local write, and keeps
//! the versions of local writes above those of the shard's previous host.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use applyonce_audit::{TransactionRef, Version, Write};
use applyonce_engine::{BufferWriter, Rows};
use foldhash::HashMap;

use super::commit_log::CommitLog;
use crate::error::Result;
use crate::hook::Cause;
use crate::model::get_origin_node;
use crate::storage::{FencedRanges, Journal, Key, Keyspace, Meta, RestoreCount};

/// Where a write to a fenced shard came from, if not from a local write of this store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignWrite {
    /// Another store's local write, or a snapshot.
    Peer,
    /// A transaction whose origin the host named itself.
    External,
}

impl ForeignWrite {
    const ALL: [Self; 2] = [Self::Peer, Self::External];

    /// The key of the row whose presence is the durable flag.
    fn build_flag_key(self, shard: &str) -> Key {
        let map_name = match self {
            Self::Peer => "fence peer writes",
            Self::External => "fence external writes",
        };
        Keyspace::NodeState.build_key(map_name, shard.as_bytes())
    }
}

/// The state of one shard that the commit path shares with a fencing layer, such as
/// `applyonce-fence`.
#[derive(Debug, Default)]
pub struct ShardMonitor {
    flags: [AtomicBool; ForeignWrite::ALL.len()],
    min_version: AtomicU64,
    restore_count: AtomicU64,
}

impl ShardMonitor {
    /// Whether such a write has reached the shard since
    /// [`clear_foreign_writes`](crate::Store::clear_foreign_writes). It is true before any read can
    /// see the write, and after a crash. Forgets do not count.
    #[inline]
    pub fn has_foreign_write(&self, kind: ForeignWrite) -> bool {
        self.flags[kind as usize].load(Ordering::SeqCst)
    }

    /// [`Store::restores`](crate::Store::restores), without a read of the store.
    #[inline]
    pub fn get_restore_count(&self) -> u64 {
        self.restore_count.load(Ordering::SeqCst)
    }

    /// Gives local writes to the shard at least this version, until the store is closed.
    pub fn set_min_version(&self, version: Version) {
        self.min_version.store(version.0, Ordering::SeqCst);
    }

    fn set_flag(&self, kind: ForeignWrite, is_set: bool) {
        self.flags[kind as usize].store(is_set, Ordering::SeqCst);
    }
}

/// The fenced ranges, and the monitors of their shards.
#[derive(Default)]
pub struct FencedShards {
    ranges: FencedRanges,
    monitors: HashMap<String, Arc<ShardMonitor>>,
}

impl FencedShards {
    pub fn ranges(&self) -> &FencedRanges {
        &self.ranges
    }

    pub(super) fn reload(&mut self, rows: &BufferWriter) -> Result<()> {
        self.ranges = FencedRanges::load(rows)?;
        Ok(())
    }

    pub fn set_ranges(&mut self, commit_log: &mut CommitLog, ranges: FencedRanges) -> Result<()> {
        if self.ranges != ranges {
            commit_log.commit_rows(|journal| journal.save(&ranges))?;
            self.ranges = ranges;
        }
        Ok(())
    }

    /// The monitor of `shard`, with its flags as the rows have them.
    pub fn load_monitor(&mut self, rows: &BufferWriter, shard: &str) -> Result<Arc<ShardMonitor>> {
        let monitor = Arc::clone(self.monitors.entry(shard.into()).or_default());
        for kind in ForeignWrite::ALL {
            monitor.set_flag(kind, rows.get(&kind.build_flag_key(shard))?.is_some());
        }
        monitor.restore_count.store(RestoreCount::load(rows)?.0, Ordering::SeqCst);
        Ok(monitor)
    }

    pub fn publish_restore_count(&self, rows: &BufferWriter) -> Result<()> {
        let RestoreCount(restore_count) = RestoreCount::load(rows)?;
        for monitor in self.monitors.values() {
            monitor.restore_count.store(restore_count, Ordering::SeqCst);
        }
        Ok(())
    }

    pub fn clear_flags(&self, commit_log: &mut CommitLog, shard: &str) -> Result<()> {
        for kind in ForeignWrite::ALL {
            let key = kind.build_flag_key(shard);
            if commit_log.rows().get(&key)?.is_some() {
                commit_log.commit_rows(|journal| journal.set(&key, None))?;
            }
            if let Some(monitor) = self.monitors.get(shard) {
                monitor.set_flag(kind, false);
            }
        }
        Ok(())
    }

    /// Flags the shards that a replicated or imported `transaction` writes to. Call it while
    /// staging.
    pub(super) fn flag_foreign_writes(
        &self,
        journal: &mut Journal,
        transaction: &TransactionRef,
        cause: Cause,
    ) -> Result<()> {
        if cause == Cause::Local {
            return Ok(());
        }
        for range in &self.ranges.0 {
            let changes_range = |write: &Write| !write.op.forgets() && range.is_affected_by(write);
            if transaction.writes.iter().any(changes_range) {
                let origin = transaction.header.origin;
                let is_peer = get_origin_node(origin) != origin;
                let kind = if is_peer { ForeignWrite::Peer } else { ForeignWrite::External };
                self.flag_shard(journal, &range.shard, kind)?;
            }
        }
        Ok(())
    }

    /// Durably flags every shard, since a snapshot may change any record.
    pub fn flag_every_shard(&self, commit_log: &mut CommitLog) -> Result<()> {
        if self.ranges.0.is_empty() {
            return Ok(());
        }
        commit_log.commit_rows(|journal| {
            for range in &self.ranges.0 {
                self.flag_shard(journal, &range.shard, ForeignWrite::Peer)?;
            }
            Ok(())
        })?;
        Ok(commit_log.end_frame()?.wait()?)
    }

    /// If the commit then fails, the flag stays set in memory, which costs one needless epoch.
    fn flag_shard(&self, journal: &mut Journal, shard: &str, kind: ForeignWrite) -> Result<()> {
        let key = kind.build_flag_key(shard);
        if journal.buffer.get(&key)?.is_none() {
            journal.set(&key, Some(&[]))?;
        }
        if let Some(monitor) = self.monitors.get(shard) {
            monitor.set_flag(kind, true);
        }
        Ok(())
    }

    /// The lowest version that a local `write` may have in the shards that it reaches.
    pub fn get_min_version(&self, write: &Write) -> Version {
        let ranges = self.ranges.0.iter().filter(|range| range.is_affected_by(write));
        let monitors = ranges.filter_map(|range| self.monitors.get(&range.shard));
        let versions = monitors.map(|monitor| monitor.min_version.load(Ordering::SeqCst));
        Version(versions.max().unwrap_or(0))
    }
}
