//! The manual's loop for an external index keeps that index equal to the store.

use std::collections::BTreeMap;

use applyonce::{Op, Record, Result, Store};
use applyonce_tests::model::Contents;
use applyonce_tests::{Engine, apply_new, on_each_engine, read_records, stream};

use crate::{delete, put};

on_each_engine!(a_late_put_does_not_revive_an_indexed_record, the_index_follows_any_stream);

type Index = BTreeMap<(String, Vec<u8>), Record>;

fn update_index(store: &Store, index: &mut Index) -> Result<()> {
    let mut feed = store.resume_cursor("search")?.unwrap_or_else(|| store.read_log_from_start());
    for logged in &mut feed {
        for write in logged?.effective_writes() {
            if write.op == Op::Truncate {
                index.retain(|(table, _), _| table != write.table);
                for record in store.view().scan(write.table) {
                    let record = record?;
                    index.insert((write.table.into(), record.key().into()), record);
                }
                continue;
            }
            // A late write takes effect beneath newer ones, so only the record says what is current.
            let record = store.get(write.table, write.key)?;
            let key = (write.table.into(), write.key.into());
            if record.exists() {
                index.insert(key, record);
            } else {
                index.remove(&key);
            }
        }
    }
    store.save_cursor("search", feed.position())
}

#[test]
fn the_manual_shows_this_loop() {
    let source = include_str!("indexing_loop.rs");
    let start = source.find("type Index").unwrap();
    let end = source.find("#[test]").unwrap();
    assert!(include_str!("../../../docs/operating.md").contains(source[start..end].trim_end()));
}

fn a_late_put_does_not_revive_an_indexed_record(engine: Engine) {
    let node = engine.open();
    let mut index = Index::new();
    for transaction in [delete("a", 2, "k"), put("a", 1, "k", 1)] {
        apply_new(&node, &[transaction]);
        update_index(&node, &mut index).unwrap();
    }
    assert!(index.is_empty(), "{index:?}");
}

fn the_index_follows_any_stream(engine: Engine) {
    let node = engine.open();
    let mut index = Index::new();
    let rng = &mut fastrand::Rng::with_seed(5);
    let transactions = stream::generate(rng, "t", 200);
    for batch in stream::deliveries(rng, &transactions).chunks(2) {
        node.apply_batch(batch).into_iter().for_each(|result| _ = result.unwrap());
        update_index(&node, &mut index).unwrap();
        let expected = Vec::from_iter(read_records(&node).iter().map(Contents::of));
        assert_eq!(Vec::from_iter(index.values().map(Contents::of)), expected);
    }
}
