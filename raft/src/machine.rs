//! The implementation of openraft's `RaftStateMachine`.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use applyonce::{Builder, LogKey, Source, Store, Versions};
use futures_util::{Stream, StreamExt};
use openraft::membership::RaftMembership;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::TypeConfigExt;
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::vote::RaftCommittedLeaderId;
use openraft::{AppData, Entry, EntryPayload, OptionalSend, RaftTypeConfig};

use crate::command::{CommittedEntry, commit_entries};
use crate::position::Position;
use crate::snapshot::{SnapshotHeader, create_scratch_file};
use crate::{Answer, Command, Error, ORIGIN, Result, Snapshot, SnapshotBuilder};

/// The maximum number of entries that share one sync.
const MAX_BATCH_ENTRIES: usize = 4096;

/// openraft's state machine over a store, for a type configuration `C` whose `D` is a [`Command`]
/// and whose `R` is the [`Answer`] to it. An entry is durable before its response is sent.
pub struct StateMachine<C> {
    store: Store,
    /// `None` while a batch is being committed, and after a failure or an install.
    source: Option<Source>,
    scratch_directory: Arc<Path>,
    types: PhantomData<C>,
}

impl<C: RaftTypeConfig> StateMachine<C> {
    /// Opens the store as a [follower](Builder::follower), so that only the log writes to it.
    ///
    /// Outgoing snapshots are written to unnamed files in `scratch_directory`, which must exist
    /// outside the store's directory.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignWrites`] if the store has writes from another origin or an import,
    /// [`Error::ScratchDirectory`] if `scratch_directory` is not writable, or [`Error::Store`] if
    /// the store cannot be opened.
    pub fn open(builder: Builder, scratch_directory: impl AsRef<Path>) -> Result<Self> {
        let store = builder.follower().versions(Versions::Sequence).open()?;
        let source = store.source(ORIGIN)?;
        let mut status = store.status()?;
        let applied = source.watermark()?;
        status.receipts.remove(ORIGIN, LogKey(1)..=applied.max(LogKey(1)));
        if !status.receipts.is_empty() || status.highest_version.0 > applied.0 {
            return Err(Error::ForeignWrites);
        }
        // Fail now, and not when a follower first needs a snapshot.
        create_scratch_file(scratch_directory.as_ref())?;
        let scratch_directory = scratch_directory.as_ref().into();
        Ok(Self { store, source: Some(source), scratch_directory, types: PhantomData })
    }

    /// The store, for reads and maintenance. Clone it before openraft takes the machine, and commit
    /// nothing to it.
    pub fn store(&self) -> &Store {
        &self.store
    }

    fn take_snapshot(&self) -> Result<SnapshotOf<C, Snapshot>> {
        Snapshot::take::<C>(&self.store, &self.scratch_directory)
    }
}

impl<C, D, M, L> RaftStateMachine<C> for StateMachine<C>
where
    C: RaftTypeConfig<R = Answer<D::Output>, Entry = Entry<L, EntryPayload<D, M>>>,
    D: Command + AppData,
    M: RaftMembership,
    L: RaftCommittedLeaderId,
{
    type SnapshotData = Snapshot;
    type SnapshotBuilder = SnapshotBuilder<C>;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<C>>, StoredMembershipOf<C>)> {
        let meta = self.take_snapshot()?.meta;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<C>>> + Unpin + OptionalSend,
    {
        let mut batches = entries.ready_chunks(MAX_BATCH_ENTRIES);
        while let Some(batch) = batches.next().await {
            let mut entries = Vec::new();
            let mut responders = Vec::new();
            for item in batch {
                let (entry, responder) = item?;
                let position = Position::from_entry::<C>(&entry)?;
                let command = match entry.payload {
                    EntryPayload::Normal(command) => Some(command),
                    EntryPayload::Blank | EntryPayload::Membership(_) => None,
                };
                entries.push(CommittedEntry { position, command });
                responders.push(responder);
            }
            let store = self.store.clone();
            let source = self.source.take();
            let commit = move || -> Result<_> {
                let mut source = source.map_or_else(|| store.source(ORIGIN), Ok)?;
                let responses = commit_entries(&store, &mut source, entries)?;
                Ok((responses, source))
            };
            let (responses, source) = C::spawn_blocking(commit).await??;
            self.source = Some(source);
            for (responder, response) in responders.into_iter().zip(responses) {
                if let Some(responder) = responder {
                    responder.send(response);
                }
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder<C> {
        SnapshotBuilder(Some(self.take_snapshot()))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<C, Snapshot>>> {
        let snapshot = self.take_snapshot()?;
        Ok(snapshot.meta.last_log_id.is_some().then_some(snapshot))
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<C>,
        snapshot: Snapshot,
    ) -> io::Result<()> {
        self.source = None;
        let store = self.store.clone();
        let header = SnapshotHeader::new::<C>(meta)?;
        Ok(C::spawn_blocking(move || snapshot.install(&store, header)).await??)
    }
}

impl<C> fmt::Debug for StateMachine<C> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("StateMachine")
            .field("scratch_directory", &self.scratch_directory)
            .finish_non_exhaustive()
    }
}
