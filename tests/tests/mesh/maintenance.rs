//! Background work: horizon agreement and digest comparison.

use applyonce::{InstallMode, Markers, State, Transaction, fields};
use applyonce_tests::{Engine, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};

on_each_engine!(
    the_horizon_waits_for_an_absent_member_and_then_collects,
    the_horizon_waits_for_a_write_that_its_restored_author_has_lost,
    one_fast_clock_does_not_block_a_new_member,
    a_digest_mismatch_is_detected_and_a_resync_repairs_it,
    divergence_is_narrowed_to_keys_under_continuous_load,
);

fn create_cluster_with_short_horizon(engine: Engine) -> Cluster {
    Cluster::with_config(
        engine,
        3,
        |builder| builder,
        |config| config.horizon_delay = Some(ms(1000)),
    )
}

fn the_horizon_waits_for_an_absent_member_and_then_collects(engine: Engine) {
    let mut cluster = create_cluster_with_short_horizon(engine);
    cluster.isolate("n3");
    cluster.put("n3", "ada", 1);
    cluster.run(ms(10));
    let deleted = cluster.write("n1", |tx| tx.delete(TABLE, "ada")).unwrap().committed.version;
    cluster.run(ms(5000));
    let get_state_after_maintenance = |cluster: &mut Cluster| {
        cluster.host("n1").maintain();
        cluster.store("n1").get(TABLE, "ada").unwrap().state()
    };
    let horizon = cluster.get_status("n1").horizon;
    assert_eq!((horizon.promised, horizon.effective), (Some(deleted), None));
    assert_eq!(horizon.waiting_for, ["n3"]);
    assert_eq!(get_state_after_maintenance(&mut cluster), State::Deleted);

    cluster.network.heal();
    cluster.run_until("the horizon", |cluster| {
        cluster.get_status("n1").horizon.effective == Some(deleted)
    });
    assert_eq!(get_state_after_maintenance(&mut cluster), State::Absent);
    cluster.converge();
    assert!(!cluster.has_record("n3", "ada"));
}

fn the_horizon_waits_for_a_write_that_its_restored_author_has_lost(engine: Engine) {
    let mut cluster = create_cluster_with_short_horizon(engine);
    let backup = cluster.host("n2").backup();
    cluster.isolate("n2");
    cluster.put("n2", "ada", 1);
    cluster.run(ms(10));
    cluster.put("n1", "bob", 2);
    cluster.run(ms(5000));

    // n3 receives the write only after its promise, while n1 is isolated.
    cluster.network.heal();
    cluster.isolate("n1");
    cluster.run_until("the write to reach n3", |cluster| cluster.has_record("n3", "ada"));
    cluster.host("n2").restore(&backup, Markers::Waived);
    cluster.start("n2");
    cluster.network.heal();
    cluster.isolate("n3");
    cluster.run(ms(4000));
    cluster.network.heal();
    cluster.isolate("n1");
    cluster.run(ms(4000));
    // n1 can receive but not send, so its peers send it only statuses.
    cluster.network.heal();
    ["n2", "n3"].iter().for_each(|name| cluster.network.block_one_way("n1", name));
    cluster.run(ms(1000));
    assert_eq!(cluster.get_status("n1").horizon.effective, None);

    cluster.network.heal();
    cluster.converge();
    assert!(cluster.has_record("n1", "ada"));
}

fn one_fast_clock_does_not_block_a_new_member(engine: Engine) {
    let mut cluster = create_cluster_with_short_horizon(engine);
    cluster.host("n3").set_clock_skew(3_600_000);
    cluster.put("n3", "ada", 1);
    cluster.run(ms(5000));
    assert!(cluster.get_status("n1").horizon.effective.is_some());
    cluster.join("n4", "n1");
    cluster.host("n4").set_clock_skew(-3_600_000);
    cluster.wait_until_ready("n4");
    cluster.put("n4", "bob", 2);
    cluster.converge();
}

fn a_digest_mismatch_is_detected_and_a_resync_repairs_it(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    for (name, value) in [("n1", 1), ("n2", 1), ("n3", 2)] {
        let transaction = Transaction::new("feed", 1).put(TABLE, "ada", fields! { "n": value });
        cluster.store(name).apply(&transaction).unwrap();
    }
    let is_equal = |cluster: &Cluster, peer| {
        cluster.get_peer_status("n1", peer).digest.map(|check| check.is_equal)
    };
    cluster.run(ms(1000));
    assert_eq!((is_equal(&cluster, "n2"), is_equal(&cluster, "n3")), (Some(true), Some(false)));

    cluster.resync("n3", "n1", InstallMode::Replace).unwrap();
    cluster.run(ms(1000));
    assert_eq!(is_equal(&cluster, "n3"), Some(true));
    cluster.converge();
}

fn divergence_is_narrowed_to_keys_under_continuous_load(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    let put_all = |tx: &mut applyonce::Draft| {
        (0..20_000).try_for_each(|number| tx.put(TABLE, number.to_string(), fields! { "n": 1 }))
    };
    cluster.write("n1", put_all).unwrap();
    cluster.converge();
    let version = cluster.store("n1").view().highest_version().unwrap().next();
    cluster.host("n3").crash();
    for name in cluster.names() {
        let mut transaction = Transaction::new("feed", 1).version(version);
        for key in ["1017", "9000", "19999"] {
            transaction = transaction.put(TABLE, key, fields! { "is_n3": i64::from(name == "n3") });
        }
        cluster.store(&name).apply(&transaction).unwrap();
    }
    cluster.start("n3");

    // Every member always has writes that the others lack.
    for number in 0..3000 {
        cluster.put(&format!("n{}", number % 3 + 1), &(number % 1000).to_string(), number);
        cluster.run(ms(1));
        cluster.put(&format!("n{}", (number + 1) % 3 + 1), "hot", number);
    }
    for (name, peer) in [("n1", "n3"), ("n3", "n1"), ("n2", "n3")] {
        let status = cluster.get_peer_status(name, peer);
        assert_eq!(status.digest.map(|check| check.is_equal), Some(false), "{name} of {peer}");
        let keys: Vec<_> = status.divergent_keys.iter().map(|key| key.key.as_slice()).collect();
        assert_eq!(keys, [&b"1017"[..], b"19999", b"9000"]);
    }
    assert_eq!(cluster.get_peer_status("n1", "n2").digest.map(|check| check.is_equal), Some(true));
}
