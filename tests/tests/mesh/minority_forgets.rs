//! Forgets that too few members have received to keep later writes from meeting their quorum.

use applyonce::{Transaction, fields};
use applyonce_tests::{Engine, on_each_engine};

use crate::cluster::{Cluster, ms};
use crate::forgets::{assert_erased, create_cluster_with_record, is_acknowledged};

on_each_engine!(
    a_later_write_of_the_majority_survives,
    a_later_write_survives_a_requester_whose_clock_is_ahead,
    a_later_write_survives_the_removal_of_a_member_that_had_the_forget,
    a_later_write_survives_the_removal_of_one_of_its_holders,
    a_later_write_survives_a_requester_that_knows_no_other_clock,
    a_later_write_survives_when_versions_follow_a_counter,
    an_earlier_write_of_the_majority_is_erased,
    a_higher_write_that_missed_its_quorum_is_erased,
    an_earlier_write_with_a_higher_version_prevents_acknowledgement_until_a_repeat,
    a_higher_write_of_the_majority_is_erased_while_the_caller_waits,
);

const HOUR_MS: i64 = 3_600_000;

fn put_with_quorum(cluster: &mut Cluster, name: &str, number: usize) {
    let written = cluster.put(name, "ada", number);
    assert!(cluster.wait_for_quorum(name, written).quorum_met);
}

fn heal_and_finish_forgets(cluster: &mut Cluster) {
    cluster.network.heal();
    cluster.run(ms(5000));
    cluster.run_until("the forgets to end", |cluster| {
        cluster.list_statuses().iter().all(|status| status.divergence == 0)
    });
    cluster.converge();
}

/// Asserts that every member has secret 2 but not secret 1, and that none acknowledges the forget.
#[track_caller]
fn assert_superseded(cluster: &Cluster) {
    for (name, host) in cluster.list_members() {
        assert!(cluster.has_record(name, "ada"), "{name} has lost the write");
        assert_eq!(host.find_secrets_in_files(), [2].into(), "in the files of {name}");
        let forget = &cluster.list_forgets(name, "ada")[0];
        assert!(forget.superseded && !forget.acknowledged, "{forget:?}");
        assert!(forget.degraded.is_empty() && forget.erased_on.is_empty(), "{forget:?}");
    }
}

fn a_later_write_of_the_majority_survives(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n2", "n3"]);
    assert!(!cluster.has_record("n1", "ada"));
    put_with_quorum(&mut cluster, "n2", 2);
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);
    cluster.names().iter().for_each(|name| put_with_quorum(&mut cluster, name, 3));
}

fn a_later_write_survives_a_requester_whose_clock_is_ahead(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.host("n1").set_clock_skew(HOUR_MS);
    cluster.forget("n1", "ada");
    put_with_quorum(&mut cluster, "n2", 2);
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);
}

fn a_later_write_survives_the_removal_of_a_member_that_had_the_forget(engine: Engine) {
    let mut cluster = Cluster::new(engine, 4);
    cluster.put("n1", "ada", 1);
    cluster.converge();
    for informed in ["n1", "n2"] {
        ["n3", "n4"].iter().for_each(|other| cluster.network.block_link(informed, other));
    }
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n3", "n4"]);
    cluster.remove("n2", "n3");
    cluster.run(ms(500));
    put_with_quorum(&mut cluster, "n3", 2);
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);
}

fn a_later_write_survives_the_removal_of_one_of_its_holders(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.forget("n1", "ada");
    put_with_quorum(&mut cluster, "n2", 2);
    cluster.remove("n3", "n2");
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);
}

fn a_later_write_survives_a_requester_that_knows_no_other_clock(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.host("n1").set_clock_skew(HOUR_MS);
    cluster.restart("n1");
    cluster.wait_until_ready("n1");
    cluster.forget("n1", "ada");
    put_with_quorum(&mut cluster, "n2", 2);
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);
}

fn a_later_write_survives_when_versions_follow_a_counter(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    let create_put =
        |log_key: u64| Transaction::new("wal", log_key).put("t", "k", fields! { "n": 1 });
    cluster.names().iter().for_each(|name| _ = cluster.store(name).apply(create_put(1)).unwrap());
    cluster.run(ms(1000));
    cluster.isolate("n1");
    cluster.store("n1").apply(create_put(1000)).unwrap();
    cluster.forget("n1", "ada");
    put_with_quorum(&mut cluster, "n2", 2);
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);

    // With a majority, the forget also covers the feed's writes that have not arrived yet.
    let forget = cluster.forget("n1", "ada");
    assert!(forget.acknowledged && forget.version.0 > 1000, "{forget:?}");
}

fn an_earlier_write_of_the_majority_is_erased(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.run(ms(10_000));
    put_with_quorum(&mut cluster, "n2", 2);
    cluster.run(ms(10));
    cluster.forget("n1", "ada");
    heal_and_finish_forgets(&mut cluster);
    assert!(is_acknowledged(&cluster, "n1"));
    assert_erased(&cluster);
}

fn a_higher_write_that_missed_its_quorum_is_erased(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.isolate("n2");
    cluster.host("n3").set_clock_skew(HOUR_MS);
    cluster.put("n3", "ada", 2);
    cluster.forget("n1", "ada");
    cluster.network.heal();
    cluster.network.block_link("n2", "n3");
    cluster.run_until("n1 to finish", |cluster| is_acknowledged(cluster, "n1"));
    assert_erased(&cluster);
}

fn an_earlier_write_with_a_higher_version_prevents_acknowledgement_until_a_repeat(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.host("n2").set_clock_skew(HOUR_MS);
    put_with_quorum(&mut cluster, "n2", 2);
    cluster.forget("n1", "ada");
    heal_and_finish_forgets(&mut cluster);
    assert_superseded(&cluster);

    assert!(cluster.forget("n1", "ada").acknowledged);
    assert_erased(&cluster);
    for name in cluster.names() {
        let forgets = cluster.list_forgets(&name, "ada");
        assert_eq!(Vec::from_iter(forgets.iter().map(|forget| forget.acknowledged)), [true, true]);
    }
}

fn a_higher_write_of_the_majority_is_erased_while_the_caller_waits(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n1");
    cluster.host("n2").set_clock_skew(HOUR_MS);
    put_with_quorum(&mut cluster, "n2", 2);
    cluster.network.heal();
    assert!(cluster.forget("n1", "ada").acknowledged);
    assert_erased(&cluster);
}
