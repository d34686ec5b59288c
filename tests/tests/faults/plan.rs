//! The fault schedule: which call fails, and how.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, MutexGuard};

/// A call to the file system or the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Create,
    Open,
    Read,
    Size,
    List,
    Write,
    Truncate,
    Sync,
    Rename,
    Remove,
    SyncDirectory,
    EngineOpen,
    EngineWrite,
    EngineSnapshot,
    EngineErase,
}

impl Call {
    fn needs_disk_space(self) -> bool {
        matches!(self, Self::Create | Self::Write | Self::EngineWrite)
    }

    fn is_read_only(self) -> bool {
        matches!(self, Self::Open | Self::Read | Self::Size | Self::List | Self::EngineSnapshot)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// The call fails without effect. A failed sync may drop the unsynced writes.
    Error,
    /// The call takes effect and then fails. A write or an erasure completes only half.
    Partial,
    /// Every call that needs disk space fails, until [`FaultPlan::clear_active_fault`].
    FullDisk,
    /// Every call fails, until [`FaultPlan::clear_active_fault`].
    Outage,
    /// No call succeeds again before the store is reopened.
    Crash,
    /// Prints [`HANGING`], and never returns from this or any other call.
    Hang,
}

pub const FAULTS: [Fault; 5] =
    [Fault::Error, Fault::Partial, Fault::FullDisk, Fault::Outage, Fault::Crash];
pub const HANGING: &str = "hanging";

/// Injects `fault` after `skipped` calls of the kind `call`, or of any kind that changes files if
/// that is `None`.
#[derive(Clone, Copy, Debug)]
pub struct Trigger {
    pub call: Option<Call>,
    pub skipped: usize,
    pub fault: Fault,
}

#[derive(Default)]
pub struct State {
    pub triggers: Vec<Trigger>,
    pub active_fault: Option<Fault>,
    /// While set, calls are not counted and trigger nothing.
    pub is_paused: bool,
    pub calls: BTreeMap<Call, usize>,
    pub fired: Vec<(Call, Fault)>,
    pub failed_calls: usize,
}

/// Shared by a store's file system and engine.
#[derive(Clone, Default)]
pub struct FaultPlan(Arc<Mutex<State>>);

/// An injected failure.
pub struct Failure {
    pub fault: Fault,
    pub error: io::Error,
}

impl FaultPlan {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn arm(&self, call: impl Into<Option<Call>>, skipped: usize, fault: Fault) {
        self.state().triggers.push(Trigger { call: call.into(), skipped, fault });
    }

    pub fn has_crashed(&self) -> bool {
        self.state().active_fault == Some(Fault::Crash)
    }

    /// Ends a full disk or an outage.
    pub fn clear_active_fault(&self) {
        self.state().active_fault.take_if(|fault| *fault != Fault::Crash);
    }

    /// Counts `call`, and returns the failure to inject, if any.
    pub fn admit(&self, call: Call) -> Result<(), Failure> {
        let mut state = self.state();
        let fired = state.fire(call);
        if fired == Some(Fault::Hang) {
            println!("{HANGING}");
            loop {
                std::thread::park();
            }
        }
        state.active_fault =
            state.active_fault.max(fired.filter(|fault| *fault >= Fault::FullDisk));
        let fault = fired.max(state.active_fault);
        let is_unaffected = |fault: &Fault| *fault == Fault::FullDisk && !call.needs_disk_space();
        let Some(fault) = fault.filter(|fault| !is_unaffected(fault)) else { return Ok(()) };
        state.failed_calls += 1;
        let kind = if fault == Fault::FullDisk { ErrorKind::StorageFull } else { ErrorKind::Other };
        Err(Failure { fault, error: io::Error::new(kind, format!("{fault:?} at {call:?}")) })
    }

    /// Runs `work` as one call.
    pub fn run<T, E: From<io::Error>>(
        &self,
        call: Call,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let Err(Failure { fault, error }) = self.admit(call) else { return work() };
        if fault == Fault::Partial {
            work()?;
        }
        Err(error.into())
    }
}

impl State {
    fn fire(&mut self, call: Call) -> Option<Fault> {
        if self.is_paused || self.active_fault == Some(Fault::Crash) {
            return None;
        }
        *self.calls.entry(call).or_default() += 1;
        let is_due = |trigger: &mut Trigger| {
            let is_counted =
                trigger.call.map_or(!call.is_read_only(), |trigger_call| trigger_call == call);
            let is_due = is_counted && trigger.skipped == 0;
            trigger.skipped = trigger.skipped.saturating_sub(is_counted.into());
            is_due
        };
        let fault = self.triggers.extract_if(.., is_due).map(|trigger| trigger.fault).max()?;
        self.fired.push((call, fault));
        Some(fault)
    }
}
