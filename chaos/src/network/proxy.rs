//! Traffic loss without privileges, through a loopback TCP proxy on every link.
//!
//! Peers use TLS, so the proxy cannot drop a single message, and a stream cannot continue after a
//! gap. Once it drops data in one direction of a connection, it drops all further data in that
//! direction, keeps forwarding the opposite direction, and later closes the connection.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::link::LinkState;
use crate::error::{Error, Result};

/// On a lossy link, each read starts a loss with probability `1 / MEAN_READS_PER_LOSS`.
const MEAN_READS_PER_LOSS: u8 = 8;
/// The time from the start of a loss until the proxy closes the connection.
const LOSS_DURATIONS_MS: std::ops::Range<u64> = 100..700;
const BUFFER_BYTES: usize = 16 << 10;

/// The indexes of a sending and a receiving node.
type Link = (usize, usize);

#[derive(Default)]
pub struct Proxy {
    inner: Arc<ProxyInner>,
    listeners: JoinSet<()>,
}

#[derive(Default)]
struct ProxyInner {
    /// A link without an entry is open.
    link_states: watch::Sender<BTreeMap<Link, LinkState>>,
    discarded_bytes: AtomicUsize,
}

impl Proxy {
    /// Listens on a new port that forwards the connections of node `from` to node `to` at `target`.
    pub async fn listen(
        &mut self,
        from: usize,
        to: usize,
        target: SocketAddr,
    ) -> Result<SocketAddr> {
        let context = "cannot listen on a loopback port for the proxy";
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .map_err(Error::with_context(context))?;
        let address = listener.local_addr().map_err(Error::with_context(context))?;
        let inner = Arc::clone(&self.inner);
        self.listeners.spawn(async move {
            while let Ok((downstream, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&inner).serve_connection(downstream, target, (from, to)));
            }
        });
        Ok(address)
    }

    pub fn set_links(&self, senders: &[usize], receiver: usize, state: LinkState) {
        let changes = senders.iter().map(|&sender| ((sender, receiver), state));
        self.inner.link_states.send_modify(|link_states| link_states.extend(changes));
    }

    pub fn heal_links(&self) -> usize {
        self.inner.link_states.send_modify(BTreeMap::clear);
        self.inner.discarded_bytes.swap(0, Ordering::Relaxed)
    }
}

impl ProxyInner {
    async fn serve_connection(
        self: Arc<Self>,
        mut downstream: TcpStream,
        target: SocketAddr,
        (from, to): Link,
    ) -> io::Result<()> {
        let mut upstream = TcpStream::connect(target).await?;
        downstream.set_nodelay(true)?;
        upstream.set_nodelay(true)?;
        let (downstream_reader, downstream_writer) = downstream.split();
        let (upstream_reader, upstream_writer) = upstream.split();
        tokio::select! {
            result = self.forward_stream(downstream_reader, upstream_writer, (from, to)) => result,
            result = self.forward_stream(upstream_reader, downstream_writer, (to, from)) => result,
        }
    }

    /// Copies `source` to `sink` according to the state of `link`. The caller closes the connection
    /// when this returns.
    async fn forward_stream(
        &self,
        mut source: ReadHalf<'_>,
        mut sink: WriteHalf<'_>,
        link: Link,
    ) -> io::Result<()> {
        let mut link_states = self.link_states.subscribe();
        let mut buffer = vec![0; BUFFER_BYTES];
        let (state, mut length) = loop {
            let length = source.read(&mut buffer).await?;
            let state = link_states.borrow().get(&link).copied().unwrap_or_default();
            let is_lost = state == LinkState::Lossy && fastrand::u8(..MEAN_READS_PER_LOSS) == 0;
            if length == 0 || is_lost || state == LinkState::Blocked {
                break (state, length);
            }
            sink.write_all(&buffer[..length]).await?;
        };
        let discard = async {
            while length > 0 {
                self.discarded_bytes.fetch_add(length, Ordering::Relaxed);
                length = source.read(&mut buffer).await?;
            }
            Ok(())
        };
        let loss_timer =
            tokio::time::sleep(Duration::from_millis(fastrand::u64(LOSS_DURATIONS_MS)));
        tokio::select! {
            biased;
            result = discard => result,
            () = loss_timer, if state == LinkState::Lossy => Ok(()),
            _ = link_states.wait_for(|link_states| !link_states.contains_key(&link)) => Ok(()),
        }
    }
}
