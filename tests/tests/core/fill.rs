//! Caching the body of a stub.

use applyonce::{Record, State, Store, Transaction, fields};
use applyonce_tests::{Engine, apply_new, on_each_engine, read_transactions};

use crate::{add, forget, put};

on_each_engine!(
    a_fill_is_durable_and_local,
    only_an_unchanged_stub_is_filled,
    a_write_drops_the_fill,
);

fn create_stub(store: &Store, log_key: u64) -> Record {
    apply_new(store, &[Transaction::new("a", log_key).invalidate("t", "k", fields! { "v": 1 })]);
    store.get("t", "k").unwrap()
}

fn a_fill_is_durable_and_local(engine: Engine) {
    let mut node = engine.open();
    let stub = create_stub(&node, 1);
    let body = fields! { "body": "text" };
    assert!(node.fill(&stub, &body).unwrap());
    node.crash();
    let filled = node.get("t", "k").unwrap();
    assert_eq!(filled.filled(), Some(body.as_ref()));
    assert_eq!((filled.state(), filled.fields()), (State::Stub, stub.fields()));
    assert_eq!(filled.revision(), stub.revision());
    assert_eq!(read_transactions(&node).len(), 1);
}

fn only_an_unchanged_stub_is_filled(engine: Engine) {
    let node = engine.open();
    let stale = create_stub(&node, 1);
    create_stub(&node, 2);
    apply_new(&node, &[put("a", 3, "live", 1)]);
    for record in [stale, node.get("t", "live").unwrap(), node.get("t", "absent").unwrap()] {
        assert!(!node.fill(&record, &fields! { "body": "text" }).unwrap());
        assert_eq!(node.get("t", record.key()).unwrap().filled(), None);
    }
}

fn a_write_drops_the_fill(engine: Engine) {
    let node = engine.open();
    let relocate = Transaction::new("b", 21).relocate("t", "k", &["far"]);
    let writes = [add("b", 11, "k", 1), relocate, forget("b", 1, "k"), put("b", 41, "k", 1)];
    for (log_key, write) in [10, 20, 30, 40].into_iter().zip(writes) {
        assert!(node.fill(&create_stub(&node, log_key), &fields! { "body": "text" }).unwrap());
        apply_new(&node, &[write]);
        assert_eq!(node.get("t", "k").unwrap().filled(), None);
    }
}
