//! Cluster-wide forgets.

use applyonce::{Markers, fields};
use applyonce_mesh::{Error, Event, QuorumMiss};
use applyonce_tests::{Engine, assert_fails, on_each_engine, read_transactions};
use fastrand::Rng;

use crate::cluster::{Cluster, TABLE, ms};
use crate::network::{Faults, Network};

on_each_engine!(
    an_acknowledged_forget_is_erased_on_every_member,
    the_barrier_refuses_writes_to_its_key_alone,
    a_write_that_a_pending_forget_erases_misses_its_quorum,
    a_forget_waits_until_every_member_knows_of_a_removal,
    concurrent_forgets_share_their_purges,
    a_returning_member_leaves_no_store_a_pending_purge,
    a_member_with_a_higher_version_adds_a_further_tombstone,
    another_member_finishes_a_degraded_forget_when_the_absent_one_returns,
    removing_the_absent_member_finishes_a_degraded_forget,
    a_forget_waits_for_a_member_that_only_another_knows_of,
    a_restored_member_learns_of_forgets_before_it_is_ready_and_purges,
    a_member_that_starts_alone_is_ready_after_the_barrier_timeout,
    a_member_that_missed_the_end_of_a_forget_keeps_a_re_creation,
    a_new_member_that_receives_a_forget_late_keeps_a_re_creation,
    a_write_from_before_a_forget_is_erased_even_if_its_sender_never_reports,
    a_member_that_joins_after_the_barrier_keeps_its_own_re_creation,
    verified_reads_fail_closed,
);

/// Three members that all hold secret 1 under `ada`.
pub fn create_cluster_with_record(engine: Engine) -> Cluster {
    let mut cluster = Cluster::new(engine, 3);
    cluster.put("n1", "ada", 1);
    cluster.converge();
    assert!(cluster.host("n3").find_secrets_in_files().contains(&1));
    cluster
}

#[track_caller]
pub fn assert_erased(cluster: &Cluster) {
    for (name, host) in cluster.list_members() {
        assert!(!cluster.has_record(name, "ada"), "{name} has the record");
        assert_eq!(host.find_secrets_in_files(), [].into(), "in the files of {name}");
    }
}

pub fn is_acknowledged(cluster: &Cluster, name: &str) -> bool {
    cluster.list_forgets(name, "ada").iter().any(|forget| forget.acknowledged)
}

fn an_acknowledged_forget_is_erased_on_every_member(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    let forget = cluster.forget("n2", "ada");
    assert!(forget.acknowledged && forget.degraded.is_empty());
    assert_eq!(Vec::from_iter(forget.erased_on.into_keys()), cluster.names());
    assert_erased(&cluster);

    cluster.put("n3", "ada", 2);
    cluster.converge();
    assert!(cluster.has_record("n1", "ada"));
}

fn the_barrier_refuses_writes_to_its_key_alone(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    cluster.request_forget("n1", "ada");
    cluster.run(ms(10_000));
    cluster.restart("n2");
    cluster.run(ms(10_000));
    for name in ["n1", "n2"] {
        let rejected = cluster.write(name, |tx| tx.put(TABLE, "ada", fields! { "n": 1 }));
        assert!(assert_fails!(rejected, Error::Barrier).is_retryable());
        assert!(!cluster.has_record(name, "ada"));
        cluster.put(name, "bob", 2);
    }
    cluster.network.heal();
    cluster.run_until("n2 to finish", |cluster| is_acknowledged(cluster, "n2"));
    cluster.put("n2", "ada", 3);
    cluster.converge();
    assert!(cluster.has_record("n3", "ada"));
}

fn a_write_that_a_pending_forget_erases_misses_its_quorum(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n3"]);
    let erased = cluster.put("n3", "ada", 2);
    let kept = cluster.put("n3", "bob", 3);
    cluster.network.heal();
    let quorum = cluster.wait_for_quorum("n3", erased);
    assert_eq!((quorum.quorum_met, quorum.reason), (false, Some(QuorumMiss::Forgotten)));
    assert!(cluster.wait_for_quorum("n3", kept).quorum_met);
    cluster.converge();
    assert!(!cluster.has_record("n1", "ada") && cluster.has_record("n1", "bob"));
}

/// n4 could otherwise take a write from n5, and raise the tombstone above the re-creation.
fn a_forget_waits_until_every_member_knows_of_a_removal(engine: Engine) {
    let mut cluster = Cluster::new(engine, 5);
    cluster.isolate("n5");
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n5"]);
    cluster.run(ms(500));
    cluster.isolate("n4");
    cluster.remove("n5", "n1");
    cluster.run(ms(3000));
    assert_eq!(cluster.list_forgets("n1", "ada")[0].degraded, ["n4"]);

    cluster.network.heal();
    cluster.run_until("n1 to finish", |cluster| is_acknowledged(cluster, "n1"));
    assert_eq!(cluster.list_forgets("n1", "ada")[0].removed_members, ["n5"]);
}

