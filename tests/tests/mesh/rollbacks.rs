//! A machine that is rolled back while it runs, and so forks its origin.

use applyonce::{InstallMode, Version};
use applyonce_mesh::Written;
use applyonce_tests::{Engine, get_integer, on_each_engine};

use crate::cluster::{Cluster, TABLE, configure_short_log, ms};

on_each_engine!(
    a_peer_on_the_other_branch_does_not_count_and_no_write_is_lost,
    acknowledged_writes_on_both_branches_survive,
    branches_are_joined_after_every_log_is_pruned,
    a_branch_that_has_spread_through_a_snapshot_counts_once,
    two_forks_in_opposite_partitions_are_joined,
    a_fork_is_joined_while_a_member_is_unreachable,
    the_horizon_waits_for_a_fork_to_be_joined,
    a_write_below_the_horizon_misses_its_quorum_and_is_discarded,
    a_forget_after_a_rollback_is_a_new_one,
);

fn add(cluster: &mut Cluster, name: &str, amount: i64) -> Written<()> {
    cluster.write(name, |tx| tx.add(TABLE, "ada", "n", amount)).unwrap()
}

fn add_repeatedly(cluster: &mut Cluster, amount: i64, count: usize) {
    for _ in 0..count {
        add(cluster, "n1", amount);
    }
}

#[track_caller]
fn add_with_quorum(cluster: &mut Cluster, name: &str, amount: i64) {
    let written = add(cluster, name, amount);
    assert!(cluster.wait_for_quorum(name, written).quorum_met);
}

fn has_sum(cluster: &Cluster, name: &str, expected: i64) -> bool {
    let sum = get_integer(cluster.store(name).get(TABLE, "ada"), "n");
    cluster.hosts[name].is_ready() && sum == Some(expected)
}

fn get_horizon(cluster: &Cluster, name: &str) -> Option<Version> {
    cluster.get_status(name).horizon.effective
}

fn partition(cluster: &mut Cluster, side: &[&str]) {
    cluster.network.heal();
    for other in cluster.names().iter().filter(|name| !side.contains(&name.as_str())) {
        side.iter().for_each(|name| cluster.network.block_link(name, other));
    }
}

fn prune_logs(cluster: &mut Cluster) {
    for name in cluster.names() {
        for number in 0..30 {
            cluster.put(&name, "padding", number);
        }
        cluster.host(&name).maintain();
    }
}

#[track_caller]
fn assert_converges_to(cluster: &mut Cluster, expected: i64) {
    cluster.network.heal();
    let has_expected_sums =
        |cluster: &Cluster| cluster.names().iter().all(|name| has_sum(cluster, name, expected));
    cluster.run_until("the expected sum", has_expected_sums);
    cluster.run(ms(20_000));
    cluster.converge();
    assert!(has_expected_sums(cluster));
    let mut peers = cluster.list_statuses().into_iter().flat_map(|status| status.peers);
    assert!(peers.all(|peer| peer.stuck_here.is_empty() && peer.stuck_there.is_empty()));

    let snapshot_count = cluster.snapshots;
    cluster.run(ms(10_000));
    assert_eq!(cluster.snapshots, snapshot_count, "the members keep installing snapshots");
}

fn a_peer_on_the_other_branch_does_not_count_and_no_write_is_lost(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    let snapshot = cluster.snapshot_machine("n1");
    cluster.wait_until_ready("n1");
    let first = add(&mut cluster, "n1", 1).committed.identity.unwrap();
    add_repeatedly(&mut cluster, 1, 199);
    cluster.converge();
    cluster.run(ms(500));

    cluster.roll_back_machine("n1", snapshot);
    let written = add(&mut cluster, "n1", 1000);
    let second = written.committed.identity.clone().unwrap();
    assert_eq!(second.origin, first.origin);
    add_repeatedly(&mut cluster, 1000, 299);
    assert!(!cluster.wait_for_quorum("n1", written).quorum_met);
    assert_converges_to(&mut cluster, 300_200);
    assert_ne!(second.log_key, first.log_key);
}

fn acknowledged_writes_on_both_branches_survive(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.isolate("n3");
    let snapshot = cluster.snapshot_machine("n1");
    add_with_quorum(&mut cluster, "n1", 1);

    cluster.run(ms(10));
    partition(&mut cluster, &["n2"]);
    cluster.roll_back_machine("n1", snapshot);
    add_with_quorum(&mut cluster, "n1", 10);
    cluster.restart("n1");
    assert_converges_to(&mut cluster, 11);
}

fn branches_are_joined_after_every_log_is_pruned(engine: Engine) {
    for (first_count, second_count) in [(5, 2), (2, 5), (3, 3)] {
        let mut cluster = Cluster::with_config(engine, 3, configure_short_log, |_| {});
        let snapshot = cluster.snapshot_machine("n1");
        add_repeatedly(&mut cluster, 1, first_count);
        cluster.converge();

        cluster.isolate("n1");
        cluster.roll_back_machine("n1", snapshot);
        add_repeatedly(&mut cluster, 10, second_count);
        cluster.restart("n1");
        prune_logs(&mut cluster);
        assert_converges_to(&mut cluster, (first_count + 10 * second_count) as i64);
    }
}

