//! An in-process network of direct calls. Snapshots are copied as bytes, from file to file.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use applyonce::Store;
use applyonce_raft::{Snapshot, StateMachine};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use openraft::{EmptyNode, Raft, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;

use crate::command::Types;

/// A running node.
#[derive(Clone)]
pub struct Node {
    pub raft: Raft<Types, StateMachine<Types>>,
    pub store: Store,
    pub directory: PathBuf,
    pub received_snapshot_count: Arc<AtomicUsize>,
}

/// The nodes that can be reached.
#[derive(Clone, Default)]
pub struct Network(pub Arc<Mutex<BTreeMap<u64, Node>>>);

pub struct Connection {
    network: Network,
    target: u64,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Connection {
        Connection { network: self.clone(), target }
    }
}

impl Connection {
    fn get_peer(&self) -> Result<Node, Unreachable<Types>> {
        self.network
            .0
            .lock()
            .get(&self.target)
            .cloned()
            .ok_or_else(|| create_unreachable_error("the peer is stopped"))
    }
}

fn create_unreachable_error(cause: impl ToString) -> Unreachable<Types> {
    Unreachable::from_string(cause)
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = Snapshot;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.get_peer()?.raft.append_entries(request).await.map_err(create_unreachable_error)?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.get_peer()?.raft.vote(request).await.map_err(create_unreachable_error)?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.get_peer()?.raft.pre_vote(request).await.map_err(create_unreachable_error)?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        openraft::Snapshot { meta, snapshot }: SnapshotOf<Types, Snapshot>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let Node { raft, directory, received_snapshot_count, .. } = self.get_peer()?;
        let transfer = tokio::task::spawn_blocking(move || {
            let mut received = tempfile::tempfile_in(directory)?;
            io::copy(&mut snapshot.into_file()?, &mut received)?;
            io::Result::Ok(Snapshot::from(received))
        });
        let snapshot =
            transfer.await.map_err(create_unreachable_error)?.map_err(create_unreachable_error)?;
        received_snapshot_count.fetch_add(1, Ordering::SeqCst);
        let installed = raft.install_full_snapshot(vote, openraft::Snapshot { meta, snapshot });
        Ok(installed.await.map_err(create_unreachable_error)?)
    }
}
