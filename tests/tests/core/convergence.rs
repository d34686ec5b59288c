//! A random stream gives the state of the sequential model in any delivery order.

use std::collections::HashSet;

use applyonce::{Identity, Receipts, Transaction};
use applyonce_tests::model::Model;
use applyonce_tests::stream::{self, NODES};
use applyonce_tests::{
    Engine, TestStore, index, on_each_engine, read_transactions, set_tiny_sizes,
};
use fastrand::Rng;

on_each_engine!(
    many_short_streams_match_the_model,
    many_short_streams_keep_an_index_right,
    replicas_converge_through_relays_and_crashes,
    indexed_replicas_converge_through_relays_and_crashes,
);

// Without a hook, a put that must win skips its read, so the two are different paths.

fn many_short_streams_match_the_model(engine: Engine) {
    run_short_streams(
        Replica::new(engine.open_with(|builder| builder.node(NODES[0])), false),
        0..400,
    );
}

fn many_short_streams_keep_an_index_right(engine: Engine) {
    let node = engine.open_with(|builder| index::install(builder.node(NODES[0])));
    run_short_streams(Replica::new(node, true), 400..600);
}

fn replicas_converge_through_relays_and_crashes(engine: Engine) {
    (0..10).for_each(|seed| run_replicas(engine, seed, false));
}

fn indexed_replicas_converge_through_relays_and_crashes(engine: Engine) {
    (10..20).for_each(|seed| run_replicas(engine, seed, true));
}

/// One store takes all the streams. Each has its seed as its table's name.
fn run_short_streams(mut replica: Replica, seeds: std::ops::Range<u64>) {
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let length = rng.usize(2..24);
        let stream = stream::generate(rng, &seed.to_string(), length);
        replica.deliver(&stream::deliveries(rng, &stream));
    }
    replica.assert_matches_model();
    replica.node.crash();
    replica.assert_matches_model();
}

fn run_replicas(engine: Engine, seed: u64, has_index: bool) {
    println!("seed {seed}");
    let rng = &mut Rng::with_seed(seed);
    let stream = stream::generate(rng, "t", 100);
    let mut replicas = NODES.map(|name| {
        let is_tiny = rng.u8(..3) > 0;
        let node = engine.open_with(move |builder| {
            let builder = if is_tiny { set_tiny_sizes(builder) } else { builder }.node(name);
            if has_index { index::install(builder) } else { builder }
        });
        Replica::new(node, has_index)
    });

    let mut deliveries = stream::deliveries(rng, &stream);
    while !deliveries.is_empty() {
        let to = rng.usize(..NODES.len());
        let from = rng.usize(..NODES.len());
        match rng.u8(..16) {
            0 => replicas[to].node.checkpoint().unwrap(),
            1 => replicas[to].node.reopen(),
            2 | 3 => replicas[to].node.crash(),
            4..7 => {
                let mut relayed = read_transactions(&replicas[from].node);
                rng.shuffle(&mut relayed);
                replicas[to].deliver(&relayed[..rng.usize(..=relayed.len())]);
            }
            _ => {
                let count = rng.usize(1..8).min(deliveries.len());
                replicas[to].deliver(&Vec::from_iter(deliveries.drain(..count)));
            }
        }
        replicas[to].assert_matches_model();
    }

    let model = Model::of(&stream);
    for to in 0..NODES.len() {
        for from in 0..NODES.len() {
            let relayed = read_transactions(&replicas[from].node);
            replicas[to].deliver(&relayed);
        }
        assert_eq!(replicas[to].received.len(), stream.len());
        replicas[to].deliver(&stream);
        replicas[to].assert_matches_model();
        model.assert_matches(&replicas[to].node);
    }
}

struct Replica {
    node: TestStore,
    has_index: bool,
    /// The first delivery of each identity, in order.
    received: Vec<Transaction>,
    identities: HashSet<Identity>,
}

impl Replica {
    fn new(node: TestStore, has_index: bool) -> Self {
        Self { node, has_index, received: Vec::new(), identities: HashSet::new() }
    }

    fn deliver(&mut self, batch: &[Transaction]) {
        for (transaction, result) in batch.iter().zip(self.node.apply_batch(batch)) {
            let is_new = self.identities.insert(transaction.identity());
            assert_eq!(result.unwrap().is_applied(), is_new, "{transaction:?}");
            self.received.extend(is_new.then(|| transaction.clone()));
        }
    }

    fn assert_matches_model(&self) {
        let model = Model::of(&self.received);
        model.assert_matches(&self.node);
        if self.has_index {
            index::assert_matches_records(&self.node);
        }
        let log = read_transactions(&self.node);
        let mut receipts = Receipts::default();
        assert_eq!(log.len(), self.received.len());
        for (delivered, logged) in self.received.iter().zip(&log) {
            model.assert_logged_as(delivered, logged);
            receipts.record(&delivered.header());
        }
        assert_eq!(self.node.view().receipts().unwrap(), receipts);
    }
}
