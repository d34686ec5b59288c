//! Applies the slot's transactions through an ordered source.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use applyonce::{Source, Store, Version};
use pg_walstream::{
    LogicalReplicationMessage as Message, LogicalReplicationParser, Lsn, parse_keepalive_message,
};

use crate::changes::{ChangeStatus, TransactionBuilder};
use crate::commit::Commit;
use crate::error::{Error, Result};
use crate::log_line;
use crate::server::Server;
use crate::state::{SLOT_ORIGIN, State, get_resume_lsn};
use crate::table::Table;

/// A status update confirms the durable LSN, and is also the follower's heartbeat.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);
/// The slot sends nothing when a table is altered, added or removed, so the catalog is polled.
const CATALOG_POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A receiver that blocks on its socket is woken for each message, which costs CPU on both sides.
/// So after draining the socket the follower sleeps this long, and then reads a batch.
const BATCH_DELAY: Duration = Duration::from_millis(1);
/// The longest wait for input, after which the follower reads again and checks its deadlines.
const INPUT_TIMEOUT: Duration = Duration::from_millis(20);
/// The header before a `pgoutput` message: a tag, two LSNs and a timestamp.
const DATA_HEADER_BYTES: usize = 25;

/// Why a session ended without an error.
pub enum SessionEnd {
    StopLsnReached,
    TablesChanged,
}

/// Applies the slot's transactions until a table changes, or all below `stop_lsn` are durable.
pub fn follow_slot(
    store: &Store,
    mut server: Server<'_>,
    mut state: State,
    stop_lsn: Option<u64>,
) -> Result<SessionEnd> {
    let resume_lsn = get_resume_lsn(store)?;
    server.start_replication(resume_lsn)?;
    log_line(&format!("following from {}", Lsn::new(resume_lsn)));

    let mut applier = Applier::new(store, &state)?;
    let mut parser = LogicalReplicationParser::with_protocol_version(1);
    let mut status_deadline = Instant::now();
    let mut catalog_deadline = Instant::now();
    // A catalog is checked for rewritten tables once the store has reached its LSN.
    let mut pending_catalog = Some(server.read_catalog()?);
    let mut file_nodes = state.file_nodes.clone();
    let mut sent_lsn = resume_lsn;
    let mut has_received = false;
    let outdated_table = loop {
        let now = Instant::now();
        if now >= status_deadline {
            let durable_lsn = applier.flush_to(sent_lsn)?;
            server.confirm_lsn(durable_lsn)?;
            let catalog = pending_catalog.take_if(|catalog| durable_lsn >= catalog.flush_lsn);
            if let Some(catalog) = catalog
                && let Some(name) =
                    State::find_rewritten_table(store, &mut server, &catalog, &mut file_nodes)?
            {
                break name;
            }
            if pending_catalog.is_none() && stop_lsn.is_some_and(|lsn| durable_lsn >= lsn) {
                return Ok(SessionEnd::StopLsnReached);
            }
            status_deadline = Instant::now() + STATUS_INTERVAL;
        }
        if now >= catalog_deadline {
            let watermark = applier.source.flush()?;
            let catalog = server.read_catalog()?;
            if catalog.tables != state.tables {
                return Ok(SessionEnd::TablesChanged);
            }
            pending_catalog.get_or_insert(catalog);
            // The source cannot do this: it does not know that copies have higher versions.
            store.advance_horizon(Version(watermark.0))?;
            catalog_deadline = Instant::now() + CATALOG_POLL_INTERVAL;
        }

        let connection = &mut server.replication_connection;
        let Some(data) = connection.try_read_message().map_err(Error::from_stream_error)? else {
            // A read can end inside a message although the socket has more.
            if !connection.wait_for_input(Duration::ZERO) {
                if has_received {
                    std::thread::sleep(BATCH_DELAY);
                }
                has_received = false;
                connection.wait_for_input(INPUT_TIMEOUT);
            }
            continue;
        };
        has_received = true;
        if data.starts_with(b"k") {
            sent_lsn = parse_keepalive_message(&data).map_err(Error::InvalidMessage)?.wal_end;
            continue;
        }
        let body = data.get(DATA_HEADER_BYTES..).unwrap_or_default();
        let parsed = parser.parse_wal_message(body).map_err(Error::InvalidMessage)?;
        if let Some(name) = applier.handle_message(parsed.message)? {
            break name;
        }
    };
    applier.source.flush()?;
    state.copy_lsns.remove(&outdated_table);
    state.save(store)?;
    Ok(SessionEnd::TablesChanged)
}

