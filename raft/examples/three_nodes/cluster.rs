//! Three nodes in one process, and a client of them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use applyonce::{BoxError, Builder};
use applyonce_raft::{Answer, StateMachine};
use openraft::type_config::alias::LogIdOf;
use openraft::{Config, Raft, ReadPolicy};

use crate::command::{Reply, Request, TABLE, Types, read_value};
use crate::log::MemoryLog;
use crate::network::{Network, Node};

pub type Result<T = ()> = std::result::Result<T, BoxError>;

pub const NODE_IDS: [u64; 3] = [0, 1, 2];
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Cluster {
    directory: PathBuf,
    create_builder: Box<dyn Fn(&Path) -> Builder + Sync>,
    logs: [MemoryLog; 3],
    network: Network,
}

impl Cluster {
    /// Forms a cluster in `directory`, with the store options that `create_builder` returns.
    pub async fn bootstrap(
        directory: &Path,
        create_builder: impl Fn(&Path) -> Builder + Sync + 'static,
    ) -> Result<Self> {
        let cluster = Self {
            directory: directory.into(),
            create_builder: Box::new(create_builder),
            logs: Default::default(),
            network: Network::default(),
        };
        for id in NODE_IDS {
            cluster.start_node(id).await?;
        }
        cluster.get_node(0)?.raft.initialize(BTreeSet::from(NODE_IDS)).await?;
        Ok(cluster)
    }

    pub async fn start_node(&self, id: u64) -> Result {
        let directory = self.directory.clone();
        let builder = (self.create_builder)(&directory.join(id.to_string()));
        let machine = StateMachine::open(builder, &directory)?;
        let config = Config {
            heartbeat_interval: 100,
            election_timeout_min: 500,
            election_timeout_max: 1000,
            ..Config::default()
        };
        let store = machine.store().clone();
        let log = self.logs[id as usize].clone();
        let raft = Raft::new(id, Arc::new(config), self.network.clone(), log, machine).await?;
        let node = Node { raft, store, directory, received_snapshot_count: Arc::default() };
        self.network.0.lock().insert(id, node);
        Ok(())
    }

    pub async fn stop_node(&self, id: u64) -> Result {
        let node = self.network.0.lock().remove(&id).ok_or("the node is already stopped")?;
        node.raft.shutdown().await?;
        Ok(tokio::task::spawn_blocking(|| node.store.close()).await??)
    }

    pub fn get_node(&self, id: u64) -> Result<Node> {
        Ok(self.network.0.lock().get(&id).ok_or("the node is stopped")?.clone())
    }

    pub fn list_running_nodes(&self) -> Vec<Node> {
        self.network.0.lock().values().cloned().collect()
    }

    /// The leader, once a quorum has confirmed it and its store has applied every committed entry.
    pub async fn wait_for_leader(&self) -> Result<Node> {
        self.retry_on_any_node(async |node| {
            node.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.ok().map(|_| node)
        })
        .await
    }

    /// A linearizable read.
    pub async fn read(&self, key: &str) -> Result<Option<String>> {
        Ok(read_value(&self.wait_for_leader().await?.store.get(TABLE, key)?))
    }

    /// An attempt that a deposed leader did not respond to may still have been committed. The retry
    /// of a swap then finds its own value.
    pub async fn write(&self, request: Request) -> Result<Answer<Reply>> {
        self.retry_on_any_node(async |node| {
            Some(node.raft.client_write(request.clone()).await.ok()?.data)
        })
        .await
    }

    /// Calls `request` on each running node, repeatedly, until it returns a response.
    async fn retry_on_any_node<T>(&self, request: impl AsyncFn(Node) -> Option<T>) -> Result<T> {
        let attempts = async {
            loop {
                for node in self.list_running_nodes() {
                    if let Some(response) = request(node).await {
                        return response;
                    }
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        Ok(tokio::time::timeout(TIMEOUT, attempts).await?)
    }

    /// Commits a blank entry, waits until every running node has applied it, and returns its index.
    pub async fn wait_until_applied(&self) -> Result<u64> {
        let blank = self.retry_on_any_node(async |node| node.raft.write_blank().await.ok()).await?;
        let index = blank.log_id.index;
        for node in self.list_running_nodes() {
            node.raft.wait(Some(TIMEOUT)).applied_index_at_least(Some(index), "applied").await?;
        }
        Ok(index)
    }

    /// Purges the committed entries, and so their payloads, from the Raft log of each running node.
    pub async fn compact_logs(&self) -> Result {
        let index = self.wait_until_applied().await?;
        for Node { raft, .. } in self.list_running_nodes() {
            let is_reached =
                |log_id: Option<LogIdOf<Types>>| log_id.is_some_and(|log_id| log_id.index >= index);
            let wait = raft.wait(Some(TIMEOUT));
            raft.trigger().snapshot().await?;
            wait.metrics(|metrics| is_reached(metrics.snapshot), "snapshot").await?;
            raft.trigger().purge_log(index).await?;
            wait.metrics(|metrics| is_reached(metrics.purged), "purge").await?;
        }
        Ok(())
    }
}
