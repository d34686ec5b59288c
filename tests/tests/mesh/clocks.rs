//! Clocks that are far off.

use std::time::Duration;

use applyonce::InstallMode;
use applyonce_mesh::Error;
use applyonce_tests::{Engine, assert_fails, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};
use crate::host::{EPOCH, FAR_SKEW_MS};

on_each_engine!(
    a_member_far_from_its_peers_clocks_refuses_writes,
    the_mesh_continues_after_a_write_under_a_clock_400_days_ahead,
    maximum_timeouts_do_not_overflow,
);

fn a_member_far_from_its_peers_clocks_refuses_writes(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    for skew_ms in [FAR_SKEW_MS, -FAR_SKEW_MS] {
        cluster.host("n3").set_clock_skew(skew_ms);
        cluster.run(ms(400));
        let rejected = cluster.write("n3", |tx| tx.delete(TABLE, "ada"));
        assert_fails!(rejected, Error::ClockSkew { offset_ms, .. } if offset_ms.abs_diff(skew_ms) < 10);
        assert!(cluster.get_status("n3").clock_skew_ms.is_some());
        let written = cluster.put("n1", "ada", 1);
        assert!(cluster.wait_for_quorum("n1", written).quorum_met);
    }
    // Its last reading of n2's clock still tells n1 that n3's is the wrong one.
    cluster.host("n2").crash();
    cluster.run(ms(5000));
    cluster.put("n1", "ada", 2);

    cluster.host("n3").set_clock_skew(0);
    cluster.run(ms(400));
    cluster.put("n3", "ada", 3);
}

fn the_mesh_continues_after_a_write_under_a_clock_400_days_ahead(engine: Engine) {
    let mut cluster = Cluster::with_config(
        engine,
        3,
        |builder| builder,
        |config| config.horizon_delay = Some(ms(1000)),
    );
    cluster.isolate("n3");
    cluster.host("n3").set_clock_skew(FAR_SKEW_MS);
    cluster.put("n3", "ada", 1);
    cluster.run(ms(5000));
    cluster.host("n3").set_clock_skew(0);
    cluster.network.heal();
    cluster.run(ms(500));

    let written = cluster.put("n3", "bob", 2);
    let version = written.committed.version;
    assert_eq!(version.0, EPOCH + cluster.now.as_micros() as u64);
    assert!(cluster.wait_for_quorum("n3", written).quorum_met);
    cluster.converge();
    assert!(cluster.has_record("n1", "ada"));

    assert!(cluster.forget("n1", "ada").acknowledged);
    assert!(cluster.hosts.values().all(|host| host.find_secrets_in_files() == [2].into()));
    cluster.put("n2", "ada", 3);
    cluster.run_until("the horizon", |cluster| {
        cluster.get_status("n2").horizon.effective >= Some(version)
    });
    cluster.converge();
    assert!(cluster.has_record("n3", "ada"));
    let now = EPOCH + cluster.now.as_micros() as u64;
    assert!(cluster.list_statuses().iter().all(|status| status.horizon.promised.unwrap().0 <= now));
}

fn maximum_timeouts_do_not_overflow(engine: Engine) {
    let configure = |config: &mut applyonce_mesh::Config| {
        config.barrier_timeout = Duration::MAX;
        config.peer_timeout = Duration::MAX;
        config.retry_interval = Duration::MAX;
        config.spare_peer_delay = Duration::MAX;
    };
    let mut cluster = Cluster::with_config(engine, 2, |builder| builder, configure);
    cluster.put("n1", "ada", 1);
    assert!(cluster.forget("n1", "ada").acknowledged);
    cluster.resync("n2", "n1", InstallMode::Merge).unwrap();
}
