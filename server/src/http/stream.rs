//! Streamed responses, which a blocking thread produces under the client's back-pressure.

use std::io::{self, BufWriter, ErrorKind, Write};

use axum::body::{Body, Bytes};
use axum::response::Response;
use http_body_util::channel::{Channel, Sender};
use hyper::StatusCode;
use serde::Serialize;
use tokio::runtime::Handle;

use super::budget::StreamReservation;
use super::response;

pub const BINARY: &str = "application/octet-stream";
const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_IN_FLIGHT: usize = 4;

/// Streams the output of `write`. If it fails, the connection closes before the terminating chunk,
/// so that the client cannot mistake a truncated body for a complete one.
pub fn stream_bytes(
    reservation: StreamReservation,
    content_type: &'static str,
    write: impl FnOnce(&mut dyn Write) -> applyonce_mesh::Result<()> + Send + 'static,
) -> Response {
    let (mut sender, body) = Channel::new(CHUNKS_IN_FLIGHT);
    tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(&mut sender));
        let written = write(&mut out).map_err(io::Error::other).and_then(|()| out.flush());
        drop((out, reservation));
        if let Err(error) = written {
            tracing::warn!(%error, "a streamed response was aborted");
            sender.abort(error);
        }
    });
    response::with_type(StatusCode::OK, content_type, Body::new(body))
}

/// Streams a line of JSON for each item.
pub fn stream_json_lines<T: Serialize, E: Into<applyonce_mesh::Error>>(
    reservation: StreamReservation,
    items: impl Iterator<Item = Result<T, E>> + Send + 'static,
) -> Response {
    stream_bytes(reservation, "application/jsonl", move |out| {
        for item in items {
            let item = item.map_err(Into::into)?;
            write_json_line(&item, out).map_err(applyonce::Error::from)?;
        }
        Ok(())
    })
}

fn write_json_line(item: &impl Serialize, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer(&mut *out, item)?;
    out.write_all(b"\n")
}

struct ChunkWriter<'a>(&'a mut Sender<Bytes, io::Error>);

impl Write for ChunkWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let sent = Handle::current().block_on(self.0.send_data(Bytes::copy_from_slice(chunk)));
        sent.map(|()| chunk.len()).map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
