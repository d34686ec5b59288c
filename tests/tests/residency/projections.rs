//! What a node outside a residency is sent, stores and serves.

use applyonce::index::Index;
use applyonce::residency::TransferKind;
use applyonce::{
    Error, Fields, Op, Patch, Residency, State, TableOptions, Transaction, Version, Write, fields,
};
use applyonce_tests::{Engine, TestStore, apply_new, assert_fails, get_integer, on_each_engine};

use crate::transport::{install_snapshot, relay_log, run_transfers};

on_each_engine!(
    a_non_resident_stores_and_indexes_only_the_stub_fields,
    a_patch_is_withheld_after_its_record_is_deleted,
    the_full_form_upgrades_a_projection_and_is_never_displaced,
    a_projection_with_other_stub_values_is_a_conflict,
    the_old_holder_drops_the_body_last_and_a_purge_erases_it,
    a_release_is_void_once_the_record_has_moved_back,
    a_body_is_read_without_being_stored,
    a_fetched_body_does_not_bring_back_what_is_forgotten,
    a_comparison_finds_a_damaged_body,
    a_write_that_a_body_brought_early_counts_once_after_an_install,
    a_relocate_that_a_body_brought_early_is_still_logged,
    a_node_fetches_once_a_truncate_or_an_expiry_has_removed_the_residency,
    an_eviction_on_a_non_resident_is_purged_like_a_release,
    a_replaced_body_is_purged_from_a_non_resident_that_wrote_it,
);

const CANARY: &str = "canary-7f3a9c51";

fn open(engine: Engine, name: &'static str) -> TestStore {
    engine.open_with(move |builder| {
        builder.node(name).table("t", TableOptions::new().stub_fields(["name"])).index(Index::new(
            "names",
            "t",
            ["name"],
        ))
    })
}

fn put_on(nodes: &[&str], fields: &Fields) -> Transaction {
    let residency = Residency::from_iter(nodes);
    let op = Op::Put { fields: fields.as_ref(), residency: residency.as_ref() };
    Transaction::new("x", 1).write(Write::new("t", b"k", op))
}

/// A put and a patch that each have the canary.
fn build_writes(nodes: &[&str]) -> [Transaction; 2] {
    let patch = Patch::new().set("name", "ada").set(CANARY, CANARY).add("n", 2);
    [
        put_on(nodes, &fields! { "name": "eve", "text": CANARY, "n": 1 }),
        Transaction::new("x", 2).patch("t", "k", patch),
    ]
}

fn a_non_resident_stores_and_indexes_only_the_stub_fields(engine: Engine) {
    let [a, b, by_log, by_snapshot] = ["a", "b", "c", "d"].map(|name| open(engine, name));
    apply_new(&a, &build_writes(&["a", "b"]));
    relay_log(&a, &b);
    relay_log(&b, &by_log);
    install_snapshot(&b, &by_snapshot);
    assert_eq!(get_integer(b.get("t", "k"), "n"), Some(3));
    for store in [&by_log, &by_snapshot] {
        let record = store.get("t", "k").unwrap();
        assert_eq!(record.state(), State::Relocated);
        assert_eq!(record.fields(), Some(fields! { "name": "ada" }.as_ref()));
        assert_eq!(store.view().index("names").unwrap().equal("ada").count(), 1);
        assert_eq!(store.view().digest().unwrap(), a.view().digest().unwrap());
        assert_eq!(store.list_transfers(None, 10).unwrap(), []);
        store.checkpoint().unwrap();
        assert!(!store.files_contain(CANARY));
    }
    assert!(b.files_contain(CANARY));
}

fn a_patch_is_withheld_after_its_record_is_deleted(engine: Engine) {
    let [put, patch] = build_writes(&["a"]);
    let delete = Transaction::new("x", 3).delete("t", "k");
    let message = Transaction::new("y", 2).publish("t", "k", fields! { "text": CANARY });
    for order in [[&put, &patch, &message, &delete], [&put, &message, &delete, &patch]] {
        let [a, c] = ["a", "c"].map(|name| open(engine, name));
        apply_new(&a, &order.map(Transaction::clone));
        relay_log(&a, &c);
        assert_eq!(c.view().receipts().unwrap(), a.view().receipts().unwrap());
        assert!(!c.files_contain(CANARY));
    }
}

