//! The log and the change feed, a page at a time.

use std::fmt;
use std::time::Duration;

use applyonce::changes::{ChangeBatch, ChangeFeed, ChangePosition};
use applyonce::integration::codec;
use applyonce::{Feed, Logged, MergeSchema, Position, Receipts, Store, Versions, View};
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::output::{Output, load_values};
use crate::pipe::Endpoint;
use crate::promise::Response;
use crate::scan::Key;

/// A page ends with the item that takes it past this size.
const PAGE_BYTES: usize = 256 << 10;
/// How often a waiting feed checks whether its pipe was closed. A commit wakes it at once.
const CLOSE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const PEER_STATE_FORMAT: u8 = 1;

/// What `getReceipts` encodes: the identities that a store has, and what a peer must share with it.
#[derive(Deserialize, Serialize)]
struct PeerState {
    node: String,
    unit: Versions,
    is_partial_replica: bool,
    schema: MergeSchema,
    receipts: Receipts,
}

pub fn encode_receipts(store: &Store, receipts: Receipts) -> Result<Vec<u8>> {
    let view = store.view();
    let state = PeerState {
        node: store.node().into(),
        unit: store.versions(),
        is_partial_replica: view.is_partial_replica()?,
        schema: view.merge_schema()?,
        receipts,
    };
    Ok(codec::encode(&(PEER_STATE_FORMAT, state)))
}

fn decode_peer_state(store: &Store, encoded: &[u8]) -> Result<PeerState> {
    let state: PeerState = encoded
        .strip_prefix(&[PEER_STATE_FORMAT])
        .and_then(codec::decode)
        .ok_or_else(|| Failure::invalid("the bytes are not a result of getReceipts"))?;
    let view = store.view();
    check_shared("versionUnit", store.versions().name(), state.unit.name())?;
    check_shared("partialReplica", view.is_partial_replica()?, state.is_partial_replica)?;
    view.merge_schema()?.check_matches(&state.schema)?;
    Ok(state)
}

fn check_shared<T: PartialEq + fmt::Debug>(option: &str, local: T, peer: T) -> Result<()> {
    if local == peer {
        return Ok(());
    }
    Err(Failure::new(
        "ERR_MISMATCH",
        format!("{option} is {local:?} here, and {peer:?} on the peer"),
    ))
}

/// Whether `store` has every transaction in a peer's encoded receipts.
pub fn has_receipts(store: &Store, encoded: &[u8]) -> Result<bool> {
    let receipts = decode_peer_state(store, encoded)?.receipts;
    Ok(receipts.without(&store.view().receipts()?).is_empty())
}

