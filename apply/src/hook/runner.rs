//! Passing each change of visible state to the indexes and hooks, and running the checks that they
//! defer to the end of a transaction.

use std::panic;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use applyonce_audit::Version;
use applyonce_engine::Rows;

use super::capture::ChangeRecorder;
use super::catalog::HookCatalog;
use super::change::{Cause, Change};
use super::definition::Hook;
use super::registry::{HookRegistry, HookState, build_reported_key};
use super::rows::{EndCheck, HookRows};
use super::usage::UsageCounter;
use crate::error::{BoxError, Error, Result};
use crate::index::{IndexCatalog, IndexUpdater};
use crate::record::{HookTime, LocalNode, Record, check_value_reads};
use crate::storage::{Journal, Keyspace, Meta};

/// Everything that derives rows from changes to records.
pub struct HookRunner {
    pub registry: HookRegistry,
    pub recorder: ChangeRecorder,
    pub usage: UsageCounter,
    indexes: IndexUpdater,
    caller: HookCaller,
    /// A record that has expired by this version holds no unique value, even if its entry is left.
    pub expiry_version: Version,
}

impl HookRunner {
    pub fn new(node: Arc<LocalNode>, usage: UsageCounter) -> Self {
        Self {
            registry: HookRegistry::default(),
            recorder: ChangeRecorder::default(),
            usage,
            indexes: IndexUpdater::default(),
            caller: HookCaller { node, end_checks: Vec::new() },
            expiry_version: Version(0),
        }
    }

    /// Reads the catalogs of hooks and indexes, and the captured tables, again.
    pub fn reload(&mut self, rows: &impl Rows) -> Result<()> {
        self.registry.refresh(&HookCatalog::load(rows)?);
        self.set_indexes(IndexCatalog::load(rows)?);
        self.recorder.reload(rows)?;
        Ok(())
    }

    pub fn indexes(&self) -> &IndexUpdater {
        &self.indexes
    }

    pub fn set_indexes(&mut self, catalog: IndexCatalog) {
        self.indexes = IndexUpdater::new(catalog);
    }

    /// Whether [`run_hooks`](Self::run_hooks) needs the changes of an install.
    pub fn observes_any(&self) -> bool {
        self.registry.observes_any() || !self.indexes.is_empty() || !self.usage.budgets().is_empty()
    }

    /// Whether [`run_hooks`](Self::run_hooks) needs the changes of the table of `record_key`. If
    /// not, a write that replaces a record need not read it.
    pub fn observes(&self, record_key: &[u8]) -> bool {
        self.registry.observes(record_key)
            || !self.indexes.get_indexes(record_key).is_empty()
            || self.recorder.captures(record_key)
            || self.usage.has_budget(record_key)
    }

    /// Updates the indexes and calls the hooks of the record's table, if `change` is a forget or is
    /// visible to a reader.
    pub fn run_hooks(&mut self, change: &Change, journal: &mut Journal) -> Result<()> {
        if change.cause != Cause::Expiry {
            self.usage.count_change(change.new, journal)?;
        }
        if !change.is_forget && change.old.has_same_visible_state(change.new) {
            return Ok(());
        }
        let local_now = change.is_local().then_some(self.expiry_version);
        self.indexes.update_entries(change.old, change.new, local_now, journal)?;
        self.recorder.record_change(change, journal)?;
        for registered in &self.registry.hooks {
            let hook = &registered.hook;
            if !registered.is_called() || !hook.observes_table(change.new.table()) {
                continue;
            }
            if let HookState::Backfilling(backfill_from) = &registered.state {
                self.caller.backfill_early(hook, backfill_from, change.old, journal)?;
            }
            self.caller.call_hook(hook, change, journal)?;
        }
        Ok(())
    }

    /// Runs the unique checks, and those that hooks have deferred.
    pub fn run_end_checks(&mut self, journal: &mut Journal) -> Result<()> {
        let rows = &journal.buffer;
        let node = &self.caller.node;
        self.indexes.check_unique(rows, |table, key| {
            Record::read(rows, node, table, key, &self.expiry_version)
        })?;
        self.caller.run_end_checks(0, journal)?;
        check_value_reads()
    }

