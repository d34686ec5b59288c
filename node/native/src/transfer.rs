//! Snapshots, backups, forget markers and large values as streams of chunks.

use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use applyonce::{InstallMode, Markers, Store};
use napi::Env;
use napi_derive::napi;
use serde::Deserialize;

use crate::failure::{Failure, Result, run_export};
use crate::options::OpenOptions;
use crate::pipe::{Endpoint, Pipe};
use crate::promise::Response;
use crate::scan::Key;

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Transfer {
    Snapshot { label: String, for_node: Option<String> },
    Backup { label: String },
    Markers {},
    Install { replace: bool },
    ReadField { table: String, key: Key, field: String },
    WriteField { table: String, key: Key, field: String },
}

impl Transfer {
    pub fn run(self, store: &Store, endpoint: &mut Endpoint) -> Result<()> {
        match self {
            Self::Snapshot { label, for_node } => export(endpoint, |out| match for_node {
                Some(node) => store.snapshot_for(&node, &label, out),
                None => store.snapshot(&label, out),
            }),
            Self::Backup { label } => export(endpoint, |out| store.backup(&label, out)),
            Self::Markers {} => export(endpoint, |out| store.export_markers(out)),
            Self::ReadField { table, key, field } => {
                let record = store.get(&table, key.0)?;
                let mut reader = record.open_field(&field).ok_or_else(|| {
                    let state = record.state().name();
                    let message = format!(
                        "this node has no field {field:?} of the record, whose state is {state:?}"
                    );
                    Failure::new("ERR_NO_FIELD", message)
                })?;
                export(endpoint, |out| Ok(io::copy(&mut reader, out).map(drop)?))
            }
            Self::WriteField { table, key, field } => {
                let value = store.stage_value(ChunkReader::new(endpoint))?;
                store.write(|draft| draft.set_staged(&table, key.0, &field, value))?;
                Ok(())
            }
            Self::Install { replace } => {
                let mode = if replace { InstallMode::Replace } else { InstallMode::Merge };
                Ok(store.install(ChunkReader::new(endpoint), mode)?)
            }
        }
    }
}

fn export(
    endpoint: &mut Endpoint,
    write: impl FnOnce(&mut dyn Write) -> applyonce::Result<()>,
) -> Result<()> {
    let mut writer = BufWriter::with_capacity(CHUNK_BYTES, ChunkWriter(endpoint));
    write(&mut writer)?;
    Ok(writer.flush()?)
}

/// Creates the store at `path` from the backup that is sent to the pipe, and closes it.
#[napi]
pub fn start_restore(
    env: &Env,
    path: String,
    options: String,
    markers: Option<&[u8]>,
) -> napi::Result<Pipe> {
    run_export(|| {
        let builder =
            serde_json::from_str::<OpenOptions>(&options)?.to_builder(Path::new(&path))?;
        let markers = markers.map(<[u8]>::to_vec);
        Pipe::start(env, move |endpoint| {
            let mut markers = markers.as_deref();
            let markers = markers.as_mut().map_or(Markers::Waived, |bytes| Markers::From(bytes));
            Ok(builder.restore(ChunkReader::new(endpoint), markers)?.close()?)
        })
    })
}

/// Responds to each request with one chunk.
struct ChunkWriter<'a>(&'a mut Endpoint);

impl Write for ChunkWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.receive().map_err(io::Error::other)?;
        self.0.respond(Response::from_bytes(chunk.to_vec()));
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads the chunks of requests. A request without one ends the input, and one with an empty chunk
/// fails it. Both get the job's result.
struct ChunkReader<'a> {
    endpoint: &'a mut Endpoint,
    chunk: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<'a> ChunkReader<'a> {
    fn new(endpoint: &'a mut Endpoint) -> Self {
        Self { endpoint, chunk: io::Cursor::default(), has_ended: false }
    }
}

impl Read for ChunkReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let byte_count = self.chunk.read(buffer)?;
            if byte_count > 0 || buffer.is_empty() || self.has_ended {
                return Ok(byte_count);
            }
            match self.endpoint.receive().map_err(io::Error::other)? {
                Some(chunk) if chunk.is_empty() => {
                    return Err(io::Error::other("the source failed"));
                }
                Some(chunk) => {
                    self.chunk = io::Cursor::new(chunk);
                    self.endpoint.respond(Response::default());
                }
                None => self.has_ended = true,
            }
        }
    }
}
