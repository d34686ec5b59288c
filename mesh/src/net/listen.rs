//! Accepting connections. A node whose certificate names no member can only send an introduction,
//! and receives nothing except a removal notice.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::context::NodeContext;
use super::frame::{self, MessageReader};
use super::network::Network;
use super::{snapshot, tls};
use crate::message::{Envelope, Message};
use crate::{Error, Member};

const MAX_HANDSHAKES: usize = 256;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// The size that a message may have in addition to one maximum-size transaction.
const MESSAGE_OVERHEAD_BYTES: usize = 1 << 20;
const MAX_INTRODUCTION_BYTES: usize = 256 << 10;

pub async fn accept_connections(listener: TcpListener, network: Arc<Network>) {
    let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
    let mut connections = JoinSet::new();
    while let Ok(handshake) = Arc::clone(&handshakes).acquire_owned().await {
        while connections.try_join_next().is_some() {}
        let Ok((tcp, address)) = listener.accept().await else {
            // The likely cause is the file descriptor limit.
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let network = Arc::clone(&network);
        connections.spawn(async move {
            let authenticated = timeout(network.timeout, authenticate_peer(&network, tcp)).await;
            drop(handshake);
            let served = match authenticated.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok((peer, stream)) => serve_connection(&network, &peer, stream).await,
                Err(error) => {
                    metrics::counter!("applyonce_mesh_connections_refused_total").increment(1);
                    Err(error)
                }
            };
            let error = served.err().map(|error| error.to_string());
            tracing::debug!(%address, error, "a connection ended");
        });
    }
}

async fn authenticate_peer(
    network: &Network,
    tcp: TcpStream,
) -> io::Result<(String, TlsStream<TcpStream>)> {
    tcp.set_nodelay(true)?;
    let mut stream = TlsAcceptor::from(network.tls.get_server_config()).accept(tcp).await?;
    let connection = stream.get_ref().1;
    let certificate = connection.peer_certificates().and_then(<[_]>::first).cloned();
    let has_name = |name: &str| {
        certificate.as_ref().is_some_and(|certificate| tls::has_name(certificate, name))
    };
    let member = network.peers.borrow().iter().find(|peer| has_name(&peer.name)).cloned();
    if let Some(member) = member {
        return Ok((member.name, stream));
    }
    if connection.alpn_protocol() == Some(tls::MESSAGES_ALPN) {
        let mut reader = MessageReader::new(&mut stream, MAX_INTRODUCTION_BYTES, network.timeout);
        let message = reader.read_message().await?;
        let is_removed = network.removed.borrow().iter().any(|name| has_name(name));
        if is_removed {
            stream.write_u8(frame::REMOVED).await?;
            stream.shutdown().await?;
        } else if let Ok(Envelope { message: Message::Introduction { name, .. }, .. }) =
            Envelope::decode(&message)
            && has_name(&name)
        {
            // If the node admits it, its next connection is a member's.
            deliver_message(network, name.into(), message).await;
        }
    }
    Err(io::Error::other("the client's certificate names no current member"))
}

async fn serve_connection(
    network: &Network,
    peer: &str,
    stream: TlsStream<TcpStream>,
) -> io::Result<()> {
    match stream.get_ref().1.alpn_protocol() {
        Some(tls::SNAPSHOT_ALPN) if network.writer.gate.read().availability.is_removed => {
            Err(io::Error::other("this node has been removed from the mesh"))
        }
        Some(tls::SNAPSHOT_ALPN) => snapshot::serve(network, peer, stream).await,
        Some(tls::MESSAGES_ALPN) => {
            network.arrivals.notify_waiters();
            let (reader, writer) = tokio::io::split(stream);
            let mut peers = network.peers.subscribe();
            let is_removed = |peers: &Vec<Member>| peers.iter().all(|member| member.name != peer);
            tokio::select! {
                result = receive_messages(network, peer, reader) => result,
                result = send_heartbeats(writer, network.timeout / 4) => result,
                _ = peers.wait_for(is_removed) => Ok(()),
            }
        }
        _ => Err(io::Error::other("the client negotiated no ALPN protocol")),
    }
}

async fn receive_messages(
    network: &Network,
    peer: &str,
    reader: impl AsyncRead + Unpin,
) -> io::Result<()> {
    let limit = network.store.limits().transaction_bytes.saturating_add(MESSAGE_OVERHEAD_BYTES);
    let mut reader = MessageReader::new(reader, limit, network.timeout * 2);
    let peer: Arc<str> = peer.into();
    loop {
        deliver_message(network, Arc::clone(&peer), reader.read_message().await?).await;
    }
}

async fn deliver_message(network: &Network, peer: Arc<str>, message: Vec<u8>) {
    let deliver = move |context: &mut NodeContext| {
        match context.node.receive(context.now(), &peer, &message) {
            // These would repeat with every message.
            Ok(()) | Err(Error::Protocol(_) | Error::Removed(_) | Error::NotAMember(_)) => {}
            Err(error) => tracing::warn!(%peer, %error, "handling a message failed"),
        }
    };
    network.inbox.send(Box::new(deliver)).await;
}

async fn send_heartbeats(
    mut writer: impl AsyncWrite + Unpin,
    interval: Duration,
) -> io::Result<()> {
    loop {
        writer.write_u8(frame::HEARTBEAT).await?;
        writer.flush().await?;
        sleep(interval).await;
    }
}
