//! The state that the driver shares with connection tasks and jobs.

use std::time::Duration;

use applyonce::Store;
use tokio::sync::{Notify, watch};

use super::inbox::Inbox;
use super::tls::Tls;
use crate::{Member, Node, Writer};

pub struct Network {
    pub inbox: Inbox,
    pub tls: Tls,
    pub store: Store,
    /// The allowlist: the other current members.
    pub peers: watch::Sender<Vec<Member>>,
    pub removed: watch::Sender<Vec<String>>,
    /// The first message on each connection that this node opens.
    pub introduction: watch::Sender<Vec<u8>>,
    pub writer: Writer,
    /// Signals that a peer has connected, so that dialling it is retried at once.
    pub arrivals: Notify,
    /// How long a connection may be idle.
    pub timeout: Duration,
}

impl Network {
    /// Publishes the membership of `node`, and returns its peers.
    pub fn publish_members(&self, node: &Node) -> Vec<Member> {
        let mut peers = node.members();
        peers.retain(|member| member.name != self.store.node());
        self.introduction.send_replace(node.create_introduction());
        self.removed.send_replace(node.list_removed_members());
        self.peers.send_replace(peers.clone());
        peers
    }
}
