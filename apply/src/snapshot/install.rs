//! Installing a snapshot into a running store.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use applyonce_audit::{Identity, TransactionRef, log};
use applyonce_engine::{BufferView, Rows};

use super::forks::{FORK_LOG_KEY, ForkDetector, MarkerHashes};
use super::loader::{Loader, decode_tables};
use super::merger::{LateWrites, SnapshotMerger};
use super::relay::{Relay, relay};
use super::staging_store::StagingStore;
use super::stream::{Item, Kind, StreamHeader, StreamReader};
use crate::commit::Committer;
use crate::error::{Error, Result};
use crate::hook::{Cause, Change};
use crate::inner::StoreInner;
use crate::maintenance::Maintenance;
use crate::model::build_local_origin;
use crate::read::{View, open_retained_feed};
use crate::record::{HookTime, Record};
use crate::storage::{
    ChangeBounds, Horizon, Keyspace, LogBounds, Meta, StagingEngine, StoredTables, decode_marker,
    for_each_row, has_more_receipts, merge_join, read_marker, scan_by_record,
};
use crate::table::MergeSchema;

/// What an install does with the store's own state. The forget markers of both are always kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InstallMode {
    /// Keeps every write that the snapshot has no receipt for. It fails, changing nothing, if one
    /// of those is at or below the snapshot's horizon.
    #[default]
    Merge,
    /// Keeps no record, receipt, metadata or log entry.
    Replace,
}

/// Loads the replicated rows of `input` into `staging`. Its table options must match `schema`.
fn load_stream(
    input: impl Read,
    staging: &mut StagingStore,
    schema: &MergeSchema,
    mut loader: Loader,
) -> Result<(StreamHeader, MarkerHashes)> {
    let (mut stream, header) = StreamReader::new(input)?;
    if header.kind == Kind::Markers {
        return Err(Error::BadStream("it holds only forget markers"));
    }

    let tables_key = StoredTables::key();
    let mut stream_schema = MergeSchema::default();
    let mut markers = MarkerHashes::default();
    loop {
        match stream.read()? {
            Item::Row { key, value } if *key == *tables_key => {
                stream_schema = MergeSchema::new(&decode_tables(value)?);
                schema.check_matches(&stream_schema)?;
            }
            Item::Row { key, value } => {
                loader.load(staging, key, value)?;
                markers.add_row(key, value)?;
            }
            Item::Logged(_) | Item::Skipped(_) => {}
            Item::ValueChunk(chunk) => loader.values.receive_chunk(chunk)?,
            Item::End => {
                loader.values.finish()?;
                return schema.check_matches(&stream_schema).map(|()| (header, markers));
            }
        }
    }
}

/// The part of an install during which no commit runs.
struct Install<'a> {
    inner: &'a Arc<StoreInner>,
    committer: &'a mut Committer,
    header: StreamHeader,
    markers: MarkerHashes,
    mode: InstallMode,
    late_writes: LateWrites,
    discarded: &'a mut BTreeSet<Identity>,
}

