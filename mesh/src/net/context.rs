//! What a call on the node's thread can access: the node, its clock and the event callbacks.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::writer::CommitLock;
use crate::{Event, Node, Quorum, QuorumClaim, RequestId, Result};

pub type Call = Box<dyn FnOnce(&mut NodeContext) + Send>;

pub struct NodeContext {
    pub node: Node,
    started_at: Instant,
    commit_lock: CommitLock,
    /// Calls that take the commit lock, and so wait for the end of a long commit.
    store_calls: VecDeque<Call>,
    callbacks: HashMap<RequestId, Box<dyn FnOnce(Event) + Send>>,
}

impl NodeContext {
    pub fn new(node: Node) -> Self {
        Self {
            commit_lock: node.writer().commit_lock,
            node,
            started_at: Instant::now(),
            store_calls: VecDeque::new(),
            callbacks: HashMap::new(),
        }
    }

    pub fn now(&self) -> Duration {
        self.started_at.elapsed()
    }

    pub fn queue_store_call(&mut self, call: Call) {
        self.store_calls.push_back(call);
    }

    pub fn run_store_calls(&mut self) {
        while !self.store_calls.is_empty() {
            let commit_lock = Arc::clone(&self.commit_lock);
            let Some(_guard) = self.node.try_with_store(|_| commit_lock.lock()) else { return };
            if let Some(call) = self.store_calls.pop_front() {
                call(self);
            }
        }
    }

    pub fn register_callback(
        &mut self,
        id: RequestId,
        callback: impl FnOnce(Event) + Send + 'static,
    ) {
        self.callbacks.insert(id, Box::new(callback));
    }

    /// Runs `start` on the node, and sends `reply` the event with the returned identifier.
    pub fn start_request(
        &mut self,
        reply: oneshot::Sender<Result<Event>>,
        start: impl FnOnce(&mut Node, Duration) -> Result<RequestId>,
    ) {
        let now = self.now();
        match start(&mut self.node, now) {
            Ok(id) => self.register_callback(id, |event| _ = reply.send(Ok(event))),
            Err(error) => _ = reply.send(Err(error)),
        }
    }

    pub fn has_callbacks(&self) -> bool {
        !self.callbacks.is_empty()
    }

    pub fn run_callback(&mut self, id: RequestId, event: Event) {
        if let Some(callback) = self.callbacks.remove(&id) {
            callback(event);
        }
    }

    pub fn await_quorum(
        &mut self,
        claim: QuorumClaim,
        callback: impl FnOnce(Quorum) + Send + 'static,
    ) {
        let id = self.node.await_quorum(self.now(), claim);
        self.register_callback(id, |event| {
            if let Event::Quorum(_, quorum) = event {
                callback(quorum);
            }
        });
    }
}