    /// Drops the checks of a transaction that has failed.
    pub fn clear_end_checks(&mut self) {
        self.indexes.clear_checks();
        self.caller.end_checks.clear();
    }

    /// Runs the hooks and their checks for a change that is part of no transaction.
    pub fn run_for_single_change(&mut self, change: &Change, journal: &mut Journal) -> Result<()> {
        self.clear_end_checks();
        self.recorder.begin_transaction(None);
        self.run_hooks(change, journal)?;
        self.run_end_checks(journal)
    }

    /// The record in a stored row, as hooks and indexes see it.
    pub fn decode_record(&self, rows: &impl Rows, record_key: &[u8], row: &[u8]) -> Result<Record> {
        Record::new(&self.caller.node, record_key, Some(row.to_vec()), &HookTime(rows))
    }

    /// Reports `record` to `hook` alone, as if it had just been created.
    pub fn backfill_record(
        &mut self,
        hook: &Hook,
        record: &Record,
        journal: &mut Journal,
    ) -> Result<()> {
        self.caller.backfill_record(hook, record, journal)
    }
}

struct HookCaller {
    node: Arc<LocalNode>,
    /// The checks that hooks have deferred in the current transaction.
    end_checks: Vec<EndCheck>,
}

impl HookCaller {
    fn call_hook(&mut self, hook: &Hook, change: &Change, journal: &mut Journal) -> Result<()> {
        let cause = change.cause;
        let mut rows = HookRows::new(&hook.name, &self.node, cause, journal, &mut self.end_checks);
        call_host(&hook.name, cause, || (hook.function)(change, &mut rows))
    }

    /// Runs the checks after the first `kept_count`.
    fn run_end_checks(&mut self, kept_count: usize, journal: &mut Journal) -> Result<()> {
        if self.end_checks.len() == kept_count {
            return Ok(());
        }
        for EndCheck { hook, cause, check } in self.end_checks.split_off(kept_count) {
            let rows = HookRows::new(&hook, &self.node, cause, journal, &mut self.end_checks);
            call_host(&hook, cause, || check(&rows))?;
        }
        Ok(())
    }

    fn backfill_record(&mut self, hook: &Hook, new: &Record, journal: &mut Journal) -> Result<()> {
        if !new.exists() {
            return Ok(());
        }
        let record_key = Keyspace::Records.build_key(new.table(), new.key());
        let old = &Record::new(&self.node, &record_key, None, &HookTime(&journal.buffer))?;
        let kept_count = self.end_checks.len();
        let change = Change { old, new, is_forget: false, cause: Cause::Backfill };
        self.call_hook(hook, &change, journal)?;
        self.run_end_checks(kept_count, journal)
    }

    /// Backfills `old` now, if the backfill has not reached it. The hook then misses no change or
    /// forget, which matters if it has copied from this record while it handled another.
    fn backfill_early(
        &mut self,
        hook: &Hook,
        backfill_from: &[u8],
        old: &Record,
        journal: &mut Journal,
    ) -> Result<()> {
        let record_key = Keyspace::Records.build_key(old.table(), old.key());
        let reported_key = build_reported_key(&record_key);
        if *record_key < *backfill_from || journal.buffer.get(&reported_key)?.is_some() {
            return Ok(());
        }
        journal.set(&reported_key, Some(&[]))?;
        self.backfill_record(hook, old, journal)
    }
}

fn call_host(hook: &str, cause: Cause, call: impl FnOnce() -> Result<(), BoxError>) -> Result<()> {
    // A panic's message may quote a payload, so it stays out of the error.
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    let Err(error) = result.unwrap_or_else(|_| Err("it panicked".into())) else { return Ok(()) };
    // A transient store error that the hook propagates is not a veto.
    let is_transient = error.downcast_ref::<Error>().is_some_and(Error::is_retryable);
    let is_veto = cause == Cause::Local && !is_transient;
    Err(Error::Hook { hook: hook.into(), cause: error.into(), is_veto })
}
