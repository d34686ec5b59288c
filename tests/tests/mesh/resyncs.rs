//! Snapshots concurrent with forgets: they restore no forgotten record, and erase no re-creation.

use applyonce::{InstallMode, Markers};
use applyonce_mesh::Error;
use applyonce_tests::{Engine, assert_fails, on_each_engine};

use crate::cluster::{Cluster, configure_short_log, ms};
use crate::forgets::{
    assert_erased, create_cluster_with_record, create_cluster_with_stale_forget, is_acknowledged,
};
use crate::host::EPOCH;

on_each_engine!(
    a_member_restored_to_the_middle_of_a_forget_keeps_a_re_creation,
    a_member_that_missed_the_end_of_a_forget_keeps_a_re_creation,
    a_snapshot_from_a_degraded_member_resurrects_nothing,
    a_member_seeded_during_a_degraded_forget_resurrects_nothing,
    a_slow_reseed_finishes_while_forgets_arrive,
    a_forget_during_an_install_waits_for_it_and_erases_what_it_installs,
    a_resync_from_an_unresponsive_member_fails_and_can_be_repeated,
    a_member_that_has_not_caught_up_replaces_no_other_store,
);

/// Requests a resync on n3 just as its partition heals, before it has received any message.
fn assert_resync_keeps_a_re_creation(cluster: &mut Cluster, mode: InstallMode) {
    cluster.put("n2", "ada", 2);
    cluster.run(ms(3010));
    cluster.network.heal();
    cluster.resync("n3", "n2", mode).unwrap();
    cluster.converge();
    assert!(cluster.has_record("n3", "ada"));
}

fn a_member_restored_to_the_middle_of_a_forget_keeps_a_re_creation(engine: Engine) {
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        let mut cluster = create_cluster_with_record(engine);
        cluster.request_forget("n3", "ada");
        let backup = cluster.host("n3").backup();
        cluster.run_until("the forget", |cluster| is_acknowledged(cluster, "n2"));
        cluster.isolate("n3");
        cluster.host("n3").restore(&backup, Markers::Waived);
        cluster.start("n3");
        assert_resync_keeps_a_re_creation(&mut cluster, mode);
    }
}

fn a_member_that_missed_the_end_of_a_forget_keeps_a_re_creation(engine: Engine) {
    let mut cluster = create_cluster_with_stale_forget(engine);
    assert_resync_keeps_a_re_creation(&mut cluster, InstallMode::Merge);
}

/// n3 has missed a forget, and has written `ada` again since.
fn create_cluster_with_degraded_forget(engine: Engine) -> Cluster {
    let mut cluster = create_cluster_with_record(engine);
    cluster.isolate("n3");
    assert_eq!(cluster.forget("n1", "ada").degraded, ["n3"]);
    cluster.put("n3", "ada", 2);
    cluster
}

fn assert_erased_and_writable(cluster: &mut Cluster) {
    cluster.run_until("the forget", |cluster| is_acknowledged(cluster, "n1"));
    assert_erased(cluster);
    cluster.put("n1", "ada", 3);
    cluster.converge();
    assert!(cluster.has_record("n3", "ada"));
}

fn a_snapshot_from_a_degraded_member_resurrects_nothing(engine: Engine) {
    let mut cluster = create_cluster_with_degraded_forget(engine);
    cluster.network.heal();
    cluster.resync("n1", "n3", InstallMode::Merge).unwrap();
    assert_erased_and_writable(&mut cluster);
}

fn a_member_seeded_during_a_degraded_forget_resurrects_nothing(engine: Engine) {
    let mut cluster = create_cluster_with_degraded_forget(engine);
    cluster.join("n4", "n1");
    cluster.network.block_link("n3", "n4");
    cluster.resync("n4", "n1", InstallMode::Merge).unwrap();
    cluster.network.heal();
    assert_erased_and_writable(&mut cluster);
}

