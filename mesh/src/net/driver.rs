//! The thread that owns the node. It runs the calls in its inbox, and passes the node's output to
//! connections, callbacks and job threads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use applyonce::Store;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::AbortHandle;

use super::committer::Committer;
use super::context::{Call, NodeContext};
use super::dial::Link;
use super::inbox::Inbox;
use super::network::Network;
use super::tls::Tls;
use super::{listen, snapshot};
use crate::writer::Availability;
use crate::{Config, Event, Job, Node, Result, Writer};

/// The handle of a running driver, which stops when this is dropped.
pub struct DriverHandle {
    pub inbox: Inbox,
    pub writer: Writer,
    pub committer: Committer,
    pub availability: watch::Receiver<Availability>,
}

impl Drop for DriverHandle {
    fn drop(&mut self) {
        self.inbox.stop();
    }
}

pub struct Driver {
    context: NodeContext,
    runtime: Handle,
    network: Arc<Network>,
    links: BTreeMap<String, Link>,
    listener: AbortHandle,
    /// The last field, so that `Mesh::shutdown` sees it close after all others have been dropped.
    availability: watch::Sender<Availability>,
}

impl Driver {
    pub fn spawn(
        runtime: Handle,
        store: Store,
        config: Config,
        listener: TcpListener,
        tls: Tls,
    ) -> Result<DriverHandle> {
        let io_error = |error: std::io::Error| applyonce::Error::from(error);
        let incarnation = getrandom::u64().map_err(|error| io_error(error.into()))?;
        let mut node = Node::new(Duration::ZERO, store.clone(), config, incarnation)?;
        node.begin_first_dials();
        let (inbox, receiver) = Inbox::new();
        let network = Arc::new(Network {
            inbox: inbox.clone(),
            tls,
            store,
            peers: Default::default(),
            removed: Default::default(),
            introduction: Default::default(),
            writer: node.writer(),
            arrivals: Notify::new(),
            timeout: node.writer().config.peer_timeout,
        });
        let writer = node.writer();
        let (availability, availability_receiver) = watch::channel(writer.gate.read().availability);
        let (committer, committer_thread) =
            Committer::spawn(writer.clone(), inbox.clone()).map_err(io_error)?;
        let handle = DriverHandle {
            inbox,
            writer,
            committer: committer.clone(),
            availability: availability_receiver,
        };
        // The listener and the links need these from their first connection.
        network.publish_members(&node);
        let mut driver = Self {
            context: NodeContext::new(node),
            listener: runtime
                .spawn(listen::accept_connections(listener, Arc::clone(&network)))
                .abort_handle(),
            runtime,
            network,
            links: BTreeMap::new(),
            availability,
        };
        driver.update_links();
        thread::Builder::new()
            .name("applyonce-mesh".into())
            .spawn(move || driver.run(receiver, &committer, committer_thread))
            .map_err(io_error)?;
        Ok(handle)
    }

    fn run(
        mut self,
        mut calls: mpsc::Receiver<Call>,
        committer: &Committer,
        committer_thread: JoinHandle<()>,
    ) {
        let waker = self.network.inbox.register_current_thread();
        while !self.network.inbox.is_stopped() {
            // Run only the calls that are already queued, so that new ones cannot starve timers.
            let call_count = calls.len();
            for _ in 0..call_count {
                if let Ok(call) = calls.try_recv() {
                    call(&mut self.context);
                }
            }
            self.context.run_store_calls();
            // When idle, syncing on this thread saves a single batch two thread handoffs.
            let is_idle = call_count == 1 && !self.context.has_callbacks() && calls.is_empty();
            if is_idle && self.context.node.has_unsynced_batches() {
                // A failure is reported in the batch's outcomes.
                let _ = self.network.store.sync();
            }
            self.context.node.drive(self.context.now(), &waker);
            self.dispatch_output();
            if calls.is_empty() {
                thread::park_timeout(
                    self.context.node.deadline().saturating_sub(self.context.now()),
                );
            }
        }
        drop(calls);
        committer.wake();
        // A panic of that thread has already been reported.
        let _ = committer_thread.join();
    }

    fn dispatch_output(&mut self) {
        while let Some(transmit) = self.context.node.poll_transmit() {
            if let Some(link) = self.links.get(&transmit.to) {
                link.send(transmit);
            }
        }
        while let Some(event) = self.context.node.poll_event() {
            match event {
                Event::Ready => {}
                Event::MembersChanged => self.update_links(),
                Event::Quorum(id, _)
                | Event::Forget(id, _)
                | Event::Resynced(id, _)
                | Event::Fetched(id, _) => {
                    self.context.run_callback(id, event);
                }
            }
        }
        let availability = self.network.writer.gate.read().availability;
        self.availability
            .send_if_modified(|known| std::mem::replace(known, availability) != availability);
        while let Some(job) = self.context.node.poll_job() {
            self.spawn_job(job);
        }
    }

    fn spawn_job(&self, job: Job) {
        let network = Arc::clone(&self.network);
        self.runtime.spawn_blocking(move || {
            let result = job.run(|peer| snapshot::fetch(&network, peer));
            let finish = |context: &mut NodeContext| context.node.finish_job(context.now(), result);
            network.inbox.send_blocking(Box::new(finish));
        });
    }

    fn update_links(&mut self) {
        let peers = self.network.publish_members(&self.context.node);
        self.links.retain(|_, link| peers.contains(&link.peer));
        for peer in &peers {
            let dial = || Link::dial(&self.runtime, Arc::clone(&self.network), peer.clone());
            self.links.entry(peer.name.clone()).or_insert_with(dial);
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.listener.abort();
    }
}
