//! A store with fault injection. Its log and manifest are on a [`MemoryDisk`], and its engine is
//! real.

use std::path::PathBuf;

use applyonce::{Builder, Result, Store};
use applyonce_tests::{Engine, create_temp_directory};
use fastrand::Rng;
use tempfile::TempDir;

use crate::memory_disk::MemoryDisk;
use crate::oracle::{self, Oracle};
use crate::plan::{Fault, FaultPlan};
use crate::workload::{self, Action, Step};

/// How a store is shut down.
#[derive(Clone, Copy, Debug)]
pub enum Shutdown {
    Close,
    Kill,
    PowerLoss,
}

pub struct FaultSimulation {
    pub plan: FaultPlan,
    pub disk: MemoryDisk,
    pub rng: Rng,
    oracle: Oracle,
    /// The number of failed calls at the start of the previous step.
    failed_calls: usize,
    /// The event history, which is printed if a check fails.
    history: Vec<String>,
    store: Option<Store>,
    builder: Builder,
    directory: TempDir,
}

impl FaultSimulation {
    /// Creates the simulation. [`open`](Self::open) creates the store.
    pub fn new(engine: Engine, seed: u64) -> Self {
        let plan = FaultPlan::default();
        let disk = MemoryDisk::default();
        let directory = create_temp_directory();
        Self {
            builder: workload::builder(engine, directory.path(), disk.clone(), &plan),
            plan,
            disk,
            rng: Rng::with_seed(seed),
            oracle: Oracle::default(),
            failed_calls: 0,
            history: vec![format!("seed {seed} on {engine:?}")],
            store: None,
            directory,
        }
    }

    /// A builder for a store that the oracle does not check.
    pub fn builder(&self) -> Builder {
        self.builder.clone()
    }

    pub fn get_log_directory(&self) -> PathBuf {
        self.directory.path().join("log")
    }

    pub fn store(&self) -> &Store {
        self.store.as_ref().unwrap()
    }

    /// Opens the store, retrying after injected faults, and checks it.
    pub fn open(&mut self) {
        while self.store.is_none() {
            let failed_calls = self.plan.state().failed_calls;
            match self.builder().open() {
                Ok(store) => self.store = Some(store),
                Err(error) => {
                    self.history.push(format!("opening: {error}"));
                    assert!(self.plan.state().failed_calls > failed_calls, "{error}");
                    assert!(error.is_retryable(), "{error}");
                    let shutdown =
                        if self.rng.bool() { Shutdown::Kill } else { Shutdown::PowerLoss };
                    self.shut_down(shutdown);
                }
            }
        }
        self.plan.state().is_paused = true;
        let is_fault_free = self.plan.state().active_fault.is_none();
        let check = if is_fault_free { Oracle::check_with_log } else { Oracle::check };
        check(&mut self.oracle, self.store.as_ref().unwrap());
        self.plan.state().is_paused = false;
    }

    pub fn shut_down(&mut self, shutdown: Shutdown) {
        self.history.push(format!("{shutdown:?}"));
        if !matches!(shutdown, Shutdown::Close) {
            self.plan.state().active_fault = Some(Fault::Crash);
        }
        self.store = None;
        if matches!(shutdown, Shutdown::PowerLoss) {
            self.disk.lose_power_at_random(&mut self.rng);
        }
        self.plan.state().active_fault = None;
    }

    pub fn restart(&mut self, shutdown: Shutdown) {
        self.shut_down(shutdown);
        self.open();
    }

    /// Runs a step once, and checks what readers then see.
    pub fn attempt(&mut self, step: &Step) -> Result<()> {
        let state = self.plan.state();
        let fired = state.fired.len();
        let failed_calls = state.failed_calls;
        drop(state);
        let (outcomes, result) = step.run(self.store());
        let fired = self.plan.state().fired[fired..].to_vec();
        let Step { number, action, .. } = step;
        self.history.push(format!("{number} {action:?}: {fired:?} {outcomes:?} {result:?}"));

        if let Err(error) = &result {
            // A checkpoint that the previous step started may fail in this one.
            assert!(
                self.plan.state().failed_calls > self.failed_calls,
                "no fault explains {error}"
            );
            assert!(error.is_retryable(), "{error}");
        } else if *action == Action::Purge {
            assert_eq!(oracle::find_leaks(self.store(), self.files()), [] as [PathBuf; 0]);
        }
        self.failed_calls = failed_calls;
        self.oracle.record(step, outcomes);
        self.oracle.check(self.store.as_ref().unwrap());
        result
    }

    /// Runs a step. After a failure, it randomly restarts the store or clears the fault, and
    /// randomly retries or abandons the step.
    pub fn run(&mut self, step: &Step) {
        while self.attempt(step).is_err() || self.plan.has_crashed() {
            match self.rng.u8(..if self.plan.has_crashed() { 3 } else { 10 }) {
                0 | 1 => self.restart(Shutdown::PowerLoss),
                2 => self.restart(Shutdown::Kill),
                3 => self.restart(Shutdown::Close),
                4 => {}
                _ => self.plan.clear_active_fault(),
            }
            if self.rng.u8(..3) == 0 {
                break;
            }
        }
    }

    /// Clears all faults. Every purge must then complete, and the state must survive a power loss.
    pub fn finish(&mut self) {
        self.plan.state().triggers.clear();
        self.plan.clear_active_fault();
        if self.plan.has_crashed() || self.rng.bool() {
            self.restart(Shutdown::PowerLoss);
        }
        // The first call may still return the error of a checkpoint that was in progress.
        let _ = self.store().checkpoint();
        oracle::assert_purge_completes(self.store(), || self.files());
        self.oracle.check_with_log(self.store.as_ref().unwrap());
        self.restart(Shutdown::PowerLoss);
        assert_eq!(oracle::find_leaks(self.store(), self.files()), [] as [PathBuf; 0]);
    }

    pub fn files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        [self.disk.read_files(), oracle::read_files(self.directory.path())].concat()
    }
}

impl Drop for FaultSimulation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.history.join("\n"));
        }
    }
}