fn a_returning_member_leaves_no_store_a_pending_purge(engine: Engine) {
    for seed in 0..8 {
        let mut cluster = create_cluster_with_record(engine);
        cluster.host("n3").crash();
        cluster.forget("n1", "ada");
        cluster.network = Network::new(Rng::with_seed(seed));
        cluster.network.faults = Faults { delay: 50, max_delay_ms: 100, ..Faults::default() };
        cluster.start("n3");
        cluster.run_until("n1 to finish", |cluster| is_acknowledged(cluster, "n1"));
        cluster.converge();
        assert_eq!(cluster.store("n1").view().pending_forgets().unwrap().count(), 0);
        // A marker raised by a write of n3's own could reach n1 after its purge, and need another.
        assert_eq!(read_transactions(cluster.store("n1")).len(), 2);
    }
}

fn concurrent_forgets_share_their_purges(engine: Engine) {
    let mut cluster = Cluster::new(engine, 2);
    for number in 0..100 {
        cluster.request_forget("n1", &number.to_string());
        cluster.request_forget("n1", &format!("{number}b"));
        cluster.run(ms(5));
    }
    cluster.run_until("the forgets", |cluster| cluster.get_status("n1").divergence == 0);
    let view = cluster.store("n2").view();
    let mut purges: Vec<_> = view.forgets().map(|forget| forget.unwrap().purge.unwrap()).collect();
    purges.dedup();
    assert!(purges.len() <= 10, "200 forgets took {} purges", purges.len());
}

fn a_member_with_a_higher_version_adds_a_further_tombstone(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.host("n3").set_clock_skew(3_600_000);
    let ahead = cluster.put("n3", "ada", 2).committed.version;
    let forget = cluster.forget("n1", "ada");
    assert!(forget.acknowledged && forget.version > ahead);
    assert_erased(&cluster);
    cluster.converge();
    assert_erased(&cluster);
}

fn another_member_finishes_a_degraded_forget_when_the_absent_one_returns(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    cluster.host("n3").set_clock_skew(3_600_000);
    cluster.put("n3", "ada", 2);
    let forget = cluster.forget("n1", "ada");
    assert_eq!((forget.acknowledged, forget.degraded), (false, vec!["n3".into()]));
    assert_eq!(cluster.get_status("n2").divergence, 1);

    cluster.restart("n2");
    cluster.network.heal();
    cluster.network.block_link("n1", "n3");
    cluster.run_until("n2 to finish", |cluster| is_acknowledged(cluster, "n2"));
    assert_erased(&cluster);
    assert_eq!(cluster.get_status("n2").divergence, 0);

    cluster.put("n2", "ada", 3);
    cluster.converge();
    assert!(cluster.list_statuses().iter().all(|status| status.divergence == 0));
}

fn removing_the_absent_member_finishes_a_degraded_forget(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.hosts.remove("n3");
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n3"]);
    cluster.host("n1").crash();
    cluster.run(ms(3000));
    assert_eq!(cluster.get_status("n2").pending_forgets[0].degraded, ["n3"]);

    cluster.node("n2").remove_member("n3").unwrap();
    cluster.run_until("n2 to finish", |cluster| is_acknowledged(cluster, "n2"));
    assert_erased(&cluster);
}

fn a_forget_waits_for_a_member_that_only_another_knows_of(engine: Engine) {
    // So short that the forget could end before the next status announces n4.
    let mut cluster = Cluster::with_config(
        engine,
        3,
        |builder| builder,
        |config| config.barrier_timeout = ms(50),
    );
    cluster.network.block_one_way("n3", "n1");
    cluster.network.block_one_way("n3", "n2");
    cluster.join("n4", "n3");
    cluster.network.block_link("n4", "n1");
    cluster.network.block_link("n4", "n2");
    cluster.run(ms(20));
    cluster.network.heal();
    cluster.isolate("n4");

    assert_eq!(cluster.forget("n1", "ada").degraded, ["n4"]);
    cluster.network.heal();
    cluster.run_until("n1 to finish", |cluster| is_acknowledged(cluster, "n1"));
    assert_erased(&cluster);
}

