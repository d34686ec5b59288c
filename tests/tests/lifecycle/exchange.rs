//! Stores that get random parts of a stream, collect, prune and exchange snapshots always hold what
//! the sequential model does. `APPLYONCE_SEEDS` picks other runs.

use std::collections::{BTreeMap, BTreeSet};

use applyonce::{Error, InstallMode, Op, Receipts, Retention, State, Transaction, Version};
use applyonce_tests::model::{Model, RecordKey};
use applyonce_tests::stream::{self, NODES};
use applyonce_tests::{Engine, TestStore, index, on_each_engine, set_tiny_sizes};
use fastrand::Rng;

use crate::{
    collect_up_to, compute_digest, get_horizon, get_other_engine, get_receipts, read_missing,
    take_snapshot,
};

on_each_engine!(stores_that_collect_and_exchange_snapshots_match_the_model);

fn stores_that_collect_and_exchange_snapshots_match_the_model(engine: Engine) {
    applyonce_tests::get_seeds(engine, 8, 8)
        .for_each(|run| run_exchange(engine, 2 * run + engine as u64));
}

fn run_exchange(engine: Engine, seed: u64) {
    println!("seed {seed}");
    let rng = &mut Rng::with_seed(seed);
    let stream = stream::generate(rng, "t", 120);
    let mut engines = [engine, engine, get_other_engine(engine)].into_iter();
    let mut replicas = NODES.map(|name| Replica::new(engines.next().unwrap(), name, &stream, rng));

    for sent in (3..=stream.len()).step_by(3) {
        for replica in &mut replicas {
            let mut indexes: Vec<_> = (sent.saturating_sub(12)..sent).collect();
            rng.shuffle(&mut indexes);
            replica.deliver(&indexes[..rng.usize(..4)]);
        }
        let mut order = [0, 1, 2];
        rng.shuffle(&mut order);
        let [to, from, _] = replicas.get_disjoint_mut(order).unwrap();
        match rng.u8(..16) {
            0..5 => to.catch_up_and_collect(rng.u64(..=sent as u64 / 2)),
            5..10 => to.install(from, InstallMode::Merge),
            10 => to.install(from, InstallMode::Replace),
            11..14 => to.pull(from),
            14 => to.node.crash(),
            _ => _ = to.node.purge().unwrap(),
        }
        to.assert_matches_model();
    }

    for index in 0..stream.len() {
        replicas[rng.usize(..NODES.len())].deliver(&[index]);
    }
    for pair in [[1, 0], [2, 1], [0, 2], [1, 0]] {
        let [to, from] = replicas.get_disjoint_mut(pair).unwrap();
        to.pull(from);
        to.assert_matches_model();
    }
    let reference = engine.open();
    applyonce_tests::apply_new(&reference, &stream);
    for replica in &mut replicas {
        assert_eq!(replica.held.len(), stream.len());
        assert_eq!(compute_digest(&replica.node), compute_digest(&reference));
        replica.catch_up_and_collect(1000);
        replica.assert_matches_model();
        assert_eq!(compute_digest(&replica.node), compute_digest(&reference));
    }
}

struct Replica<'a> {
    node: TestStore,
    has_index: bool,
    stream: &'a [Transaction],
    /// The indexes in `stream` of the transactions that it should reflect.
    held: BTreeSet<usize>,
    /// Markers that may have come without their forget: in an erased write, or kept by a replace.
    markers: BTreeMap<RecordKey, Version>,
}

impl<'a> Replica<'a> {
    fn new(engine: Engine, name: &'static str, stream: &'a [Transaction], rng: &mut Rng) -> Self {
        let has_index = rng.u8(..4) > 0;
        let bytes = rng.choice([0, 1500, u64::MAX]).unwrap();
        let node = engine.open_with(move |builder| {
            let builder = set_tiny_sizes(builder).node(name).manual_maintenance();
            let builder = builder.retention(Retention { bytes, cap_bytes: bytes });
            if has_index { index::install(builder) } else { builder }
        });
        Self { node, has_index, stream, held: BTreeSet::new(), markers: BTreeMap::new() }
    }

    fn deliver(&mut self, indexes: &[usize]) {
        let batch: Vec<_> = indexes.iter().map(|&index| &self.stream[index]).collect();
        for (&index, outcome) in indexes.iter().zip(self.node.apply_batch(&batch)) {
            assert_eq!(outcome.unwrap().is_applied(), self.held.insert(index));
        }
    }

    /// The horizon is valid once the store has every transaction with a write at or below it.
    fn catch_up_and_collect(&mut self, version: u64) {
        let is_due = |index: &usize| {
            let transaction = &self.stream[*index];
            transaction.writes().any(|write| transaction.header().version_of(&write).0 <= version)
        };
        self.deliver(&Vec::from_iter((0..self.stream.len()).filter(is_due)));
        let before = compute_digest(&self.node);
        collect_up_to(&self.node, version);
        assert_eq!(compute_digest(&self.node), before);
    }

    fn install(&mut self, from: &Self, mode: InstallMode) {
        self.node.install(take_snapshot(&from.node).as_slice(), mode).unwrap();
        self.markers = self.build_model().markers;
        from.build_model()
            .markers
            .into_iter()
            .for_each(|(record_key, version)| self.raise_marker(record_key, version));
        if mode == InstallMode::Replace {
            self.held.clear();
        }
        self.held.extend(&from.held);
        assert!(get_horizon(&self.node) >= get_horizon(&from.node));
    }

    /// Catches up as a replication layer does: from the log, or else from a snapshot.
    fn pull(&mut self, from: &Self) {
        let missing = match read_missing(&from.node, &self.node) {
            Err(Error::NeedsSnapshot { .. }) => return self.install(from, InstallMode::Merge),
            missing => missing.unwrap(),
        };
        assert_eq!(missing.len(), from.held.difference(&self.held).count());
        applyonce_tests::apply_new(&self.node, &missing);
        self.held.extend(&from.held);
        for write in missing.iter().flat_map(Transaction::writes) {
            if let Op::Erased { forgotten_at } = write.op {
                self.raise_marker((write.table.into(), write.key.into()), forgotten_at);
            }
        }
    }

    fn raise_marker(&mut self, record_key: RecordKey, version: Version) {
        let known = self.markers.entry(record_key).or_default();
        *known = version.max(*known);
    }

    fn build_model(&self) -> Model {
        let forget = |((table, key), version): (&RecordKey, &Version)| {
            Transaction::new("marker", 1).version(*version).forget(table, key, "", "")
        };
        let forgets: Vec<_> = self.markers.iter().map(forget).collect();
        Model::of(self.held.iter().map(|&index| &self.stream[index]).chain(&forgets))
    }

    fn assert_matches_model(&self) {
        let mut model = self.build_model();
        for ((table, key), contents) in &mut model.keys {
            let is_collected = contents.state == State::Deleted
                && get_horizon(&self.node).is_some()
                && self.node.get(table, key).unwrap().state() == State::Absent;
            contents.state = if is_collected { State::Absent } else { contents.state };
        }
        model.assert_matches(&self.node);
        if self.has_index {
            index::assert_matches_records(&self.node);
        }
        let mut expected = Receipts::default();
        self.held.iter().for_each(|&index| expected.record(&self.stream[index].header()));
        assert_eq!(get_receipts(&self.node), expected);
    }
}
