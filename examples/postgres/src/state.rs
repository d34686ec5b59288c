//! The follower's persistent state, which is host metadata of the store.

use std::collections::BTreeMap;

use applyonce::{Import, LogKey, Receipts, Store};
use pg_walstream::Lsn;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::log_line;
use crate::server::Server;
use crate::table::{Catalog, Tables};

/// The origin of the slot's transactions. A log key is the LSN at which a commit record starts, so
/// a store whose watermark is W resumes at, and confirms, W + 1.
pub const SLOT_ORIGIN: &str = "postgres";
/// The origin of copied rows. A copy is ahead of the slot, so it needs separate receipts.
pub const COPY_ORIGIN: &str = "postgres copy";

/// Stored as JSON, so the serialized field names are fixed and a new field needs a default.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// [`Server::identity`].
    upstream: String,
    has_slot: bool,
    /// Every table of which the store may hold rows.
    pub tables: Tables,
    /// For each table whose copy is complete and valid, the first LSN that the copy excludes.
    #[serde(rename = "copied_at")]
    pub copy_lsns: BTreeMap<String, u64>,
    /// Each table's `relfilenode` before its copy.
    #[serde(rename = "files")]
    pub file_nodes: BTreeMap<String, u32>,
    /// Set once the store is known to hold changes that the server lacks. Only `--recopy` clears it.
    #[serde(default)]
    has_diverged: bool,
    /// [`Server::read_start_time`] when the copies were last checked against the server.
    #[serde(default)]
    pub server_start_time: Option<String>,
}

impl State {
    /// Loads the state and checks that the slot continues it. Creates the slot for a new store.
    pub fn attach_slot(store: &Store, server: &mut Server) -> Result<Self> {
        let mut state = match Self::load(store, server)? {
            Some(state) if state.is_bound() || state.upstream == server.identity => state,
            _ if server.read_slot_lsn()?.is_none() => Self::reset(store, server)?,
            _ => {
                return Err(server.reject_slot(
                    "exists, and is not this store's; choose another with --slot, or replace it \
                     with --recopy",
                ));
            }
        };
        if state.upstream != server.identity {
            let requested = server.identity.clone();
            return Err(Error::UpstreamMismatch { stored: state.upstream, requested });
        }
        if state.has_diverged {
            return Err(Error::Diverged);
        }
        if !state.has_slot {
            log_line("creating the slot, once the server's running transactions have ended");
            let start_lsn = server.recreate_slot()?;
            state.has_slot = true;
            let receipts = build_receipts(SLOT_ORIGIN, start_lsn.saturating_sub(1));
            state.finish_import(store.import(SLOT_ORIGIN)?, &receipts)?;
        }
        server.check_slot(get_resume_lsn(store)?)?;
        Ok(state)
    }

    /// Whether a change of upstream requires `--recopy`.
    fn is_bound(&self) -> bool {
        self.has_slot || !self.tables.is_empty()
    }

    /// Invalidates the slot and every copy. The slot's name is saved before the slot is created, so
    /// that a follower killed in between recognizes the slot as its own.
    pub fn reset(store: &Store, server: &Server) -> Result<Self> {
        let tables = Self::load(store, server)?.unwrap_or_default().tables;
        let state = Self { upstream: server.identity.clone(), tables, ..Self::default() };
        state.save(store)?;
        Ok(state)
    }

    /// Fails if the store is ahead of the server: the server's next writes would lose to the
    /// store's, or be skipped as duplicates.
    fn load(store: &Store, server: &Server) -> Result<Option<Self>> {
        let view = store.view();
        let mut store_lsn = view.highest_version()?.0;
        let receipts = view.receipts()?;
        let Some(json) = view.metadata(SLOT_ORIGIN)? else {
            let is_empty = store_lsn == 0 && receipts.is_empty();
            return if is_empty { Ok(None) } else { Err(Error::ForeignStore) };
        };
        drop(view);
        let mut state: Self = serde_json::from_slice(&json)
            .map_err(|_| Error::Malformed("metadata \"postgres\" in the store"))?;

        for (origin, log_keys) in receipts.iter() {
            if [SLOT_ORIGIN, COPY_ORIGIN].contains(&&**origin) {
                store_lsn = store_lsn.max(log_keys.end().0);
            }
        }
        if store_lsn <= server.flush_lsn {
            return Ok(Some(state));
        }
        // The LSN of another server, such as one named by mistake, says nothing about this store.
        if state.upstream == server.identity {
            state.mark_diverged(store)?;
        }
        Err(Error::StoreAhead {
            store_lsn: Lsn::new(store_lsn),
            server_lsn: Lsn::new(server.flush_lsn),
        })
    }

    /// Makes every later start fail with [`Error::Diverged`], until one with `--recopy`.
    pub fn mark_diverged(&mut self, store: &Store) -> Result {
        self.has_diverged = true;
        self.save(store)
    }

    /// Finds a table whose `relfilenode` changed other than by a truncate. The store must have
    /// applied every commit below `catalog.flush_lsn`. It updates `verified_file_nodes` for truncates.
    pub fn find_rewritten_table(
        store: &Store,
        server: &mut Server,
        catalog: &Catalog,
        verified_file_nodes: &mut BTreeMap<String, u32>,
    ) -> Result<Option<String>> {
        let view = store.view();
        for (table, storage) in catalog.tables.values().zip(catalog.storage.values()) {
            if verified_file_nodes.get(&table.name) == Some(&storage.file_node) {
                continue;
            }
            let truncate_xid = view.metadata(&format_truncate_key(table.id))?;
            if truncate_xid.as_deref() != Some(&storage.xmin.to_le_bytes()) {
                return Ok(Some(table.name.clone()));
            }
            // Without a TOAST table, the catalog does not show whether the truncating transaction
            // also wrote rows while the table was unlogged.
            if !table.has_toast_table() && server.may_have_rows_of(table, storage.xmin)? {
                return Ok(Some(table.name.clone()));
            }
            verified_file_nodes.insert(table.name.clone(), storage.file_node);
        }
        Ok(None)
    }

    pub fn save(&self, store: &Store) -> Result {
        self.finish_import(store.import(SLOT_ORIGIN)?, &Receipts::default())
    }

    /// Finishes `import`, and saves the state atomically with that.
    pub fn finish_import(&self, mut import: Import, receipts: &Receipts) -> Result {
        let json = serde_json::to_vec(self).map_err(|_| Error::Malformed("follower state"))?;
        import.set_metadata(SLOT_ORIGIN, Some(&json))?;
        Ok(import.finish(receipts)?)
    }
}

/// The LSN below which every commit is durable in the store.
pub fn get_resume_lsn(store: &Store) -> Result<u64> {
    Ok(store.source(SLOT_ORIGIN)?.watermark()?.next().0)
}

/// The metadata key whose value is the xid of the last transaction that truncated `table_id`.
pub fn format_truncate_key(table_id: u32) -> String {
    format!("{SLOT_ORIGIN} truncate {table_id}")
}

/// Receipts for the log keys from 1 to `last_lsn` of `origin`.
pub fn build_receipts(origin: &str, last_lsn: u64) -> Receipts {
    let mut receipts = Receipts::default();
    receipts.insert(origin, LogKey(1)..=LogKey(last_lsn));
    receipts
}
