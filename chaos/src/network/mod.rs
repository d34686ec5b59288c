//! The network between the nodes, in which any directed link can drop traffic.

mod link;
mod namespaces;
mod proxy;

use std::net::SocketAddr;

pub use self::link::LinkState;
pub use self::namespaces::Host;
use self::namespaces::Namespaces;
use self::proxy::Proxy;
use crate::error::{Error, Result};
use crate::process::ProcessGroup;

pub enum Network {
    Proxy(Proxy),
    Namespaces(Namespaces),
}

impl Network {
    pub fn new(node_count: usize, is_privileged: bool, group: &ProcessGroup) -> Result<Self> {
        if !is_privileged {
            return Ok(Self::Proxy(Proxy::default()));
        }
        let namespaces = Namespaces::new(node_count, group);
        namespaces.map(Self::Namespaces).map_err(|error| Error::Unprivileged(error.into()))
    }

    /// Returns the host on which `node` runs.
    pub fn get_host(&self, node: usize) -> Host {
        match self {
            Self::Proxy(_) => Host::default(),
            Self::Namespaces(namespaces) => namespaces.get_host(node),
        }
    }

    /// Returns the address through which node `from` reaches the mesh `port` of node `to`.
    pub async fn add_route(&mut self, from: usize, to: usize, port: u16) -> Result<SocketAddr> {
        let target = SocketAddr::from((self.get_host(to).ip(), port));
        match self {
            Self::Proxy(proxy) if from != to => proxy.listen(from, to, target).await,
            _ => Ok(target),
        }
    }

    /// Sets the link from each of `senders` to each of `receivers`, regardless of which of the two
    /// opened a connection.
    pub fn set_links(
        &mut self,
        senders: &[usize],
        receivers: &[usize],
        state: LinkState,
    ) -> Result {
        for &receiver in receivers {
            match self {
                Self::Proxy(proxy) => proxy.set_links(senders, receiver, state),
                Self::Namespaces(namespaces) => namespaces.set_links(senders, receiver, state)?,
            }
        }
        Ok(())
    }

    /// Opens every link, and returns the number of bytes dropped since the previous call.
    pub fn heal_links(&mut self) -> Result<usize> {
        match self {
            Self::Proxy(proxy) => Ok(proxy.heal_links()),
            Self::Namespaces(namespaces) => namespaces.heal_links(),
        }
    }
}
