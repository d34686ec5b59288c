//! A [`Node`] on tokio, over TCP with mutual TLS.
//!
//! The node and local writes each have a dedicated thread. Each member connects to every peer and
//! sends its messages on that connection, so a pair of members has two. A snapshot uses a third.

mod committer;
mod context;
mod dial;
mod driver;
mod frame;
mod inbox;
mod listen;
mod network;
mod snapshot;
mod tls;

use std::sync::Arc;
use std::time::Duration;

use applyonce::{Committed, Draft, InstallMode, Store};
use context::NodeContext;
use driver::{Driver, DriverHandle};
pub use tls::{Tls, TlsError, crypto_provider, parse_certificates};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::{
    ClusterForget, Config, Error, Event, Fetched, Node, Quorum, QuorumClaim, RequestId, Result,
    Writer,
};

/// A running member. Clones share it; it stops when the last is dropped.
///
/// Dropping the future of a call discards its result, but may not cancel it.
#[derive(Clone)]
pub struct Mesh(Arc<DriverHandle>);

impl std::fmt::Debug for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Mesh").field("node", &self.store().node()).finish_non_exhaustive()
    }
}

/// The manual's example is compiled with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/replication.md")]
struct Manual;

fn create_closed_error() -> Error {
    applyonce::Error::Closed.into()
}

