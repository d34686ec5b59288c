//! Joining, re-seeding and removal.

use applyonce::Markers;
use applyonce_mesh::{Config, Error, JoinSecret, Member, Node};
use applyonce_tests::{Engine, assert_fails, create_temp_directory, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};
use crate::forgets::{assert_erased, create_cluster_with_record, is_acknowledged};

on_each_engine!(
    a_new_cluster_starts_node_by_node,
    a_joining_member_that_knows_no_peer_waits_for_one,
    a_new_cluster_without_a_founder_is_ready_with_a_majority,
    a_member_that_has_lost_its_membership_file_too_waits_for_a_majority,
    a_founder_that_loses_its_store_before_its_first_contact_is_not_ready_alone,
    a_bootstrapping_member_that_is_connected_to_a_peer_waits_for_its_status,
    a_reseeded_first_member_does_not_become_a_cluster_of_one,
    the_membership_file_is_beside_the_store_by_default,
    a_wiped_restored_or_rolled_back_member_serves_nothing_until_it_has_caught_up,
    a_reseeded_member_joins_a_majority,
    a_joining_member_counts_towards_no_quorum_or_forget,
    a_mesh_whose_stores_are_all_lost_starts_from_one_backup,
    a_node_that_is_added_after_it_has_started_catches_up_first,
    a_removed_member_is_notified_and_stops_permanently,
    a_reseeded_member_never_trusts_a_removed_one,
    a_reseeded_member_does_not_sync_from_a_degraded_one,
    a_member_added_by_a_lost_node_introduces_itself,
    an_unknown_node_without_a_secret_is_not_admitted,
);

#[track_caller]
fn assert_not_ready(cluster: &mut Cluster, name: &str) {
    assert!(!cluster.get_status(name).is_ready);
    assert_fails!(cluster.write(name, |tx| tx.delete(TABLE, "ada")), Error::NotReady);
    let now = cluster.now;
    assert_fails!(cluster.node(name).forget(now, TABLE, b"ada", "", ""), Error::NotReady);
}

fn list_names(cluster: &mut Cluster, name: &str) -> Vec<String> {
    cluster.node(name).members().into_iter().map(|member| member.name).collect()
}

fn a_joining_member_that_knows_no_peer_waits_for_one(engine: Engine) {
    let mut cluster = Cluster::with_config(
        engine,
        1,
        |builder| builder,
        |config| {
            config.join_secret = Some(JoinSecret::new([1; 16]));
        },
    );
    for name in ["n2", "n3"] {
        cluster.join(name, "n1");
        cluster.wait_until_ready(name);
    }
    cluster.put("n1", "ada", 1);
    cluster.converge();
    cluster.isolate("n1");
    cluster.host("n1").wipe_store();
    cluster.host("n1").is_joining = true;
    std::fs::remove_file(cluster.host("n1").get_membership_file()).unwrap();
    for start in [Cluster::start, Cluster::restart, Cluster::reseed] {
        start(&mut cluster, "n1");
        cluster.run(ms(5000));
        assert_not_ready(&mut cluster, "n1");
    }
    cluster.network.heal();
    cluster.wait_until_ready("n1");
    assert!(cluster.has_record("n1", "ada"));
}

fn a_new_cluster_starts_node_by_node(engine: Engine) {
    let mut cluster =
        Cluster::create_stopped(engine, 5, |builder| builder, |config| config.is_founder = true);
    for (index, name) in cluster.names().iter().enumerate() {
        cluster.start(name);
        cluster.wait_until_ready(name);
        assert!(cluster.names()[..index].iter().all(|earlier| cluster.has_record(name, earlier)));
        cluster.put(name, name, index);
        cluster.run(ms(10));
    }
    cluster.converge();
}

fn a_new_cluster_without_a_founder_is_ready_with_a_majority(engine: Engine) {
    let mut cluster = Cluster::create_stopped(engine, 3, |builder| builder, |_| {});
    ["n1", "n2"].iter().for_each(|name| cluster.start(name));
    ["n1", "n2"].iter().for_each(|name| cluster.wait_until_ready(name));
    let written = cluster.put("n1", "ada", 1);
    assert!(cluster.wait_for_quorum("n1", written).quorum_met);
}

fn a_member_that_has_lost_its_membership_file_too_waits_for_a_majority(engine: Engine) {
    let mut cluster = Cluster::new(engine, 5);
    cluster.put("n1", "ada", 1);
    cluster.converge();
    for name in ["n4", "n5"] {
        ["n1", "n2", "n3"].iter().for_each(|other| cluster.network.block_link(name, other));
        cluster.host(name).wipe_store();
        std::fs::remove_file(cluster.host(name).get_membership_file()).unwrap();
    }
    for name in ["n4", "n5"] {
        cluster.start(name);
        cluster.run(ms(10_000));
        assert_not_ready(&mut cluster, name);
    }
    cluster.network.heal();
    cluster.wait_until_ready("n5");
    assert!(cluster.has_record("n5", "ada"));
}