fn a_restored_member_learns_of_forgets_before_it_is_ready_and_purges(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    let backup = cluster.host("n3").backup();
    assert!(cluster.forget("n1", "ada").acknowledged);
    cluster.run(ms(1000));
    cluster.host("n3").restore(&backup, Markers::Waived);
    cluster.start("n3");
    assert!(cluster.has_record("n3", "ada") && !cluster.get_status("n3").is_ready);

    let started_at = cluster.now;
    cluster.wait_for_event("n3", |event| matches!(event, Event::Ready).then_some(()));
    assert!(!cluster.has_record("n3", "ada") && cluster.now - started_at < ms(100));
    cluster.run(ms(100));
    assert_erased(&cluster);
    assert!(is_acknowledged(&cluster, "n3"));
}

fn a_member_that_starts_alone_is_ready_after_the_barrier_timeout(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    cluster.restart("n3");
    let started_at = cluster.now;
    cluster.wait_for_event("n3", |event| matches!(event, Event::Ready).then_some(()));
    assert_eq!(cluster.now - started_at, ms(2000));
}

/// n1 and n2 have completed a forget and restarted. n3 has purged, but has not received n2's
/// confirmation.
pub fn create_cluster_with_stale_forget(engine: Engine) -> Cluster {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n2");
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n2"]);
    cluster.network.heal();
    cluster.isolate("n3");
    cluster.run_until("n2 to finish", |cluster| {
        is_acknowledged(cluster, "n1") && is_acknowledged(cluster, "n2")
    });
    cluster.run(ms(3000));
    ["n1", "n2"].iter().for_each(|name| cluster.restart(name));
    cluster
}

fn a_member_that_missed_the_end_of_a_forget_keeps_a_re_creation(engine: Engine) {
    for seed in 0..4 {
        let mut cluster = create_cluster_with_stale_forget(engine);
        cluster.put("n2", "ada", 2);
        cluster.network = Network::new(Rng::with_seed(seed));
        cluster.network.faults.loss = 30;
        cluster.run_until("n3 to finish", |cluster| is_acknowledged(cluster, "n3"));
        cluster.converge();
        assert!(cluster.has_record("n3", "ada"));
    }
}

fn a_new_member_that_receives_a_forget_late_keeps_a_re_creation(engine: Engine) {
    let mut cluster = create_cluster_with_stale_forget(engine);
    cluster.put("n2", "ada", 2);
    cluster.join("n4", "n1");
    cluster.network.block_link("n3", "n4");
    cluster.run_until("n4 to catch up", |cluster| cluster.has_record("n4", "ada"));

    cluster.network.heal();
    ["n1", "n2"].iter().for_each(|name| cluster.network.block_link("n3", name));
    cluster.restart("n3");
    cluster.run(ms(3000));
    cluster.network.heal();
    cluster.converge();
    assert!(cluster.has_record("n4", "ada"));
}

fn a_write_from_before_a_forget_is_erased_even_if_its_sender_never_reports(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.host("n3").set_clock_skew(3_600_000);
    cluster.put("n3", "ada", 2);
    cluster.request_forget("n1", "ada");
    cluster.step(cluster.now);
    cluster.hosts.remove("n3");
    cluster.run(ms(100));
    cluster.node("n1").remove_member("n3").unwrap();
    cluster.run_until("n1 to finish", |cluster| is_acknowledged(cluster, "n1"));
    assert_erased(&cluster);
}

fn a_member_that_joins_after_the_barrier_keeps_its_own_re_creation(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.max_job_delay_ms = 10_000;
    cluster.request_forget("n1", "ada");
    cluster.run(ms(10));
    assert!(!is_acknowledged(&cluster, "n1"), "the purges are still running");
    cluster.join("n4", "n1");
    cluster.wait_until_ready("n4");
    assert_fails!(cluster.write("n4", |tx| tx.delete(TABLE, "ada")), Error::Barrier);
    cluster.run_until("n4 to finish", |cluster| is_acknowledged(cluster, "n4"));
    cluster.put("n4", "ada", 2);
    cluster.converge();
    assert!(cluster.has_record("n1", "ada"));
}

fn verified_reads_fail_closed(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    let verify = |cluster: &mut Cluster| {
        let now = cluster.now;
        cluster.node("n3").verify_erasure(now, ms(1000))
    };
    cluster.run(ms(1000));
    verify(&mut cluster).unwrap();

    cluster.isolate("n3");
    cluster.forget("n1", "ada");
    assert!(cluster.has_record("n3", "ada"));
    assert_fails!(verify(&mut cluster), Error::Unverified(members) if *members == ["n1", "n2"]);
    cluster.restart("n3");
    assert_fails!(verify(&mut cluster), Error::Unverified(_));

    cluster.network.heal();
    while verify(&mut cluster).is_err() {
        assert!(cluster.now < ms(10_000));
        cluster.run(ms(1));
    }
    assert!(!cluster.has_record("n3", "ada"));
}