fn a_slow_reseed_finishes_while_forgets_arrive(engine: Engine) {
    let mut cluster = Cluster::with_config(engine, 3, configure_short_log, |_| {});
    (0..50).for_each(|number| _ = cluster.put("n1", &number.to_string(), number));
    cluster.converge();
    cluster.hosts.values_mut().for_each(|host| host.maintain());
    cluster.reseed("n3");
    cluster.run_until("the install to begin", |cluster| {
        cluster.get_status("n3").installing_from.is_some()
    });
    let job_index = cluster.wait_for_job("n3", "Install");
    cluster.host("n3").jobs[job_index].0 += ms(20_000);
    let mut forget_count = 0;
    while !cluster.hosts["n3"].is_ready() {
        let started_at = cluster.now;
        cluster.forget("n1", &forget_count.to_string());
        assert!(cluster.now - started_at < ms(3000), "a forget waited for the install");
        cluster.run(ms(3000) - (cluster.now - started_at));
        forget_count += 1;
        assert!(forget_count < 10, "{:#?}", cluster.list_statuses());
    }
    assert!(forget_count >= 7, "n3 was ready during its install");
    cluster.run_until("the forgets", |cluster| cluster.get_status("n1").divergence == 0);
    cluster.converge();
    assert_eq!(cluster.snapshots, 1);
    assert_eq!(cluster.host("n3").find_secrets_in_files(), (forget_count..50).collect());
}

fn a_forget_during_an_install_waits_for_it_and_erases_what_it_installs(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.run(ms(1000));
    cluster.max_job_delay_ms = 1000;
    cluster.node("n1").resync("n3", InstallMode::Merge).unwrap();
    let job_index = cluster.wait_for_job("n1", "Install");
    let (_, install) = cluster.host("n1").jobs.remove(job_index);

    cluster.isolate("n3");
    cluster.host("n3").set_clock_skew(3_600_000);
    cluster.put("n3", "ada", 2);
    let snapshot = cluster.host("n3").backup();
    cluster.hosts.remove("n3");
    cluster.node("n2").remove_member("n3").unwrap();
    cluster.request_forget("n2", "ada");
    cluster.run(ms(5000));
    assert!(!is_acknowledged(&cluster, "n2"));

    let now = cluster.now;
    cluster.node("n1").finish_job(now, install.run(|_| Ok(&snapshot[..])));
    assert!(cluster.store("n1").view().highest_version().unwrap().0 > EPOCH + 3_600_000_000);
    cluster.run_until("the forget", |cluster| is_acknowledged(cluster, "n2"));
    assert_erased(&cluster);
}

fn a_resync_from_an_unresponsive_member_fails_and_can_be_repeated(engine: Engine) {
    let mut cluster = create_cluster_with_record(engine);
    cluster.network.block_one_way("n1", "n3");
    let result = cluster.resync("n1", "n3", InstallMode::Replace);
    assert!(assert_fails!(result, Error::SourceTimeout(name) if name == "n3").is_retryable());
    assert_eq!((cluster.snapshots, cluster.get_status("n1").installing_from), (0, None));

    cluster.network.heal();
    cluster.resync("n1", "n3", InstallMode::Replace).unwrap();
}

fn a_member_that_has_not_caught_up_replaces_no_other_store(engine: Engine) {
    let mut cluster = Cluster::with_config(engine, 2, configure_short_log, |_| {});
    (0..50).for_each(|number| _ = cluster.put("n1", &number.to_string(), number));
    cluster.converge();
    cluster.hosts.values_mut().for_each(|host| host.maintain());
    cluster.reseed("n2");
    let job_index = cluster.wait_for_job("n2", "Install");
    cluster.host("n2").jobs[job_index].0 += ms(60_000);

    let result = cluster.resync("n1", "n2", InstallMode::Replace);
    assert!(cluster.has_record("n1", "0"), "n1 has lost the only copy of the records");
    assert_fails!(result, Error::Refused(_));
    cluster.wait_until_ready("n2");
    cluster.resync("n1", "n2", InstallMode::Replace).unwrap();
    assert!(cluster.has_record("n1", "0"));
}
