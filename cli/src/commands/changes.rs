//! `applyonce changes`, which prints a table's change feed.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use applyonce::Store;
use applyonce::changes::ChangePosition;
use applyonce_server::client::{BlockingClient, Method, ResponseReader, encode_component};
use applyonce_server::json::write_change_batch;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::output::Output;
use crate::record::decode_key;
use crate::source::{Source, StoreOrNode};

/// How often the cursor is saved while a node sends changes.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// Print a table's changes with their old and new records, as a JSON line for each transaction
///
/// The table needs change capture: see `table set --capture-changes`. By default the output starts
/// with the oldest change that is retained.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    /// The table
    table: String,
    /// Print only the keys that begin with this
    #[arg(long)]
    prefix: Option<OsString>,
    /// PREFIX is bytes, written in base64
    #[arg(long, requires = "prefix")]
    base64: bool,
    /// Start after the line that had this position
    #[arg(long, value_name = "POSITION")]
    from: Option<ChangePosition>,
    /// Start at this cursor, if it exists and --from is absent, and move it past what is printed
    #[arg(long, value_name = "NAME")]
    cursor: Option<String>,
    /// Wait for further changes; it needs a running node
    #[arg(long, short)]
    follow: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let prefix =
            decode_key(self.prefix.as_deref().unwrap_or_default().as_bytes(), self.base64)?;
        match self.source.open()? {
            Source::Store(_) if self.follow => Err(Error::Message(
                "--follow needs the config file of a running node, since no other process can write \
                 to a store that this command has open",
            )),
            Source::Store(store) => self.print_from_store(&store, &prefix, output),
            Source::Node(client) => self.print_from_node(&client, &prefix, output),
        }
    }

    fn print_from_store(&self, store: &Store, prefix: &[u8], output: &mut Output) -> Result {
        let changes = store.changes().table(&self.table).prefix(prefix);
        let resumed = match (self.from, &self.cursor) {
            (Some(position), _) => Some(changes.read_from(position)?),
            (None, Some(name)) => changes.resume_cursor(name)?,
            (None, None) => None,
        };
        let mut feed = resumed.map_or_else(|| changes.read_retained(), Ok)?;
        for batch in &mut feed {
            let batch = batch?;
            output.try_write_line(|out| write_change_batch(&batch, out))?;
        }
        if let Some(name) = &self.cursor {
            output.flush()?;
            store.save_change_cursor(name, feed.position())?;
        }
        Ok(())
    }

    fn print_from_node(
        &self,
        client: &BlockingClient,
        prefix: &[u8],
        output: &mut Output,
    ) -> Result {
        let mut events = BufReader::new(self.subscribe(client, prefix)?);
        let mut saved: Option<(Instant, String)> = None;
        while let Some(event) =
            read_event(&mut events).map_err(|cause| client.build_error(cause))?
        {
            match event.name.as_str() {
                "changes" => output.write_line(|out| out.extend(event.data.bytes()))?,
                "error" => {
                    let body: Value = serde_json::from_str(&event.data).unwrap_or_default();
                    return Err(client
                        .build_error(body["error"].as_str().unwrap_or_default())
                        .into());
                }
                _ => {}
            }
            if self.follow {
                output.flush()?;
            }
            let is_save_due = saved.as_ref().is_none_or(|(saved_at, id)| {
                *id != event.id && (event.name != "changes" || saved_at.elapsed() >= SAVE_INTERVAL)
            });
            if let Some(name) = &self.cursor
                && is_save_due
            {
                output.flush()?;
                let path =
                    format!("/v1/change-cursors/{}?position={}", encode_component(name), event.id);
                client.open_response(Method::PUT, &path)?;
                saved = Some((Instant::now(), event.id));
            }
            if event.name == "end" {
                return Ok(());
            }
        }
        Err(client.build_error("the node is shutting down; resume with --from or --cursor").into())
    }

    fn subscribe(&self, client: &BlockingClient, prefix: &[u8]) -> Result<ResponseReader> {
        let table = encode_component(&self.table);
        let prefix = encode_component(prefix);
        let path = format!("/v1/tables/{table}/changes?prefix={prefix}&follow={}", self.follow);
        if let (None, Some(name)) = (self.from, &self.cursor) {
            let path = format!("{path}&cursor={}", encode_component(name));
            match client.open_response(Method::GET, &path) {
                Err(applyonce_server::Error::Request { code, .. }) if code == "no_cursor" => {}
                response => return Ok(response?),
            }
        }
        let from = self.from.map_or("oldest".into(), |position| position.to_string());
        Ok(client.open_response(Method::GET, &format!("{path}&from={from}"))?)
    }
}

#[derive(Default)]
struct Event {
    name: String,
    id: String,
    data: String,
}

/// Reads one server-sent event, as the node writes it. Returns `None` at the end of the stream.
fn read_event(input: &mut impl BufRead) -> std::io::Result<Option<Event>> {
    let mut event = Event::default();
    for line in input.lines() {
        let line = line?;
        match line.split_once(": ") {
            Some(("event", name)) => event.name = name.into(),
            Some(("id", id)) => event.id = id.into(),
            Some(("data", data)) => event.data = data.into(),
            _ if line.is_empty() => return Ok(Some(event)),
            _ => {}
        }
    }
    Ok(None)
}