impl Mesh {
    /// Starts the member with the node name of `store`. Peers connect to `listener`, and each
    /// member's address is `host:port`.
    ///
    /// # Errors
    /// Those of [`Node::new`], or [`Error::Refused`] if there is no current tokio runtime or the
    /// certificate does not name this member.
    pub fn start(store: Store, config: Config, listener: TcpListener, tls: Tls) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| Error::Refused("the mesh must be started within a tokio runtime"))?;
        if !tls.has_dns_name(store.node()) {
            return Err(Error::Refused(
                "the certificate does not have this node's name as a DNS name",
            ));
        }
        Ok(Self(Arc::new(Driver::spawn(runtime, store, config, listener, tls)?)))
    }

    /// The store, for reads. Serve none unless the member [is ready](Self::is_ready).
    pub fn store(&self) -> &Store {
        &self.0.writer.store
    }

    /// The writer, for threads that may block.
    pub fn writer(&self) -> &Writer {
        &self.0.writer
    }

    /// Whether the member may serve reads: see [`Node::is_ready`].
    pub fn is_ready(&self) -> bool {
        self.0.writer.gate.read().availability.is_ready
    }

    /// Checks that the member may serve reads.
    ///
    /// # Errors
    /// [`Error::NotReady`] or [`Error::Removed`].
    pub fn check_readable(&self) -> Result<()> {
        if self.0.writer.gate.read().availability.is_removed {
            return Err(Error::Removed(self.store().node().into()));
        }
        if self.is_ready() { Ok(()) } else { Err(Error::NotReady) }
    }

    /// Checks that the member serves reads and takes writes.
    ///
    /// # Errors
    /// Those of [`check_readable`](Self::check_readable), or [`Error::ClockSkew`].
    pub fn check_writable(&self) -> Result<()> {
        self.check_readable()?;
        let availability = self.0.writer.gate.read().availability;
        self.0.writer.check_availability(availability)
    }

    /// Records the store's backups outside it, so that certificates list them after a re-seed.
    ///
    /// # Errors
    /// If the store or the membership file cannot be written.
    pub async fn record_copies(&self) -> Result<()> {
        self.call_node_with_store(|context, reply| _ = reply.send(context.node.record_copies()))
            .await?
    }

    /// Waits until the member [is ready](Self::is_ready), has been removed, or has stopped.
    pub async fn ready(&self) {
        let mut availability = self.0.availability.clone();
        let _ = availability.wait_for(|state| state.is_ready || state.is_removed).await;
    }

    /// Waits a bounded time for a starting member to become ready.
    async fn wait_for_start(&self) {
        if !self.is_ready() {
            let config = &self.0.writer.config;
            let timeout = config.barrier_timeout + config.barrier_timeout.max(config.peer_timeout);
            let _ = tokio::time::timeout(timeout, self.ready()).await;
        }
    }

    /// Commits a write here and waits for its quorum, which is `None` if `build` wrote nothing.
    /// No other commit runs during `build`, so keep it brief.
    ///
    /// # Errors
    /// Those of [`Writer::submit`], or [`applyonce::Error::Closed`] if the member has stopped. A
    /// missed quorum is not an error.
    pub async fn write<T: Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> applyonce::Result<T> + Send + 'static,
    ) -> Result<(Committed<T>, Option<Quorum>)> {
        self.wait_for_start().await;
        let receiver = self.0.committer.submit(build).await;
        receiver.await.map_err(|_| create_closed_error())?
    }

    /// Waits for the quorum of a write made through the [`writer`](Self::writer).
    ///
    /// # Errors
    /// [`applyonce::Error::Closed`] if the member has stopped.
    pub async fn await_quorum(&self, claim: QuorumClaim) -> Result<Quorum> {
        self.call_node(|context, reply| {
            context.await_quorum(claim, |quorum| _ = reply.send(quorum))
        })
        .await
    }

    /// Forgets a key on every member: see [`Node::forget`].
    ///
    /// # Errors
    /// Those of [`Node::forget`], or [`applyonce::Error::Closed`] if the member has stopped. An
    /// unacknowledged forget is not an error.
    pub async fn forget(
        &self,
        table: &str,
        key: &[u8],
        requestor: &str,
        basis: &str,
    ) -> Result<ClusterForget> {
        self.wait_for_start().await;
        let key = key.to_vec();
        let [table, requestor, basis] = [table, requestor, basis].map(String::from);
        let event = self
            .run_request(move |node, now| node.forget(now, &table, &key, &requestor, &basis))
            .await?;
        match event {
            Event::Forget(_, forget) => Ok(*forget),
            _ => Err(create_closed_error()),
        }
    }

    /// Reads a record as its residents do: see [`Node::fetch`].
    ///
    /// # Errors
    /// Those of [`Node::fetch`] and its event, or [`applyonce::Error::Closed`] if the member has
    /// stopped.
    pub async fn fetch(&self, table: &str, key: &[u8]) -> Result<Fetched> {
        let (table, key) = (table.to_owned(), key.to_vec());
        let event = self.call_node(move |context, reply| {
            context.start_request(reply, |node, now| node.fetch(now, &table, &key));
        });
        match event.await?? {
            Event::Fetched(_, result) => Ok(*result?),
            _ => Err(create_closed_error()),
        }
    }

    /// Removes a member: see [`Node::remove_member`]. Its check does not block the node's thread.
    ///
    /// # Errors
    /// Those of [`Node::remove_member`], or [`applyonce::Error::Closed`] if the member has stopped.
    pub async fn remove_member(&self, name: &str) -> Result<()> {
        let (checked_name, name) = (name.to_owned(), name.to_owned());
        let check =
            self.with_node(move |node, _| node.prepare_last_copy_check(&checked_name)).await?;
        tokio::task::spawn_blocking(|| check.run()).await.map_err(|_| create_closed_error())??;
        self.call_node_with_store(move |context, reply| {
            _ = reply.send(context.node.force_remove_member(&name));
        })
        .await?
    }

    /// Installs a snapshot of the member `from`: see [`Node::resync`].
    ///
    /// # Errors
    /// Those of [`Node::resync`] and its event, or [`applyonce::Error::Closed`] if the member has
    /// stopped.
    pub async fn resync(&self, from: &str, mode: InstallMode) -> Result<()> {
        let from = from.to_owned();
        match self.run_request(move |node, _| node.resync(&from, mode)).await? {
            Event::Resynced(_, result) => result,
            _ => Err(create_closed_error()),
        }
    }

    /// Runs `call` on the node's thread with the node's current time, for example to read its
    /// status.
    ///
    /// # Errors
    /// [`applyonce::Error::Closed`] if the member has stopped.
    pub async fn with_node<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Node, Duration) -> T + Send + 'static,
    ) -> Result<T> {
        self.call_node(|context, reply| {
            let now = context.now();
            _ = reply.send(call(&mut context.node, now));
        })
        .await
    }

    /// Stops the member for all its clones, and waits for that. The store stays open.
    pub async fn shutdown(&self) {
        self.0.inbox.stop();
        let mut availability = self.0.availability.clone();
        while availability.changed().await.is_ok() {}
    }

    /// Runs `start_request` on the node, and waits for the event with the returned identifier.
    async fn run_request(
        &self,
        start_request: impl FnOnce(&mut Node, Duration) -> Result<RequestId> + Send + 'static,
    ) -> Result<Event> {
        self.call_node_with_store(|context, reply| context.start_request(reply, start_request))
            .await?
    }

    /// Like [`call_node`](Self::call_node), for a `call` that commits. It waits for the end of a
    /// long commit.
    async fn call_node_with_store<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut NodeContext, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T> {
        self.call_node(|context, reply| {
            context.queue_store_call(Box::new(|context| call(context, reply)))
        })
        .await
    }

    async fn call_node<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut NodeContext, oneshot::Sender<T>) + Send + 'static,
    ) -> Result<T> {
        let (reply, receiver) = oneshot::channel();
        self.0.inbox.send(Box::new(|context| call(context, reply))).await;
        receiver.await.map_err(|_| create_closed_error())
    }
}
