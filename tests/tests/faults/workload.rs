//! The workload: idempotent steps, each determined by a seed and its number.

use std::path::Path;
use std::time::Duration;

use applyonce::{
    Builder, Error, InstallMode, Receipts, Result, Retention, Store, Transaction, Version, fields,
};
use applyonce_tests::{Engine, create_temp_directory, index};
use fastrand::Rng;

use crate::injection::{Backend, Faulty, create_uncompressed_driver};
use crate::plan::FaultPlan;

/// The table in which transactions collide.
pub const TABLE: &str = "t";
/// The identity of a local write or an import is not known in advance, so each puts a record in
/// this table.
pub const WITNESSES: &str = "witnesses";
/// The prefix of every payload. One digit for the key and eight for the version follow.
pub const SECRET: &str = "secret-";
const VERSIONS_PER_STEP: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Apply,
    Pipeline,
    Local,
    Source,
    Import,
    Checkpoint,
    /// Advances the horizon, then prunes and collects.
    Maintain,
    Merge,
    Replace,
    /// Forgets a key, then purges.
    Purge,
    /// Writes too many rows to truncate in the write buffer, and truncates them among other writes.
    Truncate,
}

/// Every action, in an order in which each has an effect.
pub const ACTIONS: [Action; 13] = {
    use Action::*;
    [
        Apply, Local, Merge, Source, Import, Pipeline, Checkpoint, Truncate, Purge, Maintain,
        Merge, Replace, Apply,
    ]
};

/// The outcome that the store reported for a transaction. A retry can only raise it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReportedOutcome {
    Rejected,
    Unknown,
    Acknowledged,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub number: u64,
    pub action: Action,
    pub transactions: Vec<Transaction>,
}

/// A store with the index hook, and limits so small that a few steps roll, checkpoint and prune.
pub fn builder(engine: Engine, path: &Path, backend: impl Backend, plan: &FaultPlan) -> Builder {
    index::install(Store::builder(path))
        .engine(Faulty::new(create_uncompressed_driver(engine), plan))
        .file_system(Faulty::new(backend, plan))
        .buffer_bytes(8 << 10)
        .segment_bytes(1500)
        .retention(Retention { bytes: 3000, cap_bytes: 3000 })
        .purge_delay(Duration::from_secs(3600))
        .manual_maintenance()
}

pub fn get_witness_key(transaction: &Transaction) -> String {
    transaction.identity().to_string()
}

impl Step {
    pub fn random(seed: u64, number: u64) -> Self {
        let mut rng = Rng::with_seed(seed << 24 | number);
        Self::new(rng.choice(ACTIONS).unwrap(), number, &mut rng)
    }

    /// One step for each of `actions`.
    pub fn series(actions: &[Action]) -> Vec<Self> {
        let mut rng = Rng::with_seed(1);
        (1..).zip(actions).map(|(number, action)| Self::new(*action, number, &mut rng)).collect()
    }

    fn new(action: Action, number: u64, rng: &mut Rng) -> Self {
        let count = match action {
            Action::Checkpoint | Action::Maintain => 0,
            Action::Local | Action::Purge => 1,
            _ => rng.u64(2..=4),
        };
        let transaction = |index| {
            // Versions overlap those of the next steps, so some writes arrive late.
            let version = number * VERSIONS_PER_STEP + rng.u64(..2 * VERSIONS_PER_STEP);
            let new = Transaction::new(&format!("step-{number}"), 3 * index).version(version);
            let key = rng.u8(..3).to_string();
            let secret = fields! { "s": format!("{SECRET}{key}{version:08}").into_bytes() };
            let witness = get_witness_key(&new);
            let written = match (action, rng.u8(..10)) {
                (Action::Local, _) => {
                    return new.put(WITNESSES, witness, fields! {}).add("local", "count", "n", 1);
                }
                (Action::Import, _) => {
                    return new.put(WITNESSES, witness, fields! {}).put(TABLE, key, secret);
                }
                (Action::Truncate, _) if index == 1 => {
                    let mut filled = new;
                    for key in b'a'..=b'l' {
                        filled = filled.put(TABLE, [key], fields! {});
                    }
                    filled
                }
                (Action::Truncate, _) if index == 2 => new.truncate(TABLE).put(TABLE, key, secret),
                (Action::Purge, _) | (_, 0) => new.forget(TABLE, key, "request-1", "consent"),
                (_, 1) => new.delete(TABLE, key),
                (_, 2..5) => new.add(TABLE, key, "n", rng.i64(1..1000)),
                _ => new.put(TABLE, key, secret),
            };
            written.add(TABLE, "count", "n", rng.i64(1..1 << 40))
        };
        Self { number, action, transactions: (1..=count).map(transaction).collect() }
    }

