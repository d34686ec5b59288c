//! Reconciling the program's hooks with those that the store has rows for.

use applyonce_engine::{Cursor, KeyRange, Rows};

use super::{BATCH_ROWS, Backfiller, visit_batch};
use crate::error::{Error, Result};
use crate::hook::{Hook, HookCatalog, HookState, RegisteredHook, build_reported_key};
use crate::storage::{Keyspace, keys};

impl Backfiller<'_> {
    /// Registers a builder's hooks, and runs their backfills. A program that lacks one of the
    /// store's hooks changes nothing, and cannot write.
    pub fn install_hooks(&mut self, hooks: Vec<Hook>, retired: Vec<Box<str>>) -> Result<()> {
        let catalog = HookCatalog::load(self.commit_log.rows())?;
        let registry = &mut self.runner.registry;
        for hook in hooks {
            registry.register(hook);
        }
        registry.retired = retired;
        registry.refresh(&catalog);
        while !self.reconcile_hooks()? {}
        Ok(())
    }

    /// Registers `hook`, and returns the one that it replaces.
    pub fn register_hook(&mut self, hook: Hook) -> Result<Option<Hook>> {
        let catalog = HookCatalog::load(self.commit_log.rows())?;
        if let Some(&version) = catalog.versions().get(&hook.name)
            && version > hook.version
        {
            return Err(Error::MissingHook { hook: hook.name, version });
        }
        let registry = &mut self.runner.registry;
        registry.retired.retain(|name| *name != hook.name);
        let replaced = registry.register(hook);
        registry.refresh(&catalog);
        Ok(replaced)
    }

    /// Undoes the registration of the hook called `name`, unless it is active.
    pub fn restore_hook(&mut self, name: &str, replaced: Option<Hook>) {
        let registry = &mut self.runner.registry;
        if !registry.is_active(name) {
            registry.unregister(name);
            let restored = replaced.map(|hook| RegisteredHook { hook, state: HookState::Inactive });
            registry.hooks.extend(restored);
        }
    }

    /// Stops the running backfill, if there is one, which orphans its rows.
    pub fn cancel_backfill(&mut self) -> Result<()> {
        let registry = &mut self.runner.registry;
        for registered in &mut registry.hooks {
            if matches!(registered.state, HookState::Backfilling(_)) {
                registered.state = HookState::Inactive;
            }
        }
        self.orphans.restart();
        registry.refresh(&HookCatalog::load(self.commit_log.rows())?);
        Ok(())
    }

    /// Removes a hook from the catalog, which orphans its rows. Returns whether it was there.
    pub fn retire_hook(&mut self, name: &str) -> Result<bool> {
        let mut catalog = HookCatalog::load(self.commit_log.rows())?;
        let is_listed = catalog.remove(name);
        if is_listed {
            self.save_hooks(&catalog)?;
            self.orphans.restart();
        }
        Ok(is_listed)
    }

    /// Drops the function of a hook whose retirement is durable.
    pub fn unregister_hook(&mut self, name: &str) {
        self.runner.registry.unregister(name);
    }

    /// Does one batch of the work that the registered hooks need: retiring, deleting old rows, and
    /// backfilling. Returns whether none is left, or a hook is missing so that none can be done.
    pub fn reconcile_hooks(&mut self) -> Result<bool> {
        let mut catalog = HookCatalog::load(self.commit_log.rows())?;
        if self.runner.registry.find_unprovided(&catalog).is_some() {
            return Ok(true);
        }
        self.unlist_outdated_hooks(&mut catalog)?;
        if !self.delete_orphans_in(Keyspace::HookRows)? {
            return Ok(false);
        }
        let registry = &mut self.runner.registry;
        // Hooks are backfilled in order, so a running backfill comes before the pending ones.
        for (hook_index, registered) in registry.hooks.iter_mut().enumerate() {
            match &registered.state {
                HookState::Active | HookState::Inactive => continue,
                HookState::Pending => {
                    registered.state = HookState::Backfilling(Vec::new());
                    registry.refresh(&catalog);
                }
                HookState::Backfilling(backfill_from) => {
                    let hook = registered.hook.clone();
                    let backfill_from = backfill_from.clone();
                    if let Some(resume_from) = self.backfill_batch(&hook, &backfill_from)? {
                        self.runner.registry.hooks[hook_index].state =
                            HookState::Backfilling(resume_from);
                    } else {
                        catalog.insert(&hook);
                        self.save_hooks(&catalog)?;
                    }
                }
            }
            return Ok(false);
        }
        Ok(true)
    }

    /// Removes from the catalog the hooks that are retired, or whose rows a pending hook replaces.
    fn unlist_outdated_hooks(&mut self, catalog: &mut HookCatalog) -> Result<()> {
        let registry = &self.runner.registry;
        let pending = registry.hooks.iter().filter(|hook| hook.state == HookState::Pending);
        let mut is_changed = false;
        for name in pending.map(|registered| &registered.hook.name).chain(&registry.retired) {
            is_changed |= catalog.remove(name);
        }
        if is_changed {
            self.save_hooks(catalog)?;
            self.orphans.restart();
        }
        Ok(())
    }

    fn save_hooks(&mut self, catalog: &HookCatalog) -> Result<()> {
        self.commit_log.commit_rows(|journal| catalog.save(journal))?;
        self.runner.registry.refresh(catalog);
        Ok(())
    }

    /// Calls `hook` for a batch of records, except those that commits have already reported to it.
    /// Returns the row key to resume from, or `None` if no table was left.
    fn backfill_batch(&mut self, hook: &Hook, backfill_from: &[u8]) -> Result<Option<Vec<u8>>> {
        let _span = tracing::info_span!("backfill", hook = &*hook.name).entered();
        let tables = hook.list_record_ranges().into_iter();
        let mut unread = tables.map(|table| table.at_least(backfill_from));
        let Some(mut range) = unread.find(|range| !range.is_empty()) else { return Ok(None) };
        let reported = list_reported_records(self.commit_log.rows(), &range)?;
        if let Some(last) = reported.get(BATCH_ROWS - 1) {
            range = range.at_most(last);
        }
        self.commit_log.commit_rows(|journal| {
            let resume_from = visit_batch(journal, range.clone(), |journal, key, row| {
                if reported.binary_search_by(|reported| (**reported).cmp(key)).is_ok() {
                    return Ok(());
                }
                let record = self.runner.decode_record(&journal.buffer, key, row)?;
                self.runner.backfill_record(hook, &record, journal)
            })?;
            let resume_from = resume_from.or(range.end).unwrap_or_default();
            for record_key in reported.iter().take_while(|key| **key < resume_from) {
                journal.set(&build_reported_key(record_key), None)?;
            }
            Ok(Some(resume_from))
        })
    }
}

/// The first batch of row keys in `records` that commits have reported ahead of the backfill.
fn list_reported_records(rows: &impl Rows, records: &KeyRange) -> Result<Vec<Vec<u8>>> {
    let mut cursor = Cursor::forward(KeyRange {
        start: build_reported_key(&records.start).to_vec(),
        end: records.end.as_ref().map(|end| build_reported_key(end).to_vec()),
    });
    let mut reported = Vec::new();
    while reported.len() < BATCH_ROWS
        && let Some((key, _)) = cursor.next(rows)?
    {
        reported.push(keys::get_suffix(key).to_vec());
    }
    Ok(reported)
}
