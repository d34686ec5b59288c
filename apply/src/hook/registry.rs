//! The hooks that this program provides, and how each relates to the store's rows.

use applyonce_engine::KeyRange;
use foldhash::HashSet;

use super::catalog::HookCatalog;
use super::definition::Hook;
use crate::error::Error;
use crate::storage::{Key, Keyspace, keys};

#[derive(PartialEq, Eq)]
pub enum HookState {
    /// It waits for its backfill.
    Pending,
    /// Its backfill has reached this row key. The store does not list it yet, so after a crash its
    /// rows are orphaned and the backfill starts again.
    Backfilling(Vec<u8>),
    /// The store lists it.
    Active,
    /// It has been retired, or its backfill has failed. It is active again if a failed sync rolls
    /// that back.
    Inactive,
}

pub struct RegisteredHook {
    pub hook: Hook,
    pub state: HookState,
}

impl RegisteredHook {
    pub fn is_called(&self) -> bool {
        matches!(self.state, HookState::Active | HookState::Backfilling(_))
    }
}

#[derive(Default)]
pub struct HookRegistry {
    pub hooks: Vec<RegisteredHook>,
    /// The hooks that the builder retires, until the store no longer lists them.
    pub retired: Vec<Box<str>>,
    /// Why this program may not write, if the store lists a hook that is not active.
    missing: Option<Error>,
    observes_all_tables: bool,
    /// The row key prefixes of the tables that the other hooks observe.
    observed_tables: HashSet<Key>,
}

impl HookRegistry {
    /// Adds `hook` as pending, and returns the one that it replaces.
    pub fn register(&mut self, hook: Hook) -> Option<Hook> {
        let replaced = self.unregister(&hook.name);
        self.hooks.push(RegisteredHook { hook, state: HookState::Pending });
        replaced
    }

    pub fn unregister(&mut self, name: &str) -> Option<Hook> {
        let position = self.hooks.iter().position(|registered| *registered.hook.name == *name)?;
        Some(self.hooks.remove(position).hook)
    }

    pub fn find(&self, name: &str) -> Option<&RegisteredHook> {
        self.hooks.iter().find(|registered| *registered.hook.name == *name)
    }

    pub fn is_active(&self, name: &str) -> bool {
        self.find(name).is_some_and(|registered| registered.state == HookState::Active)
    }

    /// Derives the states from `catalog`. It must follow each change to that, or to `hooks`.
    pub fn refresh(&mut self, catalog: &HookCatalog) {
        self.observes_all_tables = false;
        self.observed_tables.clear();
        for registered in &mut self.hooks {
            if catalog.matches(&registered.hook) {
                registered.state = HookState::Active;
            } else if registered.state == HookState::Active {
                registered.state = HookState::Inactive;
            }
            if registered.is_called() {
                self.observes_all_tables |= registered.hook.tables.is_none();
                for table in registered.hook.tables.iter().flatten() {
                    self.observed_tables.insert(Keyspace::Records.build_key(table, &[]));
                }
            }
        }
        self.missing = self
            .find_unprovided(catalog)
            .or_else(|| find_listed_hook(catalog, |name, _| !self.is_active(name)));
    }

    /// The error for the first listed hook that the program neither retires nor provides in the
    /// same or a higher version.
    pub fn find_unprovided(&self, catalog: &HookCatalog) -> Option<Error> {
        find_listed_hook(catalog, |name, version| {
            let is_provided = self.find(name).is_some_and(|found| found.hook.version >= version);
            !is_provided && !self.retired.iter().any(|retired| **retired == *name)
        })
    }

    pub fn get_missing_hook(&self) -> Option<&Error> {
        self.missing.as_ref()
    }

    pub fn observes_any(&self) -> bool {
        self.observes_all_tables || !self.observed_tables.is_empty()
    }

    pub fn observes(&self, record_key: &[u8]) -> bool {
        self.observes_all_tables
            || !self.observed_tables.is_empty()
                && self.observed_tables.contains(keys::get_table_tombstone_key(record_key))
    }

    /// The rows of the running backfill, which are not orphaned although no catalog lists them.
    pub fn list_backfill_ranges(&self) -> Vec<KeyRange> {
        let is_backfilling =
            |hook: &&RegisteredHook| matches!(hook.state, HookState::Backfilling(_));
        let Some(registered) = self.hooks.iter().find(is_backfilling) else { return Vec::new() };
        vec![
            KeyRange::prefix(&build_reported_key(&[])),
            Keyspace::HookRows.name_range(&registered.hook.name),
        ]
    }
}

fn find_listed_hook(catalog: &HookCatalog, is_match: impl Fn(&str, u32) -> bool) -> Option<Error> {
    let (name, version) =
        catalog.versions().iter().find(|(name, version)| is_match(name, **version))?;
    Some(Error::MissingHook { hook: name.clone(), version: *version })
}

/// The key of the row that says that a commit has reported `record_key` to the hook ahead of its
/// backfill. It is under the empty name, which no hook has. One hook is backfilled at a time.
pub fn build_reported_key(record_key: &[u8]) -> Key {
    Keyspace::HookRows.build_key("", record_key)
}
