//! W-of-N write quorums.

use std::time::Duration;

use applyonce::fields;
use applyonce_mesh::{Error, Event, Quorum, QuorumMiss};
use applyonce_tests::{Engine, assert_fails, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};

on_each_engine!(
    a_write_needs_a_majority_by_default,
    a_missed_quorum_is_reported_and_the_write_arrives_later,
    a_transaction_needs_the_highest_quorum_of_its_tables,
    a_spare_peer_gets_fewer_batches_and_takes_over_from_one_that_stalls,
    a_write_that_needs_a_spare_peer_is_not_delayed,
    a_repeated_acknowledgement_counts_once,
    a_removed_member_does_not_count,
    a_removal_does_not_lower_the_quorum_of_a_waiting_write,
    a_member_that_has_removed_itself_takes_no_writes,
);

fn get_counts(quorum: Quorum) -> (bool, usize, usize) {
    (quorum.quorum_met, quorum.acks, quorum.needed)
}

fn a_write_needs_a_majority_by_default(engine: Engine) {
    for (size, majority) in [(1, 1), (2, 2), (3, 2), (4, 3), (5, 3)] {
        let mut cluster = Cluster::new(engine, size);
        cluster.names()[majority..].iter().for_each(|name| cluster.isolate(name));
        let written = cluster.put("n1", "ada", 1);
        let started_at = cluster.now;
        let quorum = cluster.wait_for_quorum("n1", written);
        assert_eq!(get_counts(quorum), (true, majority, majority));
        assert_eq!((quorum.reason, quorum.durability), (None, "quorum"));
        assert!(cluster.now - started_at <= ms(2), "it takes one round trip");
        assert!(cluster.names()[..majority].iter().all(|name| cluster.has_record(name, "ada")));
    }
}

fn a_missed_quorum_is_reported_and_the_write_arrives_later(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.isolate("n1");
    let written = cluster.put("n1", "ada", 1);
    let started_at = cluster.now;
    let quorum = cluster.wait_for_quorum("n1", written);
    assert_eq!(get_counts(quorum), (false, 1, 2));
    assert_eq!((quorum.reason, quorum.durability), (Some(QuorumMiss::QuorumNotMet), "local"));
    assert_eq!(cluster.now - started_at, ms(2000));
    assert!(cluster.has_record("n1", "ada") && cluster.get_peer_status("n1", "n2").is_lagging);

    cluster.network.heal();
    cluster.converge();
    assert!(cluster.has_record("n2", "ada"));
    cluster.run_until("n2 to catch up", |cluster| !cluster.get_peer_status("n1", "n2").is_lagging);
}

fn a_transaction_needs_the_highest_quorum_of_its_tables(engine: Engine) {
    let quorums = [("cache".into(), 1), ("ledger".into(), 3)].into();
    let mut cluster =
        Cluster::with_config(engine, 3, |builder| builder, |config| config.table_quorums = quorums);
    cluster.isolate("n3");
    let mut write_to = |tables: &[&str]| {
        let written = cluster.write("n1", |tx| {
            tables.iter().try_for_each(|table| tx.put(table, "k", fields! { "n": 1 }))
        });
        get_counts(cluster.wait_for_quorum("n1", written.unwrap()))
    };
    assert_eq!(write_to(&["cache"]), (true, 1, 1));
    assert_eq!(write_to(&["cache", TABLE]), (true, 2, 2));
    assert_eq!(write_to(&["cache", "ledger", TABLE]), (false, 2, 3));
}

/// How long n1 takes to meet the quorum of a write to `table`.
fn time_write(cluster: &mut Cluster, table: &str) -> Duration {
    let started_at = cluster.now;
    let written = cluster.write("n1", |tx| tx.put(table, "k", fields! { "n": 1 })).unwrap();
    assert!(cluster.wait_for_quorum("n1", written).quorum_met);
    cluster.now - started_at
}

/// n2 has met n1's latest quorum alone, and n3 has just been sent a batch.
fn create_cluster_with_spare_peer(engine: Engine) -> Cluster {
    let mut cluster = Cluster::with_config(
        engine,
        3,
        |builder| builder,
        |config| {
            config.spare_peer_delay = ms(20);
            config.table_quorums = [("ledger".into(), 3)].into();
        },
    );
    cluster.network.block_one_way("n3", "n1");
    time_write(&mut cluster, TABLE);
    cluster.network.heal();
    cluster
}

fn a_spare_peer_gets_fewer_batches_and_takes_over_from_one_that_stalls(engine: Engine) {
    let mut cluster = create_cluster_with_spare_peer(engine);
    cluster.network.captured_packets = Some(Vec::new());
    (0..5).for_each(|_| assert_eq!(time_write(&mut cluster, TABLE), ms(2)));
    let sent = cluster.network.captured_packets.take().unwrap();
    assert_eq!(["n2", "n3"].map(|to| sent.iter().filter(|packet| packet.to == to).count()), [5, 0]);

    cluster.isolate("n2");
    assert!(time_write(&mut cluster, TABLE) <= ms(20));
    assert_eq!(time_write(&mut cluster, TABLE), ms(2));
}

fn a_write_that_needs_a_spare_peer_is_not_delayed(engine: Engine) {
    assert_eq!(time_write(&mut create_cluster_with_spare_peer(engine), "ledger"), ms(2));
}

fn a_repeated_acknowledgement_counts_once(engine: Engine) {
    let mut cluster = Cluster::new(engine, 5);
    ["n3", "n4", "n5"].iter().for_each(|name| cluster.isolate(name));
    cluster.network.faults.duplication = 100;
    let written = cluster.put("n1", "ada", 1);
    assert_eq!(get_counts(cluster.wait_for_quorum("n1", written)), (false, 2, 3));
}

fn a_removed_member_does_not_count(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.isolate("n3");
    let written = cluster.put("n1", "ada", 1);
    cluster.run(ms(10));
    assert!(cluster.has_record("n2", "ada"));
    cluster.node("n1").remove_member("n2").unwrap();
    assert_eq!(get_counts(cluster.wait_for_quorum("n1", written)), (false, 1, 2));
}

fn a_removal_does_not_lower_the_quorum_of_a_waiting_write(engine: Engine) {
    let mut cluster = Cluster::new(engine, 4);
    ["n2", "n3"].iter().for_each(|name| cluster.isolate(name));
    let written = cluster.put("n1", "ada", 1);
    let request_id = cluster.request_quorum("n1", written);
    cluster.remove("n3", "n1");
    let quorum = cluster.wait_for_event("n1", |event| match event {
        Event::Quorum(id, quorum) if *id == request_id => Some(*quorum),
        _ => None,
    });
    assert_eq!(get_counts(quorum), (false, 2, 3));
}

fn a_member_that_has_removed_itself_takes_no_writes(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.node("n3").remove_member("n3").unwrap();
    assert_fails!(cluster.write("n3", |tx| tx.delete(TABLE, "ada")), Error::Removed(_));
    cluster.run(ms(10));
    assert_eq!(cluster.node("n1").members().len(), 2);
}
