//! When commits are synced, and how recovery handles a torn or corrupt log.

use std::fs;
use std::time::Duration;

use applyonce::{Durability, Error, Store};
use applyonce_tests::{
    Engine, TestStore, apply_duplicates, apply_new, assert_fails, get_integer, on_each_engine,
    read_records, read_transactions,
};

use crate::{add, put, puts};

on_each_engine!(
    replay_makes_no_admission_checks,
    a_log_longer_than_the_buffer_is_replayed_once,
    a_deferred_commit_is_durable_before_it_is_observed,
    a_deferred_commit_is_synced_in_the_background,
    a_dropped_pending_result_still_commits,
    a_torn_last_commit_is_dropped_whole,
    damage_is_an_error_that_names_file_and_offset,
    a_log_shorter_than_the_checkpoint_is_damage,
    a_missing_segment_is_damage,
);

fn open_deferred(engine: Engine) -> TestStore {
    engine.open_with(|builder| builder.durability(Durability::Deferred))
}

fn assert_damaged(node: &TestStore) -> String {
    let message = assert_fails!(node.builder().open(), Error::Log(_)).to_string();
    assert!(message.contains("damaged") && message.contains("Restore a backup"), "{message}");
    message
}

fn replay_makes_no_admission_checks(engine: Engine) {
    let mut node = engine.open();
    let transaction = put("a", 1, "k", 1).version(1_700_000_000_000_000);
    node.apply(&transaction).unwrap();
    node = node.copy();
    let limits = applyonce::Limits { value_bytes: 1, transaction_bytes: 1 };
    node.reopen_with(move |builder| builder.clock(|| 0).limits(limits));
    assert_eq!(read_transactions(&node), [transaction]);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(1));
}

fn a_log_longer_than_the_buffer_is_replayed_once(engine: Engine) {
    let mut node = engine.open();
    let adds = Vec::from_iter((1..=300).map(|log_key| add("a", log_key, "k", 1)));
    apply_new(&node, &adds);
    node = node.copy();
    node.reopen_with(applyonce_tests::set_tiny_sizes);
    node.crash();
    apply_duplicates(&node, &adds);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(300));
}

fn a_deferred_commit_is_durable_before_it_is_observed(engine: Engine) {
    let observers: [fn(&Store); 5] = [
        |store| apply_duplicates(store, &puts([1])),
        |store| assert_eq!(read_records(store).len(), 1),
        |store| assert_eq!(read_transactions(store).len(), 1),
        |store| assert!(store.write(|tx| tx.get("t", "000001")).unwrap().value.exists()),
        |store| store.sync().unwrap(),
    ];
    for observe in observers {
        let mut node = open_deferred(engine);
        apply_new(&node, &puts([1]));
        observe(&node);
        node.crash();
        assert_eq!(read_transactions(&node), puts([1]));
    }
}

fn a_deferred_commit_is_synced_in_the_background(engine: Engine) {
    let node = open_deferred(engine);
    let mut feed = node.subscribe();
    apply_new(&node, &puts([1]));
    assert!(feed.recv_timeout(Duration::from_secs(60)).unwrap().is_some());
}

fn a_dropped_pending_result_still_commits(engine: Engine) {
    let node = engine.open();
    let mut feed = node.subscribe();
    drop(node.submit(put("a", 1, "k", 1)));
    assert!(feed.recv_timeout(Duration::from_secs(60)).unwrap().is_some());
}

fn a_torn_last_commit_is_dropped_whole(engine: Engine) {
    let mut node = engine.open();
    apply_new(&node, &puts(1..=3));
    let last = [put("b", 1, "x", 1).add("t", "y", "v", 1).add("t", "where it tears", "v", 1)];
    apply_new(&node, &last);
    node = node.copy();
    let segment = node.log_files("log").remove(0);
    let bytes = fs::read(&segment).unwrap();
    fs::write(&segment, &bytes[..find_offset(&bytes, b"where it tears")]).unwrap();

    node.reopen();
    assert_eq!((read_transactions(&node), read_records(&node).len()), (puts(1..=3), 3));
    apply_new(&node, &last);
    node.crash();
    assert_eq!(read_records(&node).len(), 6);
}

fn damage_is_an_error_that_names_file_and_offset(engine: Engine) {
    let node = engine.open();
    // Damage in a commit's last sector would be repaired from the copy of that sector.
    let padding = applyonce::fields! { "v": vec![1; 8192] };
    node.apply(put("a", 1, "in the first commit", 1).put("t", "padding", &padding)).unwrap();
    let last = applyonce::Transaction::new("a", 2).put("t", "padding", &padding);
    node.apply(last.put("t", "in the last commit", &padding)).unwrap();
    for text in ["in the first commit", "in the last commit"] {
        let copy = node.copy();
        let segment = copy.log_files("log").remove(0);
        let mut bytes = fs::read(&segment).unwrap();
        let offset = find_offset(&bytes, text.as_bytes());
        bytes[offset] ^= 1;
        fs::write(&segment, &bytes).unwrap();
        assert!(assert_damaged(&copy).contains("00000000000000000001.log, offset "));
        assert_eq!(fs::read(&segment).unwrap(), bytes);
    }
}

fn a_log_shorter_than_the_checkpoint_is_damage(engine: Engine) {
    let mut node = engine.open();
    node.apply(put("a", 1, "checkpointed", 1)).unwrap();
    node.close_store();
    let segment = node.log_files("log").remove(0);
    let bytes = fs::read(&segment).unwrap();
    fs::write(&segment, &bytes[..find_offset(&bytes, b"checkpointed")]).unwrap();
    assert_damaged(&node);
}

fn a_missing_segment_is_damage(engine: Engine) {
    let node = engine.open_with(|builder| builder.segment_bytes(1));
    apply_new(&node, &puts(1..=3));
    for missing in 0..3 {
        let copy = node.copy();
        fs::remove_file(&copy.log_files("log")[missing]).unwrap();
        assert_damaged(&copy);
    }
}

/// The last occurrence, as the segment's sector copies come before its frames.
fn find_offset(bytes: &[u8], text: &[u8]) -> usize {
    bytes.windows(text.len()).rposition(|window| window == text).unwrap()
}
