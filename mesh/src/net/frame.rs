//! Messages on a connection. Each frame is a little-endian `u32` of length and flags, then that
//! many bytes. Bulk messages are split, so that others can overtake a large one.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

/// A frame with neither flag is a whole message, as in protocol version 1. That release can
/// therefore read this one's version byte, and name it in its error.
const IS_BULK: u32 = 1 << 31;
const HAS_MORE: u32 = 1 << 30;
pub const BULK_FRAME_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 1 << 20;

/// The bytes that a listener sends: periodic heartbeats to a member, or one removal notice.
pub const HEARTBEAT: u8 = 0;
pub const REMOVED: u8 = 1;

pub async fn write_message(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    writer.write_u32_le(message.len() as u32).await?;
    writer.write_all(message).await
}

pub async fn write_bulk_frame(
    writer: &mut (impl AsyncWrite + Unpin),
    frame: &[u8],
    has_more: bool,
) -> io::Result<()> {
    let flags = if has_more { IS_BULK | HAS_MORE } else { IS_BULK };
    writer.write_u32_le(frame.len() as u32 | flags).await?;
    writer.write_all(frame).await
}

pub struct MessageReader<R> {
    reader: R,
    max_bytes: usize,
    read_timeout: Duration,
    partial_bulk: Vec<u8>,
}

impl<R: AsyncRead + Unpin> MessageReader<R> {
    pub fn new(reader: R, max_bytes: usize, read_timeout: Duration) -> Self {
        Self { reader, max_bytes, read_timeout, partial_bulk: Vec::new() }
    }

    pub async fn read_message(&mut self) -> io::Result<Vec<u8>> {
        loop {
            let header = timeout(self.read_timeout, self.reader.read_u32_le()).await??;
            let is_bulk = header & IS_BULK != 0;
            let mut message =
                if is_bulk { std::mem::take(&mut self.partial_bulk) } else { Vec::new() };
            let length = message.len() + (header & !(IS_BULK | HAS_MORE)) as usize;
            if length > self.max_bytes {
                let limit = self.max_bytes;
                tracing::warn!(
                    length,
                    limit,
                    "a message is too long; do the members' limits differ?"
                );
                return Err(io::Error::other("a message is too long"));
            }
            // Allocate as bytes arrive, because `length` is not trusted.
            while message.len() < length {
                let start = message.len();
                message.resize(length.min(start + READ_BYTES), 0);
                timeout(self.read_timeout, self.reader.read_exact(&mut message[start..])).await??;
            }
            if !is_bulk || header & HAS_MORE == 0 {
                return Ok(message);
            }
            self.partial_bulk = message;
        }
    }
}
