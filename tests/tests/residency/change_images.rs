//! The change feed's images hold a body only where, and for as long as, the record does.

use applyonce::changes::RecordChange;
use applyonce::{Op, Patch, Residency, State, TableOptions, Transaction, Write, fields};
use applyonce_tests::{ChangeCopy, Engine, TestStore, apply_new, on_each_engine};

use crate::transport::{relay_log, run_transfers};

on_each_engine!(
    a_purge_strips_a_released_body_from_its_images,
    a_non_resident_writer_captures_only_the_stub_fields,
    a_purge_keeps_the_images_of_a_record_that_has_returned,
    a_purge_strips_the_images_of_a_table_that_is_no_longer_captured,
);

const CANARY: &str = "canary-5be1d207";

fn define_options() -> TableOptions {
    TableOptions::new().stub_fields(["name"])
}

fn open(engine: Engine, name: &'static str) -> TestStore {
    engine.open_with(move |builder| {
        builder.node(name).table("t", define_options().capture_changes()).manual_maintenance()
    })
}

fn build_put(log_key: u64, node: &str, text: &str) -> Transaction {
    let residency = Residency::from_iter([node]);
    let fields = fields! { "name": "eve", "text": text };
    let op = Op::Put { fields: fields.as_ref(), residency: residency.as_ref() };
    Transaction::new("x", log_key).write(Write::new("t", b"k", op))
}

/// A put and a patch that each have the canary. That of the put is in a large value.
fn build_writes(node: &str) -> [Transaction; 2] {
    let patch = Patch::new().set("name", "ada").set(CANARY, CANARY);
    [build_put(1, node, &CANARY.repeat(80_000)), Transaction::new("x", 2).patch("t", "k", patch)]
}

fn move_to_peer(holder: &TestStore, peer: &TestStore) {
    apply_new(holder, &[Transaction::new("x", 3).relocate("t", "k", &[peer.node()])]);
    relay_log(holder, peer);
    run_transfers(peer, &[holder]);
    assert_eq!(run_transfers(holder, &[peer]), 1);
}

fn read_changes(store: &TestStore) -> Vec<RecordChange> {
    store.changes().read_retained().unwrap().flat_map(|batch| batch.unwrap().changes).collect()
}

fn a_purge_strips_a_released_body_from_its_images(engine: Engine) {
    let [mut a, b] = ["a", "b"].map(|name| open(engine, name));
    let [mut lagging_copy, mut current_copy] = [&a, &a].map(|store| ChangeCopy::new(store));
    apply_new(&a, &build_writes("a"));
    apply_new(&a, &[Transaction::new("y", 1).put("t", "other", fields! { "text": "kept" })]);
    current_copy.assert_matches(&a);
    move_to_peer(&a, &b);
    a.checkpoint().unwrap();
    assert!(a.files_contain(CANARY));
    a.purge().unwrap();
    a.crash();
    assert!(!a.files_contain(CANARY));

    let changes = read_changes(&a);
    let stripped = &changes[1];
    assert!(stripped.is_old_erased && stripped.is_new_erased && stripped.new.lacks_body());
    assert_eq!(stripped.new.state(), State::Stub);
    assert_eq!(stripped.new.fields(), Some(fields! { "name": "ada" }.as_ref()));
    assert_eq!(changes[2].new.field("text"), Some("kept".into()));
    lagging_copy.assert_matches(&a);
    current_copy.assert_matches(&a);
    assert_eq!(a.verify().unwrap().problems, []);
}

fn a_non_resident_writer_captures_only_the_stub_fields(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    let mut copy = ChangeCopy::new(&a);
    apply_new(&a, &build_writes("b"));
    relay_log(&a, &b);
    assert_eq!(run_transfers(&a, &[&b]), 1);
    a.purge().unwrap();
    assert!(!a.files_contain(CANARY));
    let last = read_changes(&a).pop().unwrap();
    assert_eq!((last.new.state(), last.is_new_erased), (State::Relocated, false));
    assert_eq!(last.new.fields(), Some(fields! { "name": "ada" }.as_ref()));
    copy.assert_matches(&a);
}

fn a_purge_keeps_the_images_of_a_record_that_has_returned(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    let mut copy = ChangeCopy::new(&a);
    apply_new(&a, &build_writes("a"));
    move_to_peer(&a, &b);
    apply_new(&a, &[build_put(4, "a", "returned"), build_put(5, "a", "current")]);
    a.purge().unwrap();
    let changes = read_changes(&a);
    assert!(changes[0].is_new_erased);
    assert_eq!(changes.last().unwrap().old.field("text"), Some("returned".into()));
    copy.assert_matches(&a);
}

fn a_purge_strips_the_images_of_a_table_that_is_no_longer_captured(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    apply_new(&a, &build_writes("a"));
    a.set_table_options("t", define_options()).unwrap();
    move_to_peer(&a, &b);
    a.purge().unwrap();
    assert!(!a.files_contain(CANARY));
}