impl Install<'_> {
    fn run(mut self, mut loaded: StagingStore, staging_engine: &StagingEngine) -> Result<()> {
        self.committer.end_frame()?.wait()?;
        let local = self.inner.get_durable_view();
        let horizon = self.committer.horizon().effective;
        if self.mode == InstallMode::Replace || horizon <= self.header.horizon {
            loaded.merge_markers(&local)?;
            if self.mode == InstallMode::Merge {
                self.merge_local(&mut loaded, &local)?;
            }
            return self.switch_to(loaded, staging_engine);
        }

        // This store has the higher horizon, so the snapshot is merged into a copy of it.
        let incoming = loaded.view()?;
        let staging_engine = staging_engine.create_sibling()?;
        let buffer_bytes = self.committer.settings().buffer_bytes;
        let mut staging =
            StagingStore::new(staging_engine.open()?, buffer_bytes, loaded.tables.clone())?;
        for keyspace in
            [Keyspace::Operands, Keyspace::Receipts, Keyspace::Records, Keyspace::Markers]
        {
            staging.copy(&local, keyspace)?;
        }
        staging.highest_version = loaded.highest_version.max(staging.highest_version);
        staging.merge_markers(&incoming)?;
        staging.copy(&incoming, Keyspace::Metadata)?;
        staging.copy(&incoming, Keyspace::ValueOwners)?;
        merge_metadata(&mut staging, &incoming, &local)?;
        let merger = SnapshotMerger::new(&mut staging, &local, horizon, self.late_writes);
        let incoming_horizon = Horizon { effective: self.header.horizon, ..Horizon::default() };
        let discarded = merger.run(&incoming, incoming_horizon)?;
        self.record_fork(&mut staging, &local, &incoming, discarded)?;
        self.switch_to(staging, &staging_engine)
    }

    fn merge_local(&mut self, staging: &mut StagingStore, local: &BufferView) -> Result<()> {
        let incoming = staging.view()?;
        merge_metadata(staging, &incoming, local)?;

        let mut merger =
            SnapshotMerger::new(staging, &incoming, self.header.horizon, self.late_writes);
        if self.header.horizon.is_some() {
            // The log also knows of writes that have left no stamp, such as a collected delete.
            for logged in open_retained_feed(self.inner) {
                let logged = logged?;
                let transaction = TransactionRef::decode(logged.transaction.as_bytes())?;
                for index in 0..transaction.writes.len() {
                    merger.check_horizon(transaction.stamp(index))?;
                }
            }
        }
        let discarded = merger.run(local, self.committer.horizon())?;
        self.record_fork(staging, local, &incoming, discarded)
    }

    /// Adds a [fork receipt](super::forks) if the united receipts do not describe the merged state.
    fn record_fork(
        &mut self,
        staging: &mut StagingStore,
        local: &BufferView,
        incoming: &BufferView,
        discarded: BTreeSet<Identity>,
    ) -> Result<()> {
        let node = Arc::clone(&self.committer.settings().node);
        let detector = ForkDetector {
            node: &node,
            local,
            local_horizon: self.committer.horizon().effective,
            incoming,
            incoming_horizon: self.header.horizon,
            incoming_markers: &self.markers,
        };
        let log = self.committer.log_writer();
        let is_logged = |origin: &str, key| Ok(log.find_lowest(origin, key, key)?.is_some());
        if !discarded.is_empty() {
            *self.discarded = discarded;
        } else if detector.may_have_joined_branches(&staging.view()?, is_logged)? {
            tracing::warn!(
                "an origin may have forked; every replica will install the joined state"
            );
        } else {
            return Ok(());
        }
        let settings = self.committer.settings();
        let origin = build_local_origin(&settings.node, settings.draw_random()?);
        staging.receipts.insert(&mut staging.journal.buffer, &origin, FORK_LOG_KEY..=FORK_LOG_KEY)
    }

    fn switch_to(self, mut staging: StagingStore, staging_engine: &StagingEngine) -> Result<()> {
        let Self { inner, committer, header, mode, .. } = self;
        // Before the node state is copied, so that the new engine has the flags.
        committer.update_shards(|shards, commit_log| shards.flag_every_shard(commit_log))?;
        let local = inner.get_durable_view();
        // An import cannot resume once what it had loaded is gone.
        let is_kept =
            |keyspace: &Keyspace| mode == InstallMode::Merge || *keyspace != Keyspace::Imports;
        for keyspace in Keyspace::LOCAL.into_iter().filter(is_kept).chain(Keyspace::VALUE_FILES) {
            staging.copy(&local, keyspace)?;
        }
        staging.tables_with_residency.extend(committer.progress().tables_with_residency);
        staging.request_new_forgets(committer.now(), committer.last_position().next())?;
        ChangeBounds::invalidate_positions(&mut staging.journal)?;
        run_hooks(committer, &local, &mut staging)?;

        inner.run_unlogged_change(committer, |committer| {
            // If the switch fails, the old engine must hold everything.
            committer.freeze()?;
            let position = committer.last_position();
            let mut bounds = LogBounds::load(committer.rows())?;
            let mut horizon = Horizon { collected: None, ..committer.horizon() };
            if mode == InstallMode::Replace {
                committer.log_writer().roll()?;
                bounds.first = position.next();
                horizon.effective = None;
            }
            let snapshot_horizon =
                Horizon { promised: header.horizon, effective: header.horizon, collected: None };
            staging.save(&horizon.max_by_stage(snapshot_horizon))?;
            staging.save(&bounds)?;
            let offset =
                committer.position_offset().rebase(bounds.complete_from, position.next())?;
            staging.save(&offset)?;
            let highest = committer.progress().highest_version.max(header.highest_version);
            staging.highest_version = staging.highest_version.max(highest);
            staging.highest_message = committer.progress().highest_message;
            staging.finish(position)?;

            committer.switch_engine(staging_engine.open()?, bounds.first, || {
                staging_engine.commit()?;
                inner.publish_position_offset(offset);
                Ok(())
            })
        })
    }
}

/// Adds the local metadata to `staging`, which has the snapshot's. Metadata has no stamps, so the
/// snapshot's values win unless it has no new transaction.
fn merge_metadata(
    staging: &mut StagingStore,
    incoming: &BufferView,
    local: &BufferView,
) -> Result<()> {
    let has_new_transactions = has_more_receipts(incoming, local)?;
    for_each_row(local, Keyspace::Metadata.full_range(), |key, value| {
        if has_new_transactions && incoming.get(key)?.is_some() {
            Ok(())
        } else {
            staging.set(key, value)
        }
    })
}

