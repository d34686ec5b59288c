//! Each transaction of a random stream reaches one replica in full, and the others only as they may
//! be sent it. Whatever is moved, dropped, purged and collected, every resident ends with the
//! record of the sequential model.

use applyonce::{Store, Transaction, Version};
use applyonce_tests::model::Model;
use applyonce_tests::stream::{self, NODES};
use applyonce_tests::{
    ChangeCopy, Engine, TestStore, declared_indexes, get_seeds, index, on_each_engine,
    set_tiny_sizes, tables,
};
use fastrand::Rng;

use crate::transport::{install_snapshot, relay_log, run_transfers};

on_each_engine!(residents_converge_on_the_model);

fn residents_converge_on_the_model(engine: Engine) {
    get_seeds(engine, 16, 3).for_each(|seed| run_replicas(engine, seed));
}

fn open_replica(engine: Engine, name: &'static str, is_tiny: bool) -> TestStore {
    engine.open_with(move |builder| {
        let builder = if is_tiny { set_tiny_sizes(builder) } else { builder };
        let mut builder = index::install(builder.node(name)).manual_maintenance().clock(|| 0);
        for (table, options) in tables::get_options("t") {
            builder = builder.table(&table, options.stub_fields(["n"]).capture_changes());
            builder = declared_indexes::install(builder, &table);
        }
        builder
    })
}

fn run_replicas(engine: Engine, seed: u64) {
    println!("seed {seed}");
    let rng = &mut Rng::with_seed(seed);
    let stream = stream::generate_with_options(rng, "t", 80);
    let mut replicas = NODES.map(|name| open_replica(engine, name, rng.u8(..4) == 0));
    // The lagging copies are checked rarely, so they read images that purges have stripped.
    let mut copies = replicas.each_ref().map(|replica| ChangeCopy::new(replica));
    let mut lagging_copies = replicas.each_ref().map(|replica| ChangeCopy::new(replica));
    let mut unsent = stream.clone();
    // Every replica has every write up to this version, at least as a projection.
    let mut complete_through = None;
    while !unsent.is_empty() {
        let to = rng.usize(..NODES.len());
        let from = (to + rng.usize(1..NODES.len())) % NODES.len();
        let action = rng.u8(..32);
        println!(
            "action {action} on replica {to} from {from}, complete through {complete_through:?}"
        );
        match action {
            0 | 1 => replicas[to].crash(),
            2 => _ = replicas[to].purge().unwrap(),
            3 | 4 => {
                lagging_copies[to].assert_matches(&replicas[to]);
                install_snapshot(&replicas[from], &replicas[to]);
                copies[to] = ChangeCopy::new(&replicas[to]);
                lagging_copies[to] = ChangeCopy::new(&replicas[to]);
            }
            5..11 => relay_log(&replicas[from], &replicas[to]),
            11..14 => _ = run_transfers(&replicas[to], &[&replicas[from]]),
            14..18 => _ = run_transfers(&replicas[to], &list_peers(&replicas, to)),
            18 => {
                let version = complete_through.unwrap_or(0) + rng.u64(..15);
                for transaction in unsent.extract_if(.., |transaction| is_due(transaction, version))
                {
                    replicas[rng.usize(..NODES.len())].apply(&transaction).unwrap();
                }
                exchange_logs(&replicas);
                for replica in &replicas {
                    replica.promise_horizon(Version(version)).unwrap();
                }
                complete_through = Some(version);
            }
            19..23 => {
                if let Some(version) = complete_through {
                    replicas[to].advance_horizon(Version(version)).unwrap();
                }
                replicas[to].maintain().unwrap();
                declared_indexes::assert_matches_records(&replicas[to]);
            }
            _ => {
                for _ in 0..rng.usize(1..6).min(unsent.len()) {
                    let transaction = unsent.remove(rng.usize(..unsent.len().min(12)));
                    replicas[to].apply(&transaction).unwrap();
                }
            }
        }
        copies[to].assert_matches(&replicas[to]);
        assert_eq!(replicas[to].verify().unwrap().problems, []);
    }

    exchange_logs(&replicas);
    // Collection removes the generations that have expired, which keep their old residency.
    for replica in &replicas {
        let version = if seed.is_multiple_of(2) {
            replica.view().highest_version().unwrap()
        } else {
            Version(1000)
        };
        replica.advance_horizon(version).unwrap();
        replica.maintain().unwrap();
    }
    let run_round = || {
        (0..NODES.len())
            .map(|to| run_transfers(&replicas[to], &list_peers(&replicas, to)))
            .sum::<usize>()
    };
    assert!((0..6).any(|_| run_round() == 0), "transfers are left");

    let model = Model::of(&stream);
    for (to, replica) in replicas.iter().enumerate() {
        model.assert_matches(replica);
        replica.maintain().unwrap();
        index::assert_matches_records(replica);
        declared_indexes::assert_matches_records(replica);
        replica.purge().unwrap();
        copies[to].assert_matches(replica);
        lagging_copies[to].assert_matches(replica);
        assert_eq!(replica.verify().unwrap().problems, []);
        for peer in list_peers(&replicas, to) {
            assert_eq!(replica.view().digest().unwrap(), peer.view().digest().unwrap());
            assert_eq!(replica.view().diff(&peer.view()).count(), 0);
        }
    }
}

fn is_due(transaction: &Transaction, version: u64) -> bool {
    transaction.writes().any(|write| transaction.header().version_of(&write).0 <= version)
}

fn list_peers(replicas: &[TestStore; 3], index: usize) -> [&Store; 2] {
    [1, 2].map(|offset| &*replicas[(index + offset) % NODES.len()])
}

/// Each transaction is in the log of the replica that it was delivered to.
fn exchange_logs(replicas: &[TestStore; 3]) {
    for (to, replica) in replicas.iter().enumerate() {
        list_peers(replicas, to).into_iter().for_each(|peer| relay_log(peer, replica));
    }
}