fn the_full_form_upgrades_a_projection_and_is_never_displaced(engine: Engine) {
    let [a, mut b] = ["a", "b"].map(|name| open(engine, name));
    let writes = build_writes(&["a", "b"]);
    apply_new(&a, &writes);
    let projections = writes.each_ref().map(|write| a.view().project(write, "c").unwrap());
    let mut line = Vec::new();
    projections[1].write_json(&mut line);
    let line = String::from_utf8(line).unwrap();
    assert!(line.contains(r#""set":{"name":"ada"},"projected":true"#), "{line}");
    assert_eq!(Transaction::from_json(&line).unwrap(), projections[1]);

    apply_new(&b, &projections);
    assert_eq!(b.get("t", "k").unwrap().state(), State::Stub);
    for transaction in writes.iter().rev().chain(&writes).chain(&projections) {
        assert!(b.apply(transaction).unwrap().is_duplicate());
        assert!(a.apply(transaction).unwrap().is_duplicate());
    }
    b.crash();
    for store in [&a, &b] {
        assert_eq!(store.get("t", "k").unwrap().state(), State::Live);
        assert_eq!(get_integer(store.get("t", "k"), "n"), Some(3));
    }
    assert_eq!(b.list_transfers(None, 10).unwrap(), []);
}

fn a_projection_with_other_stub_values_is_a_conflict(engine: Engine) {
    let a = open(engine, "a");
    apply_new(&a, &build_writes(&["a"]));
    let other = put_on(&["a"], &fields! { "name": "bob", "text": CANARY });
    let projection = a.view().project(other, "c").unwrap();
    assert_fails!(a.apply(projection), Error::IdentityConflict { .. });
}

fn the_old_holder_drops_the_body_last_and_a_purge_erases_it(engine: Engine) {
    let [mut a, b] = ["a", "b"].map(|name| open(engine, name));
    apply_new(&a, &build_writes(&["a"]));
    relay_log(&a, &b);
    apply_new(&a, &[Transaction::new("x", 3).relocate("t", "k", &["b"])]);
    let release = a.list_transfers(None, 10).unwrap().remove(0);
    assert_eq!(release.kind, TransferKind::Release);
    assert_fails!(a.release_body(&release.request, &[]), Error::LastCopy { .. });
    assert_eq!(b.view().confirm_body(&release.request).unwrap(), None);
    b.apply(Transaction::new("x", 3).relocate("t", "k", &["b"])).unwrap();
    assert_eq!(b.view().confirm_body(&release.request).unwrap(), None);

    assert_eq!(run_transfers(&b, &[&a]), 1);
    assert_eq!(get_integer(b.get("t", "k"), "n"), Some(3));
    assert_eq!(run_transfers(&a, &[&b]), 1);
    a.crash();
    assert!(a.files_contain(CANARY));
    assert_eq!(a.purge().unwrap(), []);
    assert!(!a.files_contain(CANARY));
    assert_eq!(a.verify().unwrap().problems, []);
    assert_eq!(a.list_transfers(None, 10).unwrap(), []);
}

fn a_release_is_void_once_the_record_has_moved_back(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    for store in [&a, &b] {
        apply_new(store, &build_writes(&["b"]));
    }
    let request = a.list_transfers(None, 10).unwrap().remove(0).request;
    let confirmation = b.view().confirm_body(&request).unwrap().unwrap();
    for store in [&a, &b] {
        apply_new(store, &[Transaction::new("x", 3).relocate("t", "k", &["a"])]);
    }
    assert_eq!(run_transfers(&b, &[&a]), 1);
    apply_new(&a, &[Transaction::new("x", 4).relocate("t", "k", &["b"])]);
    assert!(!a.release_body(&request, &[confirmation]).unwrap());
    relay_log(&a, &b);
    run_transfers(&b, &[&a]);
    assert_eq!(get_integer(b.get("t", "k"), "n"), Some(3));
}

fn a_body_is_read_without_being_stored(engine: Engine) {
    let [a, c] = ["a", "c"].map(|name| open(engine, name));
    apply_new(&a, &build_writes(&["a"]));
    relay_log(&a, &c);
    let request = c.view().request_body("t", "k").unwrap();
    assert_eq!(request.residents, ["a"]);
    assert_eq!(c.view().export_body(&request).unwrap(), None);
    let body = a.view().export_body(&request).unwrap().unwrap();
    let record = c.view().read_body(&body).unwrap().unwrap();
    assert_eq!(record.fields(), a.get("t", "k").unwrap().fields());
    assert!(!c.files_contain(CANARY));
    assert!(!format!("{body:?} {request:?}").contains(CANARY));
}

fn a_fetched_body_does_not_bring_back_what_is_forgotten(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    let later_add = Transaction::new("x", 9).add("t", "k", "n", 10);
    let mut writes = Vec::from(build_writes(&["a"]));
    writes.push(later_add);
    apply_new(&a, &writes);
    relay_log(&a, &b);
    apply_new(&b, &[Transaction::new("y", 5).forget("t", "k", "request-1", "consent")]);
    let body = a.view().export_body(&b.view().request_body("t", "k").unwrap()).unwrap().unwrap();
    assert!(b.view().read_body(&body).unwrap().is_none());
    assert!(b.install_body(&body).unwrap());
    assert_eq!(b.get("t", "k").unwrap().fields(), Some(fields! { "n": 10 }.as_ref()));
    b.checkpoint().unwrap();
    assert!(!b.files_contain(CANARY));
}

fn a_comparison_finds_a_damaged_body(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    apply_new(&a, &[put_on(&["a", "b"], &fields! { "text": "right" })]);
    apply_new(&b, &[put_on(&["a", "b"], &fields! { "text": "wrong" })]);
    let digests = [(&a, "b"), (&b, "a")]
        .map(|(store, peer)| store.view().compared_with(peer).digest().unwrap());
    assert_ne!(digests[0], digests[1]);
    assert_eq!(
        a.view().diff(&b.view()).map(|difference| difference.unwrap().key).collect::<Vec<_>>(),
        [b"k"]
    );
}

fn a_replaced_body_is_purged_from_a_non_resident_that_wrote_it(engine: Engine) {
    let c = open(engine, "c");
    apply_new(&c, &build_writes(&["a"]));
    apply_new(&c, &[Transaction::new("x", 3).delete("t", "k")]);
    assert_eq!(c.list_transfers(None, 10).unwrap(), []);
    c.purge().unwrap();
    assert!(!c.files_contain(CANARY));
}

/// Gives `resident` the projection of `put`, and then the body that `holder` has.
fn fetch_from(holder: &TestStore, resident: &TestStore, put: &Transaction) {
    apply_new(resident, &[holder.view().project(put, "other").unwrap()]);
    assert_eq!(run_transfers(resident, &[holder]), 1);
}

fn a_write_that_a_body_brought_early_counts_once_after_an_install(engine: Engine) {
    let [a, b, c] = ["a", "b", "c"].map(|name| open(engine, name));
    let [put, add] = build_writes(&["a", "b", "c"]);
    apply_new(&a, &[put.clone(), add.clone()]);
    fetch_from(&a, &b, &put);
    apply_new(&c, &[put]);
    install_snapshot(&c, &b);
    apply_new(&b, &[add]);
    assert_eq!(get_integer(b.get("t", "k"), "n"), Some(3));
}

fn a_relocate_that_a_body_brought_early_is_still_logged(engine: Engine) {
    let [a, b] = ["a", "b"].map(|name| open(engine, name));
    let [put, _] = build_writes(&["a", "b"]);
    let relocate = Transaction::new("x", 30).relocate("t", "k", &["a", "b", "c"]);
    apply_new(&a, &[put.clone(), relocate.clone()]);
    fetch_from(&a, &b, &put);
    apply_new(&b, &[Transaction::new("y", 20).put("t", "k", fields! {}), relocate]);
}

fn a_node_fetches_once_a_truncate_or_an_expiry_has_removed_the_residency(engine: Engine) {
    for is_truncated in [true, false] {
        let [a, b] = ["a", "b"].map(|name| open(engine, name));
        let put = put_on(&["a"], &fields! { "text": "old" });
        let patch = Transaction::new("x", 60).patch("t", "k", Patch::new().set("text", "new"));
        apply_new(&a, &[put, patch]);
        relay_log(&a, &b);
        assert_eq!(b.list_transfers(None, 10).unwrap(), []);
        let removal = Transaction::new("y", 20);
        let removal =
            if is_truncated { removal.truncate("t") } else { removal.set_expiry("t", "k", 50) };
        for store in [&a, &b] {
            apply_new(store, std::slice::from_ref(&removal));
            store.advance_horizon(Version(55)).unwrap();
            store.maintain().unwrap();
        }
        assert_eq!(run_transfers(&b, &[&a]), 1);
        assert_eq!(b.get("t", "k").unwrap().fields(), Some(fields! { "text": "new" }.as_ref()));
    }
}

fn an_eviction_on_a_non_resident_is_purged_like_a_release(engine: Engine) {
    let store = engine.open_with(|builder| builder.table("t", TableOptions::new().cache()));
    apply_new(&store, &build_writes(&["far"]));
    assert!(store.evict(&store.get("t", "k").unwrap()).unwrap());
    store.purge().unwrap();
    assert!(!store.files_contain(CANARY));
}
