//! Random streams with every edit, expiry and table option give the state of the sequential model,
//! through relays, snapshots, crashes, clock changes, purges and collection at different times.
//! Declared indexes, and copies that are kept from the change feed, always equal the store.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use applyonce::{Identity, InstallMode, Op, Transaction, Version};
use applyonce_tests::model::Model;
use applyonce_tests::stream::{self, NODES};
use applyonce_tests::{
    ChangeCopy, Engine, TestStore, declared_indexes, get_seeds, index, on_each_engine,
    set_tiny_sizes, tables,
};
use fastrand::Rng;

on_each_engine!(short_streams_match_the_model, replicas_converge_through_their_lifecycle);

/// One store takes all the streams. Each has its seed in its tables' names.
fn short_streams_match_the_model(engine: Engine) {
    let seeds = get_seeds(engine, 300, 100);
    let labels: Vec<_> = seeds.clone().map(|seed| seed.to_string()).collect();
    let mut replica = Replica::open(engine, NODES[0], labels, false);
    for seed in seeds {
        let rng = &mut Rng::with_seed(seed);
        let length = rng.usize(2..30);
        let stream = stream::generate_with_options(rng, &seed.to_string(), length);
        replica.deliver(&stream::deliveries(rng, &stream));
    }
    for now in [0, 20, 45, 10] {
        replica.clock.store(now, Ordering::Relaxed);
        replica.assert_matches_model();
    }
    replica.node.crash();
    replica.assert_matches_model();
    assert_eq!(replica.node.verify().unwrap().problems, []);
}

fn replicas_converge_through_their_lifecycle(engine: Engine) {
    // Seed 38 has an add whose own expiry is already over.
    get_seeds(engine, 12, 3).chain([38]).for_each(|seed| run_replicas(engine, seed));
}

fn run_replicas(engine: Engine, seed: u64) {
    println!("seed {seed}");
    let rng = &mut Rng::with_seed(seed);
    let stream = stream::generate_with_options(rng, "t", 120);
    let mut replicas =
        NODES.map(|name| Replica::open(engine, name, vec!["t".into()], rng.u8(..3) > 0));
    let mut deliveries = stream::deliveries(rng, &stream);
    // Every replica holds every write up to this version.
    let mut complete_through = None;
    while !deliveries.is_empty() {
        let to = rng.usize(..NODES.len());
        let from = (to + rng.usize(1..NODES.len())) % NODES.len();
        let [target, source] = replicas.get_disjoint_mut([to, from]).unwrap();
        let action = rng.u8(..26);
        println!(
            "action {action} on replica {to} from {from}, complete through {complete_through:?}"
        );
        match action {
            0 => target.node.reopen(),
            1 | 2 => target.node.crash(),
            3 => _ = target.node.purge().unwrap(),
            4 | 5 => target.install_from(source),
            6..9 => {
                let mut relayed = source.read_retained_log();
                rng.shuffle(&mut relayed);
                target.deliver(&relayed[..rng.usize(..=relayed.len())]);
            }
            9..11 => target.clock.store(rng.u64(..120), Ordering::Relaxed),
            11..13 => {
                let version = complete_through.unwrap_or(0) + rng.u64(..12);
                let due = select_through(&stream, Version(version));
                replicas.iter_mut().for_each(|replica| replica.deliver(&due));
                complete_through = Some(version);
            }
            13..17 => {
                if let Some(version) = complete_through {
                    target.node.advance_horizon(Version(version)).unwrap();
                }
            }
            _ => {
                let count = rng.usize(1..10).min(deliveries.len());
                target.deliver(&Vec::from_iter(deliveries.drain(..count)));
            }
        }
        replicas[to].assert_matches_model();
    }

    let model = Model::of(&stream);
    for replica in &mut replicas {
        replica.deliver(&stream);
        replica.assert_matches_model();
        replica.lagging_copy.assert_matches(&replica.node);
        model.assert_matches(&replica.node);
        assert_eq!(replica.node.verify().unwrap().problems, []);
    }
    let views = replicas.each_ref().map(|replica| replica.node.view());
    let now = views.iter().map(|view| view.expired_through()).max().unwrap();
    let digests = views.map(|view| view.expire_through(now).digest().unwrap());
    assert_eq!(digests, [digests[0]; 3]);
}

/// The transactions that have a write at or below `version`.
fn select_through(stream: &[Transaction], version: Version) -> Vec<Transaction> {
    let is_due = |transaction: &&Transaction| {
        transaction.writes().any(|write| transaction.header().version_of(&write) <= version)
    };
    stream.iter().filter(is_due).cloned().collect()
}

struct Replica {
    node: TestStore,
    clock: Arc<AtomicU64>,
    /// The writes that the store should reflect.
    received: Vec<Transaction>,
    identities: HashSet<Identity>,
    copy: ChangeCopy,
    /// It is checked rarely, so it reads images that forgets have erased.
    lagging_copy: ChangeCopy,
}

impl Replica {
    fn open(engine: Engine, name: &'static str, labels: Vec<String>, is_tiny: bool) -> Self {
        let clock = Arc::new(AtomicU64::new(0));
        let store_clock = Arc::clone(&clock);
        let node = engine.open_with(move |builder| {
            let clock = Arc::clone(&store_clock);
            let builder = if is_tiny { set_tiny_sizes(builder) } else { builder };
            let mut builder = index::install(builder.node(name))
                .manual_maintenance()
                .clock(move || clock.load(Ordering::Relaxed));
            for (table, options) in labels.iter().flat_map(|label| tables::get_options(label)) {
                builder = builder.table(&table, options.capture_changes());
            }
            for (table, _) in tables::get_options(&labels[0]) {
                builder = declared_indexes::install(builder, &table);
            }
            builder
        });
        let copy = ChangeCopy::new(&node);
        let lagging_copy = ChangeCopy::new(&node);
        Self { node, clock, received: Vec::new(), identities: HashSet::new(), copy, lagging_copy }
    }

    fn deliver(&mut self, batch: &[Transaction]) {
        for (transaction, result) in batch.iter().zip(self.node.apply_batch(batch)) {
            let is_new = self.identities.insert(transaction.identity());
            assert_eq!(result.unwrap().is_applied(), is_new, "{transaction:?}");
            self.received.extend(is_new.then(|| transaction.clone()));
        }
    }

    fn read_retained_log(&self) -> Vec<Transaction> {
        self.node.read_log().map(|logged| logged.unwrap().transaction).collect()
    }

    fn install_from(&mut self, source: &Self) {
        let mut snapshot = Vec::new();
        source.node.snapshot("test", &mut snapshot).unwrap();
        self.lagging_copy.assert_matches(&self.node);
        self.node.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
        // An install invalidates the feed's positions.
        self.copy = ChangeCopy::new(&self.node);
        self.lagging_copy = ChangeCopy::new(&self.node);
        for transaction in &source.received {
            if self.identities.insert(transaction.identity()) {
                self.received.push(transaction.clone());
                continue;
            }
            // The markers of both are kept, also those that an erased copy has raised.
            let erased = transaction.only(|write| matches!(write.op, Op::Erased { .. }));
            if !self.received.contains(&erased) {
                self.received.push(erased);
            }
        }
    }

    fn assert_matches_model(&mut self) {
        let model = Model::of(&self.received);
        model.assert_matches(&self.node);
        self.node.maintain().unwrap();
        model.assert_matches(&self.node);
        index::assert_matches_records(&self.node);
        declared_indexes::assert_matches_records(&self.node);
        self.copy.assert_matches(&self.node);
    }
}
