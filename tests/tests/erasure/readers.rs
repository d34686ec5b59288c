//! No reader, index or link can keep forgotten bytes on disk.

use applyonce::{Error, Op, Retention, State, Transaction, engine};
use applyonce_tests::{Engine, apply_new, assert_fails, on_each_engine, read_transactions};

use crate::canary::{self, Canary, assert_same};
use crate::workload::ErasureWorkload;
use crate::{forget, make_scannable, open, put};

on_each_engine!(
    old_views_expire_and_pin_no_file,
    old_feeds_pin_no_file_and_continue_without_the_payloads,
    a_feed_pins_no_segment_that_retention_has_deleted,
    a_feed_pins_no_file_once_its_store_is_closed,
    an_engine_directory_that_is_a_link_is_refused,
    a_purge_leaves_no_fingerprint_of_a_payload,
);

fn old_views_expire_and_pin_no_file(engine: Engine) {
    let node = open(engine);
    let workload = ErasureWorkload::new(1, 12, 5000);
    let mut views = Vec::new();
    for part in workload.writes.chunks(16) {
        apply_new(&node, part);
        views.push(node.view());
        node.checkpoint().unwrap();
    }
    views.push(node.view());
    let mut scan = node.view().records();
    scan.next().unwrap().unwrap();

    apply_new(&node, &workload.forgets);
    node.purge().unwrap();
    assert_same(&canary::find_on_disk(&node), &workload.expected_retained(), "with views held");
    for view in views {
        assert_fails!(view.get("t", "k000"), Error::Engine(engine::Error::ViewExpired));
    }
    drop(scan);
}

fn old_feeds_pin_no_file_and_continue_without_the_payloads(engine: Engine) {
    let node =
        engine.open_with(move |builder| make_scannable(engine, builder).segment_bytes(16 << 10));
    let workload = ErasureWorkload::new(2, 12, 5000);
    let mut feeds = vec![(0, node.subscribe())];
    apply_new(&node, &workload.writes);
    for read in [0, 1, workload.writes.len() / 2, workload.writes.len()] {
        let mut feed = node.read_log();
        assert_eq!(feed.by_ref().take(read).count(), read);
        feeds.push((read, feed));
    }

    apply_new(&node, &workload.forgets);
    node.purge().unwrap();
    assert_same(&canary::find_on_disk(&node), &workload.expected_retained(), "with feeds held");
    let log = read_transactions(&node);
    assert_eq!(log.len(), workload.writes.len() + workload.forgets.len());
    for (read, feed) in feeds {
        let rest: Vec<_> = feed.map(|logged| logged.unwrap().transaction).collect();
        assert!(rest == log[read..], "after {read}");
        assert!(rest.iter().all(|transaction| {
            canary::find_in_bytes(transaction.as_bytes()).is_disjoint(&workload.expected_erased())
        }));
    }
}

fn a_feed_pins_no_segment_that_retention_has_deleted(engine: Engine) {
    let node = engine.open_with(move |builder| {
        let retention = Retention { bytes: 0, cap_bytes: 0 };
        make_scannable(engine, builder).manual_maintenance().segment_bytes(1).retention(retention)
    });
    apply_new(&node, &[put(1, "k", Canary::text(1))]);
    let mut feed = node.read_log();
    feed.next().unwrap().unwrap();
    apply_new(&node, &[forget(2, "k")]);
    node.maintain().unwrap();

    node.purge().unwrap();
    assert_eq!(canary::find_on_disk(&node), [].into());
    assert_eq!(feed.next().unwrap().unwrap().transaction, forget(2, "k"));
}

fn a_feed_pins_no_file_once_its_store_is_closed(engine: Engine) {
    let mut node = open(engine);
    let mut feed = node.subscribe();
    apply_new(&node, &[put(1, "k", Canary::text(1)), forget(2, "k")]);
    node.reopen();
    node.purge().unwrap();
    assert_eq!(canary::find_on_disk(&node), [].into());
    assert_fails!(feed.recv(), Error::Closed);
}

fn an_engine_directory_that_is_a_link_is_refused(engine: Engine) {
    let mut node = open(engine);
    let elsewhere = applyonce_tests::create_temp_directory();
    node.close_store();
    let link = node.path().join("engine-1");
    let target = elsewhere.path().join("moved");
    std::fs::rename(&link, &target).unwrap();
    std::os::unix::fs::symlink(&target, &link).unwrap();
    assert_fails!(node.builder().open(), Error::NotAStore { reason, .. } if reason.contains("link"));
}

/// With the index's key, a fingerprint would reveal a payload that can be guessed.
fn a_purge_leaves_no_fingerprint_of_a_payload(engine: Engine) {
    const FINGERPRINT_BYTES: usize = 12;
    let node = engine.open_with(|builder| builder.segment_bytes(1).manual_maintenance());
    node.apply(put(1, "k", Canary::text(1))).unwrap();
    node.apply(forget(2, "k")).unwrap();
    // The put has the only slot of the first index, and the slot ends in its fingerprint.
    let index = std::fs::read(&node.log_files("index")[0]).unwrap();
    let fingerprint = &index[index.len() - FINGERPRINT_BYTES..];

    node.purge().unwrap();
    let erased = applyonce::Write::new("t", b"k", Op::Erased { forgotten_at: 2.into() });
    assert_eq!(read_transactions(&node)[0], Transaction::new("writer", 1).write(erased));
    assert_eq!(node.get("t", "k").unwrap().state(), State::Forgotten);
    for path in node.log_files("index") {
        let bytes = std::fs::read(&path).unwrap();
        assert_eq!(memchr::memmem::find(&bytes, fingerprint), None, "{path:?}");
    }
}
