//! Table options and expiry.

use applyonce::{TableOptions, fields};
use applyonce_tests::{Engine, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};
use crate::host::EPOCH;

on_each_engine!(
    members_with_other_table_options_exchange_no_transactions,
    a_record_that_has_expired_on_one_clock_is_no_divergence,
);

fn members_with_other_table_options_exchange_no_transactions(engine: Engine) {
    let mut cluster = Cluster::new(engine, 2);
    let update_only = || TableOptions::new().set_update_only(true);
    cluster.store("n1").set_table_options(TABLE, update_only()).unwrap();
    // The write is sent before any status reports the change.
    let written = cluster.put("n1", "ada", 1);
    assert_eq!(cluster.wait_for_quorum("n1", written).acks, 1);
    cluster.write("n2", |tx| tx.put("other", "bob", fields! { "n": 1 })).unwrap();
    cluster.run(ms(3000));
    assert!(!cluster.has_record("n2", "ada"));
    assert!(!cluster.store("n1").get("other", "bob").unwrap().exists());
    for (name, peer) in [("n1", "n2"), ("n2", "n1")] {
        let mismatch = cluster.get_peer_status(name, peer).table_mismatch.unwrap();
        assert!(mismatch.contains(TABLE) && mismatch.contains("update_only"), "{mismatch}");
    }

    cluster.store("n2").set_table_options(TABLE, update_only()).unwrap();
    cluster.converge();
    assert!(cluster.has_record("n2", "ada"));
    assert_eq!(cluster.get_peer_status("n1", "n2").table_mismatch, None);
}

fn a_record_that_has_expired_on_one_clock_is_no_divergence(engine: Engine) {
    let mut cluster = Cluster::with_config(
        engine,
        2,
        |builder| builder,
        |config| {
            config.digest_interval = Some(ms(1000));
        },
    );
    let expires_at = EPOCH + 60_000_000;
    cluster
        .write("n1", |tx| tx.put_expiring(TABLE, "ada", fields! { "n": 1 }, expires_at))
        .unwrap();
    cluster.converge();
    cluster.host("n2").set_clock_skew(120_000);
    assert!(cluster.has_record("n1", "ada") && !cluster.has_record("n2", "ada"));

    let skewed_at = cluster.store("n1").now();
    cluster.run(ms(10_000));
    let digest = cluster.get_peer_status("n1", "n2").digest.unwrap();
    assert!(digest.is_equal && digest.checked_at > skewed_at);
}
