//! Eviction by call.

use applyonce::{Error, State, TableOptions, Transaction, fields};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, get_integer, index, on_each_engine,
    read_transactions,
};

on_each_engine!(
    an_evicted_record_keeps_its_stub_fields_and_can_be_fetched,
    a_record_that_has_changed_is_not_evicted,
    only_a_fill_is_evicted_from_a_table_that_is_no_cache,
);

fn open_cache(engine: Engine, name: &'static str) -> TestStore {
    let options = TableOptions::new().cache().stub_fields(["name"]);
    engine.open_with(move |builder| index::install(builder.node(name)).table("t", options.clone()))
}

fn build_writes() -> [Transaction; 2] {
    [
        Transaction::new("x", 1).put("t", "k", fields! { "name": "ada", "n": 1 }),
        Transaction::new("x", 2).add("t", "k", "n", 2),
    ]
}

fn an_evicted_record_keeps_its_stub_fields_and_can_be_fetched(engine: Engine) {
    let [mut a, b] = ["a", "b"].map(|name| open_cache(engine, name));
    for store in [&a, &b] {
        apply_new(store, &build_writes());
    }
    let record = a.get("t", "k").unwrap();
    assert!(a.evict(&record).unwrap());
    a.crash();
    let stub = a.get("t", "k").unwrap();
    assert_eq!((stub.state(), stub.stamp()), (State::Stub, record.stamp()));
    assert_eq!(stub.fields(), Some(fields! { "name": "ada" }.as_ref()));
    assert_eq!(read_transactions(&a).len(), 2);
    assert_eq!(a.list_transfers(None, 10).unwrap(), []);
    assert_eq!(a.view().diff(&b.view()).count(), 0);
    index::assert_matches_records(&a);

    // The holder has a write that this node receives only after the body, and lacks another.
    let (ahead, own) = (
        Transaction::new("y", 5).add("t", "k", "n", 10),
        Transaction::new("z", 6).add("t", "k", "n", 100),
    );
    apply_new(&b, std::slice::from_ref(&ahead));
    apply_new(&a, &[own]);
    assert_eq!(get_integer(a.get("t", "k"), "n"), None);
    let body = b.view().export_body(&a.view().request_body("t", "k").unwrap()).unwrap().unwrap();
    assert!(a.install_body(&body).unwrap());
    a.crash();
    apply_new(&a, &[ahead]);
    assert_eq!(get_integer(a.get("t", "k"), "n"), Some(113));
    index::assert_matches_records(&a);
    assert_eq!(a.verify().unwrap().problems, []);
}

fn a_record_that_has_changed_is_not_evicted(engine: Engine) {
    let store = open_cache(engine, "a");
    let [put, add] = build_writes();
    apply_new(&store, &[put]);
    let record = store.get("t", "k").unwrap();
    apply_new(&store, &[add]);
    assert!(!store.evict(&record).unwrap());
    assert_eq!(get_integer(store.get("t", "k"), "n"), Some(3));
}

fn only_a_fill_is_evicted_from_a_table_that_is_no_cache(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &build_writes());
    assert_fails!(store.evict(&store.get("t", "k").unwrap()), Error::LastCopy { .. });

    apply_new(&store, &[Transaction::new("x", 3).invalidate("t", "k", fields! { "name": "ada" })]);
    let stub = store.get("t", "k").unwrap();
    assert!(store.fill(&stub, &fields! { "n": 3 }).unwrap());
    assert!(store.evict(&stub).unwrap());
    let stub = store.get("t", "k").unwrap();
    assert_eq!((stub.filled(), stub.field("name")), (None, Some("ada".into())));
}