/// Responds to each request with the items that `receive` has, and waits for one if `follows`.
fn serve_pages<T>(
    endpoint: &mut Endpoint,
    follows: bool,
    unit: Versions,
    mut receive: impl FnMut(Duration) -> applyonce::Result<Option<T>>,
    write_item: impl Fn(&mut Output, &mut Vec<u8>, T),
) -> Result<()> {
    let timeout = if follows { CLOSE_CHECK_INTERVAL } else { Duration::ZERO };
    loop {
        endpoint.receive()?;
        let mut next = loop {
            match receive(timeout)? {
                Some(item) => break Ok(Some(item)),
                None if follows && !endpoint.is_closed() => {}
                None => return Ok(()),
            }
        };
        let mut output = Output::new(unit);
        let mut bytes = Vec::new();
        output.write_array(|output| {
            while let Some(item) = next.as_mut().ok().and_then(Option::take) {
                write_item(output.begin_item(), &mut bytes, item);
                if output.size_bytes() + bytes.len() < PAGE_BYTES {
                    next = receive(Duration::ZERO);
                }
            }
        });
        endpoint.respond(Response { json: Some(output.finish()), bytes: Some(bytes) });
        // An error follows the items that were read before it.
        next?;
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LogQuery {
    for_node: Option<String>,
    start: Option<Position>,
    cursor: Option<String>,
    #[serde(default)]
    follow: bool,
}

impl LogQuery {
    /// Serves the log, or what a peer with the encoded `receipts` lacks.
    pub fn serve(
        self,
        store: &Store,
        receipts: Option<Vec<u8>>,
        endpoint: &mut Endpoint,
    ) -> Result<()> {
        let (mut feed, recipient) = match receipts {
            Some(encoded) => {
                let peer = decode_peer_state(store, &encoded)?;
                (store.read_missing(&peer.receipts)?, peer.is_partial_replica.then_some(peer.node))
            }
            None => (self.open_feed(store)?, self.for_node),
        };
        if let Some(node) = recipient {
            feed = feed.for_node(&node);
        }
        let receive = |timeout| feed.recv_timeout(timeout);
        serve_pages(endpoint, self.follow, store.versions(), receive, write_logged)
    }

    fn open_feed(&self, store: &Store) -> Result<Feed> {
        if let Some(name) = &self.cursor
            && let Some(feed) = store.resume_cursor(name)?
        {
            return Ok(feed);
        }
        Ok(self.start.map_or_else(|| store.read_log(), |start| store.read_log_from(start)))
    }
}

fn write_logged(output: &mut Output, bytes: &mut Vec<u8>, logged: Logged) {
    bytes.extend_from_slice(logged.transaction.as_bytes());
    output.write_object(|output| {
        output.begin_member("position").write_plain(logged.position);
        output.write_identity_members(&logged.transaction.identity());
        output.begin_member("writes").write_array(|output| {
            for (_, outcome) in logged.writes() {
                output.begin_item().write_plain(outcome.name());
            }
        });
        output.begin_member("endOffset").write_plain(bytes.len());
    });
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ChangeQuery {
    #[serde(default)]
    tables: Vec<String>,
    prefix: Option<Key>,
    start: Option<String>,
    cursor: Option<String>,
    pub follow: bool,
    with_view: bool,
}

impl ChangeQuery {
    pub fn open_feed(&self, store: &Store) -> Result<(Option<View>, ChangeFeed)> {
        let mut query = self.tables.iter().fold(store.changes(), |query, name| query.table(name));
        if let Some(Key(prefix)) = &self.prefix {
            query = query.prefix(prefix);
        }
        if self.with_view {
            let (view, feed) = query.subscribe_with_view()?;
            return Ok((Some(view), feed));
        }
        if let Some(name) = &self.cursor
            && let Some(feed) = query.resume_cursor(name)?
        {
            return Ok((None, feed));
        }
        let feed = match self.start.as_deref() {
            None => query.subscribe()?,
            Some("oldest") => query.read_retained()?,
            Some(text) => {
                query.read_from(text.parse::<ChangePosition>().map_err(Failure::invalid)?)?
            }
        };
        Ok((None, feed))
    }
}

pub fn serve_changes(
    endpoint: &mut Endpoint,
    mut feed: ChangeFeed,
    follows: bool,
    unit: Versions,
) -> Result<()> {
    let write_item = |output: &mut Output, _: &mut Vec<u8>, batch| write_batch(output, &batch);
    let receive = |timeout| {
        let batch = feed.recv_timeout(timeout)?;
        for change in batch.iter().flat_map(|batch| &batch.changes) {
            load_values(&change.old)?;
            load_values(&change.new)?;
        }
        Ok(batch)
    };
    serve_pages(endpoint, follows, unit, receive, write_item)
}

fn write_batch(output: &mut Output, batch: &ChangeBatch) {
    output.write_object(|output| {
        output.begin_member("position").write_plain(batch.position);
        if let Some(identity) = &batch.identity {
            output.write_identity_members(identity);
        }
        output.begin_member("endsTransaction").write_plain(batch.ends_transaction);
        output.begin_member("changes").write_array(|output| {
            for change in &batch.changes {
                output.begin_item().write_object(|output| {
                    output.begin_member("table").write_plain(change.table());
                    output.begin_member("key").write_key(change.key());
                    output.begin_member("forget").write_plain(change.is_forget);
                    for (name, record) in [("old", &change.old), ("new", &change.new)] {
                        output.begin_member(name);
                        output.write_object(|output| output.write_entry_members(record));
                    }
                });
            }
        });
    });
}
