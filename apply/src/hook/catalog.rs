//! The stored list of the hooks whose rows are complete.

use std::collections::{BTreeMap, BTreeSet};

use applyonce_engine::{KeyRange, Rows};
use serde::{Deserialize, Serialize};

use super::definition::Hook;
use crate::error::Result;
use crate::index::IndexCatalog;
use crate::storage::{HookVersions, Journal, Keyspace, Meta};

/// The tables of each hook that is limited to some.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct HookTables(BTreeMap<Box<str>, BTreeSet<Box<str>>>);

impl Meta for HookTables {
    const NAME: &str = "hook tables";
}

pub struct HookCatalog {
    versions: HookVersions,
    tables: HookTables,
}

impl HookCatalog {
    pub fn load(rows: &impl Rows) -> Result<Self> {
        Ok(Self { versions: HookVersions::load(rows)?, tables: HookTables::load(rows)? })
    }

    pub fn save(&self, journal: &mut Journal) -> Result<()> {
        journal.save(&self.versions)?;
        if HookTables::load(&journal.buffer)? != self.tables {
            journal.save(&self.tables)?;
        }
        Ok(())
    }

    pub fn versions(&self) -> &BTreeMap<Box<str>, u32> {
        &self.versions.0
    }

    /// Whether the stored rows were built by `hook`'s version, for its tables.
    pub fn matches(&self, hook: &Hook) -> bool {
        self.versions.0.get(&hook.name) == Some(&hook.version)
            && self.tables.0.get(&hook.name) == hook.tables.as_ref()
    }

    pub fn insert(&mut self, hook: &Hook) {
        self.remove(&hook.name);
        self.versions.0.insert(hook.name.clone(), hook.version);
        self.tables.0.extend(hook.tables.clone().map(|tables| (hook.name.clone(), tables)));
    }

    /// Returns whether the catalog had the hook.
    pub fn remove(&mut self, name: &str) -> bool {
        self.tables.0.remove(name);
        self.versions.0.remove(name).is_some()
    }
}

/// The ranges of `keyspace` that are in use, in order. Hook rows and index entries outside them are
/// *orphaned*: no forget would delete them.
pub fn list_live_ranges(rows: &impl Rows, keyspace: Keyspace) -> Result<Vec<KeyRange>> {
    Ok(match keyspace {
        Keyspace::HookRows => {
            HookVersions::load(rows)?.0.keys().map(|name| keyspace.name_range(name)).collect()
        }
        Keyspace::IndexEntries => {
            IndexCatalog::load(rows)?.indexes.iter().map(|index| index.build_range(&[])).collect()
        }
        _ => vec![keyspace.full_range()],
    })
}
