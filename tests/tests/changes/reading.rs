//! What a feed yields, and when.

use std::thread;
use std::time::Duration;

use applyonce::{Error, Receipts, TableOptions, Transaction, fields};
use applyonce_tests::transactions::{add, delete, put};
use applyonce_tests::{Engine, apply_duplicates, apply_new, assert_fails, on_each_engine};

use crate::gate::{Call, Gate};
use crate::{configure, describe_batch, drain, open};

on_each_engine!(
    a_feed_yields_old_and_new_records_by_transaction,
    writes_without_a_visible_effect_yield_nothing,
    a_feed_selects_tables_and_a_prefix,
    a_large_transaction_is_split_and_its_end_is_marked,
    an_image_holds_no_cached_body,
    a_change_is_yielded_only_after_its_sync,
    an_import_is_yielded_only_after_its_checkpoint,
    a_waiting_feed_wakes_for_commits_and_for_closing,
);

fn a_feed_yields_old_and_new_records_by_transaction(engine: Engine) {
    let store = open(engine);
    apply_new(&store, &[put("a", 1, "k", 1)]);
    let mut feed = store.changes().subscribe().unwrap();
    let composite = add("a", 3, "k", 1).put("t", "l", fields! { "v": 7 }).add("t", "k", "v", 10);
    apply_new(&store, &[put("a", 2, "k", 2), composite.clone(), delete("a", 4, "l")]);

    assert_eq!(describe_batch(&feed.recv().unwrap()), "k: 1 -> 2");
    let batch = feed.recv().unwrap();
    assert_eq!(describe_batch(&batch), "l: absent -> 7, k: 2 -> 13");
    assert_eq!((batch.identity, batch.ends_transaction), (Some(composite.identity()), true));
    assert_eq!(batch.position, feed.position());
    assert_eq!(drain(&mut feed), ["l: 7 -> deleted"]);

    store.write(|tx| tx.truncate("t")).unwrap();
    assert_eq!(drain(&mut feed), ["k: 13 -> deleted"]);
}

fn writes_without_a_visible_effect_yield_nothing(engine: Engine) {
    let store = engine.open_with(|builder| {
        configure(builder).hook("veto", 1, |change, _| match change.new.key() {
            b"vetoed" => Err("no".into()),
            _ => Ok(()),
        })
    });
    apply_new(&store, &[put("a", 5, "k", 1), delete("a", 6, "gone")]);
    let mut feed = store.changes().subscribe().unwrap();
    apply_duplicates(&store, &[put("a", 5, "k", 1)]);
    let message = Transaction::new("a", 8).publish("t", "k", fields! { "v": 1 });
    let uncaptured = Transaction::new("a", 9).put("u", "k", fields! { "v": 1 });
    apply_new(&store, &[put("b", 1, "k", 2), put("b", 2, "gone", 2), put("a", 7, "k", 1)]);
    apply_new(&store, &[message, uncaptured]);
    let vetoed = store.write(|tx| {
        tx.put("t", "k", fields! { "v": 3 })?;
        tx.put("t", "vetoed", fields! { "v": 3 })
    });
    assert_fails!(vetoed, Error::Hook { .. });
    assert!(feed.recv_timeout(Duration::from_millis(1)).unwrap().is_none());

    apply_new(&store, &[put("a", 10, "k", 4)]);
    assert_eq!(drain(&mut feed), ["k: 1 -> 4"]);
}

fn a_feed_selects_tables_and_a_prefix(engine: Engine) {
    let store = open(engine);
    for table in ["tt", "u"] {
        store.set_table_options(table, TableOptions::new().capture_changes()).unwrap();
    }
    let changes = store.changes();
    let queries = [
        changes.clone(),
        changes.clone().table("t"),
        changes.clone().table("t").table("u").prefix("b"),
        changes.clone().prefix("none"),
    ];
    let mut feeds = queries.map(|query| query.subscribe().unwrap());
    let transaction = put("a", 1, "a", 1)
        .put("t", "b", fields! { "v": 2 })
        .put("tt", "b", fields! { "v": 3 })
        .put("u", "bc", fields! { "v": 4 });
    apply_new(&store, &[transaction]);
    // More entries than one step of the reader skips.
    apply_new(&store, &Vec::from_iter((2..5000).map(|key| put("a", key, "a", key as i64))));
    apply_new(&store, &[put("a", 5000, "b", 5)]);

    let [all, table, prefix, none] = feeds.each_mut().map(drain);
    assert_eq!(all[0], "a: absent -> 1, b: absent -> 2, b: absent -> 3, bc: absent -> 4");
    assert_eq!((table[0].as_str(), table.len()), ("a: absent -> 1, b: absent -> 2", 5000));
    assert_eq!(prefix, ["b: absent -> 2, bc: absent -> 4", "b: 2 -> 5"]);
    assert!(none.is_empty());
    assert_eq!(feeds[3].position(), feeds[0].position());
}