/// Applies `pgoutput` messages to the store.
struct Applier<'a> {
    store: &'a Store,
    source: Source,
    state: &'a State,
    /// The copied tables for which the slot has sent a Relation message, by OID.
    relations: HashMap<u32, Relation<'a>>,
    /// The transaction between its Begin and Commit messages.
    builder: Option<TransactionBuilder>,
}

struct Relation<'a> {
    table: &'a Table,
    copy_lsn: u64,
    matches_catalog: bool,
}

impl<'a> Applier<'a> {
    fn new(store: &'a Store, state: &'a State) -> Result<Self> {
        let source = store.source(SLOT_ORIGIN)?.without_horizon();
        Ok(Self { store, source, state, relations: HashMap::new(), builder: None })
    }

    /// Returns the name of a table that must be copied again before `message` can be processed.
    fn handle_message(&mut self, message: Message) -> Result<Option<String>> {
        match message {
            Message::Begin { final_lsn, xid, timestamp, .. } => {
                let commit = Commit::new(final_lsn, timestamp);
                self.builder = Some(TransactionBuilder::new(commit, xid, self.store.limits()));
            }
            Message::Commit { .. } => {
                let builder =
                    self.builder.take().ok_or(Error::Malformed("stream: Commit without Begin"))?;
                builder.submit_to(&mut self.source)?;
            }
            Message::Relation { relation_id, replica_identity, columns, .. } => {
                let State { tables, copy_lsns, .. } = self.state;
                if let Some(table) = tables.values().find(|table| table.id == relation_id) {
                    let copy_lsn = *copy_lsns
                        .get(&table.name)
                        .ok_or(Error::Malformed("follower state: a table has no copy LSN"))?;
                    let matches_catalog = table.matches_relation(replica_identity, &columns);
                    let relation = Relation { table, copy_lsn, matches_catalog };
                    self.relations.insert(relation_id, relation);
                }
            }
            Message::Insert { relation_id, tuple } => {
                return self
                    .add_change(relation_id, |builder, table| builder.add_insert(table, &tuple));
            }
            Message::Update { relation_id, old_tuple, new_tuple, .. } => {
                return self.add_change(relation_id, |builder, table| {
                    builder.add_update(table, old_tuple.as_ref(), &new_tuple)
                });
            }
            Message::Delete { relation_id, old_tuple, .. } => {
                return self.add_change(relation_id, |builder, table| {
                    builder.add_delete(table, &old_tuple)
                });
            }
            Message::Truncate { relation_ids, .. } => {
                for relation_id in relation_ids {
                    let outdated =
                        self.add_change(relation_id, TransactionBuilder::add_truncate)?;
                    if outdated.is_some() {
                        return Ok(outdated);
                    }
                }
            }
            Message::Type { .. } | Message::Origin { .. } => {}
            _ => return Err(Error::Malformed("stream: unexpected message type")),
        }
        Ok(None)
    }

    /// Skips a change that the table's copy includes, or that its first copy will include.
    fn add_change(
        &mut self,
        relation_id: u32,
        add: impl FnOnce(&mut TransactionBuilder, &Table) -> Result<ChangeStatus>,
    ) -> Result<Option<String>> {
        let builder =
            self.builder.as_mut().ok_or(Error::Malformed("stream: change without Begin"))?;
        let Some(relation) = self.relations.get(&relation_id) else { return Ok(None) };
        if builder.commit_lsn < relation.copy_lsn {
            return Ok(None);
        }
        if relation.matches_catalog && add(builder, relation.table)? == ChangeStatus::Added {
            return Ok(None);
        }
        Ok(Some(relation.table.name.clone()))
    }

    /// Returns the LSN below which every commit is durable, which is at least `sent_lsn`.
    fn flush_to(&mut self, sent_lsn: u64) -> Result<u64> {
        // An empty transaction covers WAL without published changes, so the server can recycle it.
        if self.source.flush()?.next().0 < sent_lsn {
            self.source.submit_with(sent_lsn - 1, |_| Ok(()))?;
        }
        Ok(self.source.flush()?.next().0)
    }
}
