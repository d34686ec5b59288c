//! Checks a store's contents against the outcomes that it reported to its callers.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use applyonce::{Op, Store, Transaction};
use applyonce_tests::model::{Contents, Model};
use applyonce_tests::{apply_duplicates, index, read_records, read_transactions};

use crate::workload::{Action, ReportedOutcome, SECRET, Step, TABLE, WITNESSES, get_witness_key};

#[derive(Default)]
pub struct Oracle {
    /// The attempts since the last replacing install, by step number and transaction index.
    attempts: BTreeMap<(u64, usize), Attempt>,
    /// The forgets from before that install, which it must have kept.
    old_forgets: Vec<Transaction>,
}

struct Attempt {
    action: Action,
    transaction: Transaction,
    outcome: ReportedOutcome,
}

impl Attempt {
    fn has_receipt(&self) -> bool {
        !matches!(self.action, Action::Local | Action::Import)
    }
}

impl Oracle {
    pub fn record(&mut self, step: &Step, outcomes: impl IntoIterator<Item = ReportedOutcome>) {
        for (index, (transaction, outcome)) in step.transactions.iter().zip(outcomes).enumerate() {
            let new = Attempt { action: step.action, transaction: transaction.clone(), outcome };
            let attempt = self.attempts.entry((step.number, index)).or_insert(new);
            attempt.outcome = attempt.outcome.max(outcome);
        }
    }

    /// Asserts that the store holds every acknowledged transaction and no rejected one, and that
    /// its records, markers and hook rows match the model of the transactions that it holds.
    pub fn check(&mut self, store: &Store) {
        let view = store.view();
        let receipts = view.receipts().unwrap();
        let is_held = |attempt: &Attempt| {
            let header = attempt.transaction.header();
            if attempt.has_receipt() {
                return receipts.contains(header.origin, header.log_key);
            }
            view.get(WITNESSES, get_witness_key(&attempt.transaction)).unwrap().exists()
        };
        let has_replaced =
            |attempt: &Attempt| attempt.action == Action::Replace && is_held(attempt);
        if let Some((&(step, _), _)) =
            self.attempts.iter().rfind(|(_, attempt)| has_replaced(attempt))
        {
            self.drop_before(step, is_held);
        }

        let mut held = self.old_forgets.clone();
        let mut installs = BTreeMap::new();
        for (&(step, _), attempt) in &mut self.attempts {
            let is_held = is_held(attempt);
            let action = attempt.action;
            let name = attempt.transaction.identity();
            assert!(
                is_held || attempt.outcome != ReportedOutcome::Acknowledged,
                "{action:?} {name} is lost"
            );
            assert!(
                !is_held || attempt.outcome != ReportedOutcome::Rejected,
                "{action:?} {name} had been rejected"
            );
            if matches!(action, Action::Merge | Action::Replace) {
                assert_eq!(
                    *installs.entry(step).or_insert(is_held),
                    is_held,
                    "the install is partial"
                );
            }
            // A transaction that a reader has seen must survive. Only an import is visible before
            // it is durable.
            if is_held && action != Action::Import {
                attempt.outcome = ReportedOutcome::Acknowledged;
            }
            if is_held {
                held.push(attempt.transaction.clone());
            }
        }
        assert_state(store, Model::of(&held));
    }

    fn drop_before(&mut self, step: u64, is_held: impl Fn(&Attempt) -> bool) {
        for (_, attempt) in self.attempts.extract_if(..(step, 0), |_, _| true) {
            let Attempt { transaction, outcome, .. } = &attempt;
            assert!(!is_held(&attempt), "{} survived a replacing install", transaction.identity());
            let forget = transaction.writes().find(|write| matches!(write.op, Op::Forget { .. }));
            if let Some(forget) = forget
                && *outcome == ReportedOutcome::Acknowledged
            {
                self.old_forgets
                    .push(Transaction::with_header(&transaction.header()).write(forget));
            }
        }
    }

    /// As [`check`](Self::check), for a disk without faults. The log must also be readable, agree
    /// with the receipts, and detect each re-delivery.
    pub fn check_with_log(&mut self, store: &Store) {
        self.check(store);
        let receipts = store.view().receipts().unwrap();
        for transaction in read_transactions(store) {
            let header = transaction.header();
            assert!(receipts.contains(header.origin, header.log_key), "{header:?} has no receipt");
        }
        let known = (self.attempts.values()).filter(|attempt| {
            attempt.has_receipt() && attempt.outcome == ReportedOutcome::Acknowledged
        });
        apply_duplicates(store, &Vec::from_iter(known.map(|attempt| attempt.transaction.clone())));
    }
}

/// Collection removes tombstones, so only live records and markers are compared.
fn assert_state(store: &Store, model: Model) {
    let view = store.view();
    for record_key @ (table, key) in model.keys.keys() {
        assert_eq!(view.forgotten_at(table, key).unwrap().as_ref(), model.markers.get(record_key));
    }
    let actual = read_records(store).into_iter();
    let actual =
        actual.map(|record| ((record.table().into(), record.key().into()), Contents::of(&record)));
    let expected =
        model.keys.into_iter().filter(|(_, contents)| contents.state == applyonce::State::Live);
    assert_eq!(Vec::from_iter(actual), Vec::from_iter(expected));
    index::assert_matches_records(store);
}

/// The files under `directory`, except any that a compaction removes concurrently.
pub fn read_files(directory: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let read = |path: PathBuf| match fs::read(&path) {
        Ok(bytes) => vec![(path, bytes)],
        Err(_) if path.is_dir() => read_files(&path),
        Err(_) => Vec::new(),
    };
    fs::read_dir(directory).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

/// The files that hold a payload which one of the store's markers covers.
pub fn find_leaks(store: &Store, files: Vec<(PathBuf, Vec<u8>)>) -> Vec<PathBuf> {
    let view = store.view();
    let is_forgotten = |secret: &[u8]| {
        let (key, digits) = secret.get(SECRET.len()..SECRET.len() + 9)?.split_at(1);
        let version: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
        Some(version <= view.forgotten_at(TABLE, key).unwrap()?.0)
    };
    let finder = memchr::memmem::Finder::new(SECRET);
    let has_leak = |bytes: &[u8]| {
        finder.find_iter(bytes).any(|offset| is_forgotten(&bytes[offset..]) == Some(true))
    };
    files.into_iter().filter(|(_, bytes)| has_leak(bytes)).map(|(path, _)| path).collect()
}

/// Purges, and asserts that no forget is then pending and that `files` hold no forgotten payload.
pub fn assert_purge_completes(store: &Store, files: impl Fn() -> Vec<(PathBuf, Vec<u8>)>) {
    store.purge().unwrap();
    assert_eq!(store.status().unwrap().pending_forgets, 0);
    assert_eq!(find_leaks(store, files()), [] as [PathBuf; 0]);
}