/// Runs the hooks, on the new rows, for each record that the install changes or forgets.
fn run_hooks(
    committer: &mut Committer,
    local: &BufferView,
    staging: &mut StagingStore,
) -> Result<()> {
    if !committer.hooks().observes_any() {
        return Ok(());
    }
    let installed = staging.view()?;
    let old = scan_by_record(local, Keyspace::Records);
    let new = scan_by_record(&installed, Keyspace::Records);
    let node = &Arc::clone(committer.node());
    for pair in merge_join(merge_join(old, new), scan_by_record(&installed, Keyspace::Markers)) {
        let (key, (rows, marker)) = pair?;
        let is_forget = match marker {
            Some(marker) => {
                let known = read_marker(local, &key)?.map(|known| known.version);
                known < Some(decode_marker(&marker)?.version)
            }
            None => false,
        };
        let (old, new) = rows.unwrap_or_default();
        if (is_forget || old != new) && committer.hooks().observes(&key) {
            let old = &Record::new(node, &key, old, &HookTime(local))?;
            let new = &Record::new(node, &key, new, &HookTime(local))?;
            staging.journal.flush_if_full()?;
            let change = Change { old, new, is_forget, cause: Cause::Install };
            committer.hooks().run_for_single_change(&change, &mut staging.journal)?;
        }
    }
    Ok(())
}

/// Installs the snapshot or backup `input`. Returns the transactions with a discarded write.
pub fn install_snapshot(
    maintenance: &Maintenance,
    input: impl Read,
    mode: InstallMode,
    late_writes: LateWrites,
) -> Result<BTreeSet<Identity>> {
    maintenance.inner().with_committer(|committer| committer.check_writable())?;
    let span = tracing::info_span!("install", ?mode);
    let mut discarded = BTreeSet::new();
    relay(input, |input| {
        span.in_scope(|| install_relayed(maintenance, input, mode, late_writes, &mut discarded))
    })?;
    Ok(discarded)
}

fn install_relayed(
    maintenance: &Maintenance,
    input: Relay,
    mode: InstallMode,
    late_writes: LateWrites,
    discarded: &mut BTreeSet<Identity>,
) -> Result<()> {
    let inner = maintenance.inner();
    let settings = &inner.settings;
    // An overdue purge goes first, so that it does not wait for the whole install.
    if settings.has_maintenance_thread
        && let Err(error) = maintenance.lock_jobs()?.purger.purge_if_due()
    {
        tracing::warn!(%error, "a purge failed and will be retried");
    }
    let (transfer, mut jobs) = loop {
        let transfer = maintenance.start_transfer()?;
        let jobs = maintenance.lock_jobs()?;
        // If the transfer timed out while waiting for the lock, nothing has been read yet, so
        // retry.
        if !transfer.has_timed_out() {
            break (transfer, jobs);
        }
    };
    let check = || {
        inner.check_open()?;
        // The maintenance thread cannot make the request while the jobs lock is held here.
        if settings.has_maintenance_thread && jobs.purger.is_purge_due()? {
            inner.transfers.request_rewrite();
        }
        if transfer.has_timed_out() { Err(Error::InstallGaveWay) } else { Ok(()) }
    };
    let get_engine_number = || inner.directory.manifest.lock().engine_number;
    let old_engine_number = get_engine_number();
    let installed = inner.directory.with_staging_engine(|staging_engine| {
        let read_schema = |committer: &Committer| {
            Ok::<_, Error>(MergeSchema::new(&StoredTables::load(committer.rows())?))
        };
        let (tables, schema) = inner.with_committer(|committer| {
            Ok((committer.tables().clone(), read_schema(committer)?))
        })?;
        let mut staging = StagingStore::new(staging_engine.open()?, settings.buffer_bytes, tables)?;
        staging.copy(&View::new(inner).rows, Keyspace::Markers)?;
        let (header, markers) = input.read_while(check, |input| {
            load_stream(input, &mut staging, &schema, Loader::new(&inner.node.values))
        })?;
        inner.with_commit_lock_synced(|committer| {
            // The options may have changed while the stream was read.
            read_schema(committer)?.check_matches(&schema)?;
            let install =
                Install { inner, committer, header, markers, mode, late_writes, discarded };
            install.run(staging, staging_engine)
        })
    });
    match installed.and_then(|()| Ok(inner.log.delete_pruned()?)) {
        Err(error) if get_engine_number() != old_engine_number => {
            tracing::warn!(%error, "could not erase the old files after an install; the next purge or open will");
            Ok(())
        }
        Err(Error::Io(cause)) if inner.directory.needs_manifest_rewrite() => {
            Err(Error::outcome_unknown(None, log::Error::Io(cause)))
        }
        result => result,
    }
}