fn a_founder_that_loses_its_store_before_its_first_contact_is_not_ready_alone(engine: Engine) {
    let mut cluster =
        Cluster::create_stopped(engine, 3, |builder| builder, |config| config.is_founder = true);
    cluster.start("n1");
    cluster.wait_until_ready("n1");
    cluster.put("n1", "ada", 1);
    cluster.reseed("n1");
    cluster.run(ms(10_000));
    assert_not_ready(&mut cluster, "n1");
    ["n2", "n3"].iter().for_each(|name| cluster.start(name));
    cluster.names().iter().for_each(|name| cluster.wait_until_ready(name));
}

fn a_bootstrapping_member_that_is_connected_to_a_peer_waits_for_its_status(engine: Engine) {
    let mut cluster =
        Cluster::create_stopped(engine, 2, |builder| builder, |config| config.is_founder = true);
    cluster.start("n2");
    cluster.node("n2").handle_new_connection("n1");
    cluster.run(ms(5000));
    assert_not_ready(&mut cluster, "n2");
    cluster.start("n1");
    cluster.wait_until_ready("n2");
}

fn a_reseeded_first_member_does_not_become_a_cluster_of_one(engine: Engine) {
    let mut cluster = Cluster::new(engine, 1);
    for name in ["n2", "n3"] {
        cluster.join(name, "n1");
        cluster.wait_until_ready(name);
    }
    cluster.put("n1", "ada", 1);
    cluster.converge();
    cluster.isolate("n1");
    cluster.reseed("n1");
    cluster.run(ms(10_000));
    assert_eq!(list_names(&mut cluster, "n1"), ["n1", "n2", "n3"]);
    assert_not_ready(&mut cluster, "n1");

    cluster.network.heal();
    cluster.wait_until_ready("n1");
    assert!(cluster.has_record("n1", "ada"));
    assert!(cluster.forget("n1", "ada").acknowledged);
    assert_erased(&cluster);
}

fn the_membership_file_is_beside_the_store_by_default(engine: Engine) {
    let directory = create_temp_directory();
    let path = directory.path().join("data");
    let file = directory.path().join("data.members");
    let start_node = || {
        let store = engine.builder(&path).node("a").open().unwrap();
        Node::new(ms(0), store, Config::new([Member::new("a", "")]), 1)
    };
    start_node().unwrap().add_member(Member::new("b", "")).unwrap();
    std::fs::remove_dir_all(&path).unwrap();
    assert_eq!(start_node().unwrap().members().len(), 2);

    let mut bytes = std::fs::read(&file).unwrap();
    bytes[12] ^= 1;
    std::fs::write(&file, bytes).unwrap();
    assert_fails!(start_node().map(drop), Error::MembershipFile { path, .. } if *path == file);
}

fn a_wiped_restored_or_rolled_back_member_serves_nothing_until_it_has_caught_up(engine: Engine) {
    for fault in ["wipe", "restore", "copy"] {
        let mut cluster = create_cluster_with_record(engine);
        let backup = cluster.host("n3").backup();
        let copy = cluster.host("n3").disk.copy();
        cluster.put("n1", "bob", 2);
        assert!(cluster.forget("n1", "ada").acknowledged);
        cluster.isolate("n3");
        match fault {
            "wipe" => cluster.host("n3").wipe_store(),
            "restore" => cluster.host("n3").restore(&backup, Markers::Waived),
            _ => cluster.host("n3").roll_back_to(copy),
        }
        for _ in 0..2 {
            cluster.restart("n3");
            cluster.run(ms(5000));
            assert_not_ready(&mut cluster, "n3");
            assert!(cluster.get_status("n3").is_joining);
        }
        cluster.network.heal();
        cluster.wait_until_ready("n3");
        assert!(
            cluster.has_record("n3", "bob") && !cluster.has_record("n3", "ada"),
            "after a {fault}"
        );
    }
}

fn a_reseeded_member_joins_a_majority(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.host("n1").crash();
    cluster.reseed("n3");
    cluster.wait_until_ready("n3");
    assert!(cluster.has_record("n3", "ada"));
}

fn a_joining_member_counts_towards_no_quorum_or_forget(engine: Engine) {
    let mut cluster = Cluster::with_config(engine, 3, crate::cluster::configure_short_log, |_| {});
    (0..50).for_each(|number| _ = cluster.put("n1", &number.to_string(), number));
    cluster.converge();
    cluster.hosts.values_mut().for_each(|host| host.maintain());
    cluster.reseed("n3");
    let job_index = cluster.wait_for_job("n3", "Install");
    cluster.host("n3").jobs[job_index].0 += ms(60_000);
    assert_eq!(cluster.forget("n1", "0").degraded, ["n3"]);

    cluster.isolate("n2");
    let written = cluster.put("n1", "ada", 1);
    assert_eq!(cluster.wait_for_quorum("n1", written).acks, 1);
    assert!(cluster.has_record("n3", "ada") && cluster.get_peer_status("n1", "n3").is_joining);
}

