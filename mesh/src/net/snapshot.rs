//! The dedicated connection for a snapshot. Both ends use blocking I/O, like the store, so the
//! stream needs no intermediate queue or file.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use rustls::{ClientConnection, StreamOwned};
use tokio_rustls::server::TlsStream;

use super::network::Network;
use super::tls::parse_server_name;

/// The other end may be waiting for its own store, such as for a purge to end.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

pub fn fetch(network: &Network, peer: &str) -> io::Result<impl Read + use<>> {
    let member = network.peers.borrow().iter().find(|member| member.name == peer).cloned();
    let address = member.ok_or_else(|| io::Error::other("the peer is no longer a member"))?.address;
    let tcp = set_timeouts(connect(&address, network.timeout)?)?;
    let connection =
        ClientConnection::new(network.tls.get_snapshot_config(), parse_server_name(peer)?);
    Ok(StreamOwned::new(connection.map_err(io::Error::other)?, tcp))
}

fn connect(address: &str, timeout: Duration) -> io::Result<TcpStream> {
    let mut last_error = io::Error::other(format!("{address:?} resolves to no socket address"));
    for socket_address in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&socket_address, timeout) {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

pub async fn serve(
    network: &Network,
    peer: &str,
    stream: TlsStream<tokio::net::TcpStream>,
) -> io::Result<()> {
    let (tcp, connection) = stream.into_inner();
    let mut stream = StreamOwned::new(connection, set_timeouts(tcp.into_std()?)?);
    let store = network.store.clone();
    let peer = peer.to_owned();
    let send = move || {
        let sent = store.snapshot_for(&peer, &format!("sent to member {peer}"), &mut stream);
        sent.inspect_err(|error| tracing::warn!(peer, %error, "a snapshot was not sent"))
            .map_err(io::Error::other)?;
        stream.conn.send_close_notify();
        stream.flush()
    };
    tokio::task::spawn_blocking(send).await?
}

fn set_timeouts(tcp: TcpStream) -> io::Result<TcpStream> {
    tcp.set_nonblocking(false)?;
    tcp.set_read_timeout(Some(STALL_TIMEOUT))?;
    tcp.set_write_timeout(Some(STALL_TIMEOUT))?;
    Ok(tcp)
}