fn a_branch_that_has_spread_through_a_snapshot_counts_once(engine: Engine) {
    let mut cluster = Cluster::new(engine, 4);
    partition(&mut cluster, &["n1", "n2"]);
    let snapshot = cluster.snapshot_machine("n1");
    add(&mut cluster, "n1", 1);
    cluster.run(ms(1000));
    partition(&mut cluster, &["n1", "n3"]);
    cluster.roll_back_machine("n1", snapshot);
    add(&mut cluster, "n1", 10);
    cluster.run(ms(1000));

    // Each branch is then held by a member that has no log entry for it.
    cluster.resync("n4", "n2", InstallMode::Replace).unwrap();
    cluster.resync("n2", "n4", InstallMode::Replace).unwrap();
    cluster.resync("n3", "n1", InstallMode::Replace).unwrap();
    assert_converges_to(&mut cluster, 11);
}

fn two_forks_in_opposite_partitions_are_joined(engine: Engine) {
    let mut cluster = Cluster::new(engine, 4);
    let snapshots = ["n1", "n2"].map(|name| (name, cluster.snapshot_machine(name)));
    partition(&mut cluster, &["n1", "n3"]);
    add(&mut cluster, "n1", 1);
    add(&mut cluster, "n2", 10);
    cluster.run(ms(1000));

    partition(&mut cluster, &["n1", "n4"]);
    for (name, snapshot) in snapshots {
        cluster.roll_back_machine(name, snapshot);
    }
    add(&mut cluster, "n1", 100);
    add(&mut cluster, "n2", 1000);
    cluster.run(ms(5000));
    partition(&mut cluster, &["n1", "n3"]);
    cluster.run(ms(5000));
    assert_converges_to(&mut cluster, 1111);
}

fn a_fork_is_joined_while_a_member_is_unreachable(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    cluster.isolate("n3");
    let snapshot = cluster.snapshot_machine("n1");
    add_with_quorum(&mut cluster, "n1", 1);
    cluster.run(ms(500));
    cluster.roll_back_machine("n1", snapshot);
    add(&mut cluster, "n1", 10);
    cluster
        .run_until("the join", |cluster| has_sum(cluster, "n1", 11) && has_sum(cluster, "n2", 11));
    add_with_quorum(&mut cluster, "n1", 100);
    assert_converges_to(&mut cluster, 111);
}

fn create_cluster_with_short_horizon(engine: Engine) -> Cluster {
    Cluster::with_config(
        engine,
        3,
        |builder| builder,
        |config| {
            config.horizon_delay = Some(ms(1000));
        },
    )
}

fn the_horizon_waits_for_a_fork_to_be_joined(engine: Engine) {
    let mut cluster = create_cluster_with_short_horizon(engine);
    cluster.isolate("n3");
    let snapshot = cluster.snapshot_machine("n1");
    add_with_quorum(&mut cluster, "n1", 1);
    cluster.run(ms(10));
    partition(&mut cluster, &["n2"]);
    cluster.roll_back_machine("n1", snapshot);
    add_repeatedly(&mut cluster, 10, 3);
    cluster.run(ms(5000));

    // The receipts of n1 and n3 cover those of n2, and the snapshots are slow.
    cluster.max_job_delay_ms = 5000;
    cluster.network.heal();
    cluster.run_until("a horizon", |cluster| {
        cluster.names().iter().any(|name| get_horizon(cluster, name).is_some())
    });
    assert!(cluster.names().iter().all(|name| has_sum(&cluster, name, 31)));
}

fn a_write_below_the_horizon_misses_its_quorum_and_is_discarded(engine: Engine) {
    // The peers' receipts cover the late write only if the first branch is longer.
    for (author, late_count) in [("n1", 1), ("n1", 4), ("n2", 1)] {
        let mut cluster = create_cluster_with_short_horizon(engine);
        let snapshot = cluster.snapshot_machine("n1");
        cluster.run(ms(1000));
        add(&mut cluster, author, 1);
        let version = add(&mut cluster, author, 1).committed.version;
        cluster.run_until("the horizon", |cluster| {
            cluster.names().iter().all(|name| get_horizon(cluster, name) >= Some(version))
        });
        cluster.hosts.values_mut().for_each(|host| host.maintain());

        // A snapshot of a machine's memory includes its clock.
        cluster.host("n1").set_clock(snapshot.clock);
        cluster.roll_back_machine("n1", snapshot);
        add_repeatedly(&mut cluster, 10, late_count - 1);
        let late = add(&mut cluster, "n1", 10);
        assert!(late.committed.version < version);
        assert!(!cluster.wait_for_quorum("n1", late).quorum_met);
        assert_converges_to(&mut cluster, 2);
        let counts = cluster.list_statuses().into_iter().map(|status| status.discarded_count);
        assert!(author == "n1" || counts.max() == Some(1));
        add_with_quorum(&mut cluster, "n1", 100);
        assert_converges_to(&mut cluster, 102);
    }
}

fn a_forget_after_a_rollback_is_a_new_one(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    let snapshot = cluster.snapshot_machine("n1");
    assert!(cluster.forget("n1", "ada").acknowledged);
    cluster.put("n2", "ada", 1);
    cluster.converge();

    cluster.roll_back_machine("n1", snapshot);
    cluster.request_forget("n1", "ada");
    cluster.run_until("both forgets", |cluster| {
        cluster.list_forgets("n2", "ada").iter().filter(|forget| forget.acknowledged).count() == 2
    });
    crate::forgets::assert_erased(&cluster);
}