fn a_mesh_whose_stores_are_all_lost_starts_from_one_backup(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    let backup = cluster.host("n3").backup();
    cluster.host("n3").restore(&backup, Markers::Waived);
    ["n1", "n2"].iter().for_each(|name| cluster.reseed(name));
    cluster.run(ms(5000));
    assert_not_ready(&mut cluster, "n1");
    cluster.start("n3");
    for name in cluster.names() {
        cluster.wait_until_ready(&name);
        assert!(cluster.has_record(&name, "ada"));
    }
}

fn a_node_that_is_added_after_it_has_started_catches_up_first(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.create("n4", ["n1", "n2", "n3", "n4"].map(|name| Member::new(name, "")).into());
    cluster.start("n4");
    cluster.run(ms(3000));
    cluster.node("n1").add_member(Member::new("n4", "")).unwrap();
    cluster.run_until("n4 to find peers", |cluster| !cluster.hosts["n4"].is_ready());
    cluster.wait_until_ready("n4");
    assert!(cluster.has_record("n4", "ada"));
}

fn a_removed_member_is_notified_and_stops_permanently(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.remove("n3", "n1");
    cluster.run(ms(300));
    cluster.isolate("n3");
    for start in [|_: &mut Cluster, _: &str| {}, Cluster::restart, Cluster::reseed] {
        start(&mut cluster, "n3");
        cluster.run(ms(5000));
        let status = cluster.get_status("n3");
        assert!(status.is_removed && !status.is_ready);
        assert_fails!(cluster.write("n3", |tx| tx.delete(TABLE, "ada")), Error::Removed(_));
        assert_fails!(cluster.node("n3").remove_member("n1"), Error::Removed(_));
    }
}

/// n3 has not been notified of its removal, and still holds `ada`. n1 stops, and n2 is re-seeded.
fn assert_reseed_ignores_n3(cluster: &mut Cluster) {
    cluster.run_until("the forget", |cluster| is_acknowledged(cluster, "n1"));
    cluster.host("n1").crash();
    cluster.host("n2").wipe_store();
    cluster.run(ms(10));
    cluster.network.heal();
    cluster.start("n2");
    cluster.run(ms(10_000));
    assert_not_ready(cluster, "n2");
    assert_erased(cluster);

    cluster.start("n1");
    cluster.wait_until_ready("n2");
    assert_erased(cluster);
    assert_eq!(list_names(cluster, "n2"), ["n1", "n2"]);
}

fn a_reseeded_member_never_trusts_a_removed_one(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    cluster.remove("n3", "n1");
    cluster.forget("n1", "ada");
    assert_reseed_ignores_n3(&mut cluster);
    assert!(cluster.get_status("n3").is_removed);
}

fn a_reseeded_member_does_not_sync_from_a_degraded_one(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    cluster.forget("n1", "ada");
    cluster.isolate("n2");
    cluster.remove("n3", "n1");
    assert_reseed_ignores_n3(&mut cluster);
}

fn a_member_added_by_a_lost_node_introduces_itself(engine: Engine) {
    // Without a configured secret, n4 gets one at its first contact with n1.
    for (join_secret, contact) in [(Some(JoinSecret::new([7; 16])), ms(0)), (None, ms(10))] {
        let mut cluster = Cluster::with_config(
            engine,
            3,
            |builder| builder,
            |config| config.join_secret = join_secret,
        );
        cluster.put("n1", "ada", 1);
        cluster.converge();
        cluster.isolate("n1");
        cluster.join("n4", "n1");
        ["n2", "n3"].iter().for_each(|name| cluster.network.block_link("n4", name));
        if !contact.is_zero() {
            cluster.run(contact);
        }
        cluster.hosts.remove("n1");
        cluster.network.heal();
        cluster.wait_until_ready("n4");
        assert!(cluster.has_record("n4", "ada"));
        assert_eq!(list_names(&mut cluster, "n2"), ["n1", "n2", "n3", "n4"]);
    }
}

fn an_unknown_node_without_a_secret_is_not_admitted(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.config.join_secret = Some(JoinSecret::new([8; 16]));
    cluster.create("n4", ["n1", "n4"].map(|name| Member::new(name, "")).into());
    cluster.start("n4");
    cluster.network.captured_packets = Some(Vec::new());
    cluster.run(ms(3000));
    assert_eq!(list_names(&mut cluster, "n1"), ["n1", "n2", "n3"]);
    assert!(
        cluster.network.captured_packets.take().unwrap().iter().all(|packet| packet.to != "n4")
    );
}
