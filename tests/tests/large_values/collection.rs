//! A value's file stays while anything refers to it, and no longer.

use std::fs;

use applyonce::{Error, Retention, TableOptions, Transaction};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, on_each_engine, read_transactions, wait_until,
};

use crate::{
    NO_RETENTION, THRESHOLD_BYTES, configure, generate_value, list_stored_seeds, list_value_files,
    open, put, read_body,
};

on_each_engine!(
    space_returns_by_itself_and_retention_counts_the_values,
    a_view_a_record_and_a_reader_each_keep_a_value,
    the_change_feed_keeps_its_values_within_its_retention,
    a_purge_does_not_merge_segments_past_their_size,
    a_failed_commit_or_a_crash_leaves_no_file,
);

const VALUE_BYTES: u64 = 2 * THRESHOLD_BYTES as u64;

fn open_without_log(engine: Engine) -> TestStore {
    engine.open_with(|builder| configure(builder).retention(NO_RETENTION).segment_bytes(1))
}

fn space_returns_by_itself_and_retention_counts_the_values(engine: Engine) {
    let retention = Retention { bytes: 10 * VALUE_BYTES, cap_bytes: 10 * VALUE_BYTES };
    let node = engine.open_with(move |builder| {
        builder.large_value_bytes(THRESHOLD_BYTES).retention(retention).segment_bytes(VALUE_BYTES)
    });
    apply_new(&node, &[put(1, "kept")]);
    apply_new(&node, &Vec::from_iter((2..=50).map(|log_key| put(log_key, "replaced"))));

    wait_until("old values are deleted", || list_value_files(&node).len() <= 11);
    let logged = read_transactions(&node);
    assert!((7..10).contains(&logged.len()), "{} transactions", logged.len());
    assert!(logged.last() == Some(&put(50, "replaced")));
    assert!(node.status().unwrap().retention.log_bytes > 7 * VALUE_BYTES);
    assert_eq!(read_body(&node.get("t", "kept").unwrap()), generate_value(1));
}

fn a_view_a_record_and_a_reader_each_keep_a_value(engine: Engine) {
    let node = open_without_log(engine);
    apply_new(&node, &[put(1, "record"), put(2, "reader"), put(3, "view")]);
    let record = node.get("t", "record").unwrap();
    let reader = node.get("t", "reader").unwrap().open_field("body").unwrap();
    let view = node.view();
    let truncate = Transaction::new("writer", 4).truncate("t");
    apply_new(&node, &[truncate, Transaction::new("writer", 5)]);
    let collect = || {
        node.maintain().unwrap();
        list_stored_seeds(&node)
    };

    assert_eq!(collect(), [1, 2, 3]);
    assert_eq!(read_body(&view.get("t", "view").unwrap()), generate_value(3));
    drop(view);
    assert_eq!(collect(), [1, 2]);
    assert_eq!(read_body(&record), generate_value(1));
    drop(record);
    assert_eq!(collect(), [2]);
    drop(reader);
    assert_eq!(collect(), [] as [u64; 0]);
}

fn the_change_feed_keeps_its_values_within_its_retention(engine: Engine) {
    let retention = Retention { bytes: 12 * VALUE_BYTES, cap_bytes: 12 * VALUE_BYTES };
    let mut node = engine.open_with(move |builder| {
        let builder = builder.table("t", TableOptions::new().capture_changes());
        configure(builder).retention(retention).segment_bytes(1)
    });
    apply_new(&node, &Vec::from_iter((1..=20).map(|log_key| put(log_key, "k"))));
    // These take the log's retention, and are not captured.
    for log_key in 21..=40 {
        let fields = applyonce::fields! { "body": generate_value(0) };
        apply_new(&node, &[Transaction::new("writer", log_key).publish("t", "k", fields)]);
    }
    node.crash();
    node.maintain().unwrap();

    let mut seeds = list_stored_seeds(&node);
    seeds.retain(|seed| *seed > 0);
    assert_eq!(seeds, [15, 16, 17, 18, 19, 20]);
    let batches = node.changes().read_retained().unwrap();
    let old_bodies = batches.map(|batch| read_body(&batch.unwrap().changes[0].old));
    assert!(old_bodies.eq((15..20).map(generate_value)));
}

/// Retention would otherwise drop the whole log at once.
fn a_purge_does_not_merge_segments_past_their_size(engine: Engine) {
    let node = engine.open_with(|builder| configure(builder).segment_bytes(2 * VALUE_BYTES));
    apply_new(&node, &Vec::from_iter((1..=8).map(|log_key| put(log_key, "k"))));
    node.write(|tx| tx.forget("t", "other", "request", "basis")).unwrap();
    node.purge().unwrap();
    assert!(node.log_files("log").len() > 4);
}

fn a_failed_commit_or_a_crash_leaves_no_file(engine: Engine) {
    let mut node = open(engine);
    node.reopen_with(|builder| {
        configure(builder).hook("veto", 1, |change, _| match change.new.key() {
            b"vetoed" => Err("vetoed".into()),
            _ => Ok(()),
        })
    });
    apply_new(&node, &[put(1, "k")]);
    assert_fails!(node.apply(put(2, "vetoed")), Error::Hook { .. });
    assert_eq!(list_stored_seeds(&node), [1]);

    let staged = node.stage_value(generate_value(3).as_slice()).unwrap();
    let unrelated_file = node.path().join("values/notes.txt");
    fs::write(&unrelated_file, generate_value(0)).unwrap();
    node.maintain().unwrap();
    assert_eq!(list_stored_seeds(&node), [0, 1, 3]);
    let mut crashed = node.copy();
    crashed.reopen();
    crashed.maintain().unwrap();
    assert_eq!(list_stored_seeds(&crashed), [0, 1]);
    drop(staged);
    assert_eq!(list_stored_seeds(&node), [0, 1]);
}