    /// Returns the reported outcome of each transaction, and the first error.
    pub fn run(&self, store: &Store) -> (Vec<ReportedOutcome>, Result<()>) {
        let transactions = &self.transactions;
        let mut outcomes = vec![ReportedOutcome::Rejected; transactions.len()];
        let mut record_results = |results: Vec<Result<_>>| {
            for ((outcome, result), transaction) in
                outcomes.iter_mut().zip(&results).zip(transactions)
            {
                *outcome = classify_result(result);
                if let Err(Error::OutcomeUnknown { identity, .. }) = result {
                    assert_eq!(identity.as_deref(), Some(&transaction.identity()));
                }
            }
            results.into_iter().try_for_each(|result| result.map(drop))
        };
        let result = match self.action {
            Action::Apply | Action::Truncate => record_results(store.apply_batch(transactions)),
            Action::Pipeline => {
                let pending = Vec::from_iter(
                    transactions.iter().map(|transaction| store.submit(transaction)),
                );
                record_results(pending.into_iter().map(|pending| pending.wait()).collect())
            }
            Action::Purge => record_results(store.apply_batch(transactions))
                .and_then(|()| store.purge().map(drop)),
            Action::Local => record_atomic_result(&mut outcomes, self.write_locally(store)),
            Action::Merge => {
                record_atomic_result(&mut outcomes, self.install(store, InstallMode::Merge))
            }
            Action::Replace => {
                record_atomic_result(&mut outcomes, self.install(store, InstallMode::Replace))
            }
            Action::Source => self.submit_to_source(store, &mut outcomes),
            Action::Import => self.import(store, &mut outcomes),
            Action::Checkpoint => store.checkpoint(),
            Action::Maintain => {
                let horizon = Version(self.number * VERSIONS_PER_STEP);
                store.advance_horizon(horizon).and_then(|()| store.maintain())
            }
        };
        (outcomes, result)
    }

    fn write_locally(&self, store: &Store) -> Result<()> {
        let transaction = &self.transactions[0];
        let written = store.write(|draft| {
            if draft.get(WITNESSES, get_witness_key(transaction))?.exists() {
                return Ok(());
            }
            transaction.writes().try_for_each(|write| draft.write(write))
        });
        assert!(!matches!(written, Err(Error::OutcomeUnknown { identity: None, .. })));
        written.map(drop)
    }

    fn submit_to_source(&self, store: &Store, outcomes: &mut [ReportedOutcome]) -> Result<()> {
        let mut source = store.source(self.transactions[0].header().origin)?;
        let submitted = (self.transactions.iter().zip(&mut *outcomes)).try_for_each(
            |(transaction, outcome)| {
                source.submit(transaction).map(|_| *outcome = ReportedOutcome::Unknown)
            },
        );
        let flushed = source.flush();
        let watermark = source.watermark()?;
        for (transaction, outcome) in self.transactions.iter().zip(outcomes) {
            if transaction.header().log_key <= watermark {
                *outcome = ReportedOutcome::Acknowledged;
            }
            assert!(
                *outcome != ReportedOutcome::Unknown || flushed.is_err(),
                "flush succeeded, but a transaction is not durable"
            );
        }
        submitted?;
        flushed.map(drop)
    }

    fn import(&self, store: &Store, outcomes: &mut [ReportedOutcome]) -> Result<()> {
        let mut import = store.import(&self.number.to_string())?;
        let done = import.resume_from()?.map_or(0, |mark| mark[0].into());
        outcomes.fill(ReportedOutcome::Unknown);
        outcomes[..done].fill(ReportedOutcome::Acknowledged);
        for (index, transaction) in self.transactions.iter().enumerate().skip(done) {
            import.add(transaction)?;
            import.mark(&[index as u8 + 1]);
            if index == 0 {
                import.flush()?;
                outcomes[0] = ReportedOutcome::Acknowledged;
            }
        }
        import.finish(&Receipts::default()).map(|()| outcomes.fill(ReportedOutcome::Acknowledged))
    }

    fn install(&self, store: &Store, mode: InstallMode) -> Result<()> {
        let directory = create_temp_directory();
        let mut snapshot = Vec::new();
        let driver = Faulty::new(create_uncompressed_driver(Engine::Lmdb), &FaultPlan::default());
        let peer = Store::builder(&directory).engine(driver).manual_maintenance().open().unwrap();
        applyonce_tests::apply_new(&peer, &self.transactions);
        peer.snapshot("peer", &mut snapshot).unwrap();
        // The peer is removed first, so that a kill during the install leaves no directory behind.
        drop((peer, directory));
        store.install(snapshot.as_slice(), mode)
    }
}

fn classify_result<T>(result: &Result<T>) -> ReportedOutcome {
    match result {
        Ok(_) => ReportedOutcome::Acknowledged,
        Err(Error::OutcomeUnknown { .. }) => ReportedOutcome::Unknown,
        Err(_) => ReportedOutcome::Rejected,
    }
}

fn record_atomic_result(outcomes: &mut [ReportedOutcome], result: Result<()>) -> Result<()> {
    outcomes.fill(classify_result(&result));
    result
}
