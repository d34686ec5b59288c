//! The outgoing connection to one peer. Its first message is this node's introduction. The peer
//! sends periodic heartbeat bytes, the first of which confirms that it accepts this node.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufWriter};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::frame;
use super::network::Network;
use super::tls::parse_server_name;
use crate::{Member, Transmit};

/// Several stream windows, so that only a stalled connection overflows the queue.
const QUEUE_BYTES: usize = 16 << 20;
const MIN_REDIAL_DELAY: Duration = Duration::from_millis(20);
const MAX_REDIAL_DELAY: Duration = Duration::from_millis(500);

type QueuedMessage = (Vec<u8>, OwnedSemaphorePermit);

pub struct Link {
    pub peer: Member,
    control: Queue,
    bulk: Queue,
    task: AbortHandle,
}

struct Queue {
    sender: mpsc::UnboundedSender<QueuedMessage>,
    capacity: Arc<Semaphore>,
}

struct Receivers {
    control: mpsc::UnboundedReceiver<QueuedMessage>,
    bulk: mpsc::UnboundedReceiver<QueuedMessage>,
}

impl Queue {
    fn new() -> (Self, mpsc::UnboundedReceiver<QueuedMessage>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, capacity: Arc::new(Semaphore::new(QUEUE_BYTES)) }, receiver)
    }
}

impl Receivers {
    fn discard_all(&mut self) {
        while self.control.try_recv().is_ok() || self.bulk.try_recv().is_ok() {}
    }
}

impl Link {
    pub fn dial(runtime: &Handle, network: Arc<Network>, peer: Member) -> Self {
        let (control, control_receiver) = Queue::new();
        let (bulk, bulk_receiver) = Queue::new();
        let receivers = Receivers { control: control_receiver, bulk: bulk_receiver };
        let task =
            runtime.spawn(maintain_connection(network, peer.clone(), receivers)).abort_handle();
        Self { peer, control, bulk, task }
    }

    /// Drops the message if its queue is full. The node resends what is not acknowledged.
    pub fn send(&self, transmit: Transmit) {
        let queue = if transmit.is_bulk { &self.bulk } else { &self.control };
        // A message of any size fits beside a full window of others.
        let weight = (transmit.bytes.len() + size_of::<QueuedMessage>()).min(QUEUE_BYTES / 2);
        if let Ok(permit) = Arc::clone(&queue.capacity).try_acquire_many_owned(weight as u32) {
            let _ = queue.sender.send((transmit.bytes, permit));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn maintain_connection(network: Arc<Network>, peer: Member, mut queued: Receivers) {
    let mut redial_delay = MIN_REDIAL_DELAY;
    let mut last_failure = None;
    let mut is_first_dial = true;
    loop {
        let failure = match timeout(network.timeout, connect(&network, &peer)).await {
            Ok(Ok(stream)) => {
                redial_delay = MIN_REDIAL_DELAY;
                last_failure = None;
                queued.discard_all();
                let name = peer.name.clone();
                network
                    .inbox
                    .send(Box::new(move |context| context.node.handle_new_connection(&name)))
                    .await;
                let (reader, writer) = tokio::io::split(stream);
                tokio::select! {
                    result = send_messages(writer, &mut queued) => result,
                    result = monitor_heartbeats(reader, network.timeout) => result,
                }
            }
            Ok(Err(error)) => Err(error),
            Err(elapsed) => Err(elapsed.into()),
        };
        if std::mem::take(&mut is_first_dial) {
            let name = peer.name.clone();
            network.inbox.send(Box::new(move |context| context.node.end_first_dial(&name))).await;
        }
        let failure = failure.err().map(|error| error.to_string());
        if failure != last_failure {
            tracing::info!(peer = peer.name, error = failure, "there is no connection to a peer");
            last_failure = failure;
        }
        queued.discard_all();
        let arrival = network.arrivals.notified();
        sleep(MIN_REDIAL_DELAY).await;
        let _ = timeout(redial_delay - MIN_REDIAL_DELAY, arrival).await;
        redial_delay = MAX_REDIAL_DELAY.min(redial_delay * 2);
    }
}

async fn connect(
    network: &Network,
    peer: &Member,
) -> io::Result<impl AsyncRead + AsyncWrite + use<>> {
    let tcp = TcpStream::connect(&peer.address).await?;
    tcp.set_nodelay(true)?;
    let connector = TlsConnector::from(network.tls.get_message_config());
    let mut stream = connector.connect(parse_server_name(&peer.name)?, tcp).await?;
    let introduction = network.introduction.borrow().clone();
    frame::write_message(&mut stream, &introduction).await?;
    stream.flush().await?;
    let rejected = |error| {
        io::Error::other(format!("the peer does not accept this node as a member ({error})"))
    };
    if stream.read_u8().await.map_err(rejected)? == frame::REMOVED {
        let name = peer.name.clone();
        // The node logs the removal, and stops serving even if it cannot store it.
        network
            .inbox
            .send(Box::new(move |context| _ = context.node.handle_removal_notice(&name)))
            .await;
        return Err(io::Error::other("this node has been removed from the mesh"));
    }
    Ok(stream)
}

async fn send_messages(writer: impl AsyncWrite + Unpin, queued: &mut Receivers) -> io::Result<()> {
    let mut writer = BufWriter::with_capacity(16 << 10, writer);
    loop {
        tokio::select! {
            biased;
            Some((message, _permit)) = queued.control.recv() => {
                frame::write_message(&mut writer, &message).await?;
            }
            Some((message, _permit)) = queued.bulk.recv() => {
                let mut frames = message.chunks(frame::BULK_FRAME_BYTES).peekable();
                while let Some(bytes) = frames.next() {
                    while let Ok((control, _permit)) = queued.control.try_recv() {
                        frame::write_message(&mut writer, &control).await?;
                    }
                    frame::write_bulk_frame(&mut writer, bytes, frames.peek().is_some()).await?;
                }
            }
            else => return Ok(()),
        }
        if queued.control.is_empty() && queued.bulk.is_empty() {
            writer.flush().await?;
        }
    }
}

/// Fails if no heartbeat arrives within `read_timeout`. TCP can take many minutes to detect a dead
/// peer.
async fn monitor_heartbeats(
    mut reader: impl AsyncRead + Unpin,
    read_timeout: Duration,
) -> io::Result<()> {
    loop {
        timeout(read_timeout, reader.read_u8()).await??;
    }
}
