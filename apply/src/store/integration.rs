//! The methods of [`Store`] for a layer above it, such as replication or fencing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use applyonce_audit::{Identity, Version};
use applyonce_engine::Rows;

use super::Store;
use crate::commit::ShardMonitor;
use crate::erasure::find_highest_unforgotten;
use crate::error::Result;
use crate::hook::check_hook_key;
use crate::model::Versions;
use crate::snapshot::{InstallMode, LateWrites, install_snapshot};
use crate::storage::{
    ChangeBounds, FencedRange, FencedRanges, Keyspace, Meta, Progress, RestoreCount,
};
use crate::write::get_normal_version_range;

impl Store {
    /// Durably and atomically sets or removes rows of node-local state, in the map `name`. They are
    /// not a transaction: feeds and snapshots omit them, an install keeps them, and a backup
    /// includes them. A purge does not erase them, so they must not hold payloads.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `name` or a key is too long, or a write error.
    pub fn set_node_state(&self, name: &str, rows: &[(Vec<u8>, Option<Vec<u8>>)]) -> Result<()> {
        applyonce_audit::Limits::check_name("name of node state", name)?;
        rows.iter().try_for_each(|(key, _)| check_hook_key(key))?;
        self.inner.with_commit_lock_synced(|committer| {
            committer.commit_rows(|journal| {
                for (key, value) in rows {
                    journal.set(&Keyspace::NodeState.build_key(name, key), value.as_deref())?;
                }
                Ok(())
            })
        })
    }

    /// One row that [`set_node_state`](Self::set_node_state) has set.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn node_state(&self, name: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.inner.read(|rows| Ok(rows.get(&Keyspace::NodeState.build_key(name, key))?))
    }

    /// A counter that every restore increments, as does a repair that loses more than history. A
    /// layer that stores it with its own state can detect that the state was rolled back.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn restores(&self) -> Result<u64> {
        self.inner.read(|rows| Ok(RestoreCount::load(rows)?.0))
    }

    /// Records a restore that the store cannot detect: it is a file-level copy of a directory, or
    /// it replaces a lost store. It closes the shards of a fence, even an open one, and [rebases log
    /// positions](Self::rebase_positions).
    ///
    /// # Errors
    ///
    /// On a write error.
    pub fn note_restore(&self) -> Result<()> {
        self.inner.rebase_positions(|journal| {
            let RestoreCount(earlier) = RestoreCount::load(&journal.buffer)?;
            journal.save(&RestoreCount(earlier.saturating_add(1)))?;
            ChangeBounds::invalidate_positions(journal)
        })?;
        self.inner.with_commit_lock_synced(|committer| {
            committer
                .update_shards(|shards, commit_log| shards.publish_restore_count(commit_log.rows()))
        })
    }

    /// Starts a new origin for local writes. Until the store is closed, their log keys have random
    /// bits and a `prev`, so that a machine that is rolled back with its memory reuses no identity.
    /// Replicas that hold different branches of such an origin refuse each other's transactions
    /// with `IdentityConflict`, and an [`install`](Self::install) in `Merge` mode joins them.
    ///
    /// # Errors
    ///
    /// If the store is closed.
    pub fn start_randomized_origin(&self) -> Result<()> {
        self.inner.with_committer(|committer| {
            committer.local_sequence().start_randomized_origin();
            Ok(())
        })
    }

    /// As [`install`](Self::install) in `Merge` mode, but it discards an unshared write at or below
    /// the horizon that has a [randomized](Self::start_randomized_origin) log key, and does not
    /// fail. Only a machine that has been rolled back makes such a write. Returns their
    /// transactions, except those that the receipts of another branch cover.
    ///
    /// # Errors
    ///
    /// As [`install`](Self::install).
    pub fn install_discarding_late_writes(
        &self,
        input: impl std::io::Read,
    ) -> Result<BTreeSet<Identity>> {
        install_snapshot(self.maintenance(), input, InstallMode::Merge, LateWrites::Discard)
    }

    /// For each table and key, the highest version of any write to it that no forget covers,
    /// among all commits that began before this call.
    ///
    /// Messages leave no stamp on a record, so if one could be the highest, this reads the log.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if a table name or key exceeds the limits, or a
    /// write error.
    pub fn find_highest_unforgotten(
        &self,
        records: &[(&str, &[u8])],
    ) -> Result<Vec<Option<Version>>> {
        find_highest_unforgotten(&self.inner, records)
    }

    /// Durably replaces the fenced ranges. This is for a fencing layer, such as `applyonce-fence`.
    ///
    /// # Errors
    ///
    /// On a write error.
    pub fn set_fenced(&self, ranges: Vec<FencedRange>) -> Result<()> {
        self.inner.with_commit_lock_synced(|committer| {
            committer.update_shards(|shards, commit_log| {
                shards.set_ranges(commit_log, FencedRanges(ranges))
            })
        })
    }

    /// The monitor of a [fenced](Self::set_fenced) shard.
    ///
    /// # Errors
    /// If the store is closed or cannot be read.
    pub fn monitor_shard(&self, shard: &str) -> Result<Arc<ShardMonitor>> {
        self.inner.with_commit_lock_synced(|committer| {
            committer
                .update_shards(|shards, commit_log| shards.load_monitor(commit_log.rows(), shard))
        })
    }

    /// Durably clears the flags of `shard`. The writes that set them are visible when it returns.
    ///
    /// # Errors
    /// If the store is closed or cannot commit.
    pub fn clear_foreign_writes(&self, shard: &str) -> Result<()> {
        self.inner.with_commit_lock_synced(|committer| {
            committer.update_shards(|shards, commit_log| shards.clear_flags(commit_log, shard))
        })
    }

    /// An estimate of the version that a local write would take now. It does not take the commit
    /// lock.
    ///
    /// # Errors
    /// If the store is closed or cannot be read.
    pub fn estimate_next_version(&self) -> Result<Version> {
        let progress = self.inner.read(Progress::load)?;
        let (lowest, min_outlier) =
            get_normal_version_range(self.inner.settings.versions, &progress, self.now());
        let highest = progress.highest_version;
        Ok(if highest < min_outlier { lowest.max(highest.next()) } else { lowest })
    }

    /// `version`, advanced by `span` of clock time. A sequence advances by one per microsecond.
    pub fn project_version(&self, version: Version, span: Duration) -> Version {
        let projected = self.versions().add_duration(version, span);
        projected.or(Versions::Clock.add_duration(version, span)).unwrap_or(Version(u64::MAX))
    }
}