fn a_large_transaction_is_split_and_its_end_is_marked(engine: Engine) {
    let store = open(engine);
    let start = store.changes().subscribe().unwrap().position();
    let mut transaction = Transaction::new("a", 1);
    for key in ["a1", "a2", "b1", "b2", "b3"] {
        transaction = transaction.put("t", key, fields! { "body": vec![7_u8; 600 << 10] });
    }
    apply_new(&store, &[transaction.clone(), put("a", 2, "a3", 1)]);
    let read_shapes = |prefix: &str, position| -> Vec<_> {
        let feed = store.changes().prefix(prefix).read_from(position).unwrap();
        feed.map(Result::unwrap)
            .map(|batch| (batch.changes.len(), batch.ends_transaction))
            .collect()
    };
    assert_eq!(read_shapes("", start), [(2, false), (2, false), (1, true), (1, true)]);
    assert_eq!(read_shapes("a", start), [(2, true), (1, true)]);

    let middle = store.changes().read_from(start).unwrap().recv().unwrap().position;
    let resumed = store.changes().read_from(middle).unwrap().recv().unwrap();
    assert_eq!(resumed.changes[0].key(), b"b1");
    assert_eq!(resumed.identity, Some(transaction.identity()));
}

fn an_image_holds_no_cached_body(engine: Engine) {
    let store = open(engine);
    apply_new(&store, &[Transaction::new("a", 1).invalidate("t", "k", fields! { "v": 1 })]);
    let mut feed = store.changes().subscribe().unwrap();
    assert!(store.fill(&store.get("t", "k").unwrap(), &fields! { "body": "cached" }).unwrap());
    apply_new(&store, &[put("a", 2, "k", 2)]);
    let batch = feed.recv().unwrap();
    assert_eq!(describe_batch(&batch), "k: 1 -> 2");
    assert!(batch.changes[0].old.filled().is_none());
}

fn a_change_is_yielded_only_after_its_sync(engine: Engine) {
    let gate = Gate::default();
    let store = gate.open_store(engine);
    let mut feed = store.changes().subscribe().unwrap();
    gate.block(Call::LogSync);
    let pending = store.submit(put("a", 1, "k", 1));
    gate.wait_for_blocked_call();
    let early = drain(&mut feed);
    gate.release();
    pending.wait().unwrap();
    assert!(early.is_empty());
    assert_eq!(drain(&mut feed), ["k: absent -> 1"]);
}

fn an_import_is_yielded_only_after_its_checkpoint(engine: Engine) {
    let gate = Gate::default();
    let store = gate.open_store(engine);
    let mut feed = store.changes().subscribe().unwrap();
    apply_new(&store, &[put("a", 1, "logged", 1)]);
    let mut import = store.import("load").unwrap();
    import.add(&put("old", 1, "imported", 2)).unwrap();
    gate.block(Call::EngineWrite);
    thread::scope(|scope| {
        scope.spawn(|| import.finish(&Receipts::default()).unwrap());
        gate.wait_for_blocked_call();
        let is_visible = store.get("t", "imported").unwrap().exists();
        let early = drain(&mut feed);
        gate.release();
        assert!(is_visible, "the test needs an import that views already show");
        assert_eq!(early, ["logged: absent -> 1"]);
        assert_eq!(describe_batch(&feed.recv().unwrap()), "imported: absent -> 2");
    });
}

fn a_waiting_feed_wakes_for_commits_and_for_closing(engine: Engine) {
    let mut store = open(engine);
    let mut feed = store.changes().subscribe().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    let subscriber = thread::spawn(move || {
        loop {
            match feed.recv() {
                Ok(batch) => sender.send(describe_batch(&batch)).unwrap(),
                closed => break closed,
            }
        }
    });
    for key in 1..50 {
        store.apply(put("a", key, key.to_string(), 1)).unwrap();
        let received = receiver.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!(received, format!("{key}: absent -> 1"));
    }
    store.close_store();
    assert_fails!(subscriber.join().unwrap(), Error::Closed);
}
