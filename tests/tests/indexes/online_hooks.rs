//! Hooks that are limited to tables, read other records, or are added and retired on an open store.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use applyonce::{Error, Hook, Store, Transaction, fields};
use applyonce_tests::transactions::{put, puts};
use applyonce_tests::{Engine, apply_new, assert_fails, index, on_each_engine};
use fastrand::Rng;

use crate::count_rows;

on_each_engine!(
    a_hook_sees_only_its_tables,
    a_hook_reads_other_records,
    commits_continue_during_a_backfill,
    a_crash_during_a_backfill_leaves_no_rows,
    a_failed_backfill_leaves_no_hook,
    a_missing_hook_can_be_added_or_retired,
    a_higher_version_replaces_a_running_hook,
    a_hook_cannot_change_hooks_or_indexes,
);

/// A hook that keeps a row named after each record's table and key, and `suffix`.
fn define_listing_hook(name: &str, version: u32, suffix: &'static str) -> Hook {
    Hook::new(name, version, move |change, rows| {
        let key = [change.new.table().as_bytes(), change.new.key(), suffix.as_bytes()].concat();
        Ok(if change.new.exists() { rows.put(key, []) } else { rows.delete(key) }?)
    })
}

fn list_row_keys(store: &Store, hook: &str) -> Vec<String> {
    let rows = store.view().hook_rows(hook).unwrap();
    rows.map(|row| String::from_utf8(row.unwrap().0).unwrap()).collect()
}

fn put_in_tables(store: &Store, key: &str) {
    let tables = ["a", "ab", "b", "c"];
    store.write(|tx| tables.iter().try_for_each(|table| tx.put(table, key, fields! {}))).unwrap();
}

fn a_hook_sees_only_its_tables(engine: Engine) {
    let mut node = engine.open();
    put_in_tables(&node, "1");
    node.reopen_with(|builder| {
        builder.add_hook(define_listing_hook("h", 1, "").tables(["c", "a"]))
    });
    put_in_tables(&node, "2");
    assert_eq!(list_row_keys(&node, "h"), ["a1", "a2", "c1", "c2"]);
    node.write(|tx| tx.truncate("a").and(tx.truncate("ab"))).unwrap();
    node.crash();
    assert_eq!(list_row_keys(&node, "h"), ["c1", "c2"]);

    node.reopen_with(|builder| builder.add_hook(define_listing_hook("h", 1, "").tables(["b"])));
    assert_eq!(list_row_keys(&node, "h"), ["b1", "b2"]);
}

fn a_hook_reads_other_records(engine: Engine) {
    let node = engine.open();
    let customer = Transaction::new("a", 1).put("users", "ada", fields! { "name": "Ada" });
    apply_new(&node, &[customer.put("orders", "ada", fields! {})]);
    let hook = Hook::new("names", 1, |change, rows| {
        let key = change.new.key().to_vec();
        if let Some(name) = rows.get_record("users", &key)?.field("name") {
            rows.put(&*name.as_str().unwrap(), [rows.scan_records("orders").count() as u8])?;
        }
        rows.check_at_end(move |rows| match rows.get_record("users", key)?.exists() {
            true => Ok(()),
            false => Err("no such user".into()),
        });
        Ok(())
    });
    node.add_hook(hook.tables(["orders"])).unwrap();
    assert_eq!(node.view().hook_row("names", "Ada").unwrap(), Some(vec![1]));

    let order = |tx: &mut applyonce::Draft| tx.put("orders", "bob", fields! {});
    assert_fails!(node.write(order), Error::Hook { is_veto: true, .. });
    node.write(|tx| order(tx).and(tx.put("users", "bob", fields! {}))).unwrap();
}

fn commits_continue_during_a_backfill(engine: Engine) {
    const KEY_COUNT: u64 = 10_000;
    let mut node = engine.open_with(|builder| builder.buffer_bytes(1 << 20));
    apply_new(&node, &puts(1..=KEY_COUNT));
    let backfilled_count = Arc::new(AtomicU64::new(0));
    let early_forget_count = Arc::new(AtomicU64::new(0));
    let counters = [&backfilled_count, &early_forget_count].map(Arc::clone);
    // The index fails on a missed or repeated call.
    let hook = Hook::new(index::NAME, 1, move |change, rows| {
        let [backfilled_count, early_forget_count] = &counters;
        let backfilled = backfilled_count.fetch_add((!change.is_local()).into(), Ordering::Relaxed);
        let is_ahead = change.new.key() > format!("{:06}", backfilled + 2000).as_bytes();
        let is_early_forget = change.is_forget && change.old.exists() && is_ahead;
        early_forget_count.fetch_add(is_early_forget.into(), Ordering::Relaxed);
        index::hook(change, rows)
    });

    let store: &Store = &node;
    let mut rng = Rng::with_seed(1);
    thread::scope(|scope| {
        let adder = scope.spawn(|| store.add_hook(hook).unwrap());
        while !adder.is_finished() {
            let change_records = |tx: &mut applyonce::Draft| {
                (0..300).try_for_each(|_| match format!("{:06}", rng.u64(1..=KEY_COUNT)) {
                    key if rng.u8(..8) == 0 => tx.forget("t", key, "request-1", "consent"),
                    key => tx.add("t", key, "v", 1),
                })
            };
            store.write(change_records).unwrap();
        }
    });
    assert!(early_forget_count.load(Ordering::Relaxed) > 0);
    index::assert_matches_records(&node);

    // Opening deletes any rows that the backfill has left behind.
    let row_count = count_rows(&node);
    node.reopen_with(index::install);
    assert_eq!(count_rows(&node), row_count);
    index::assert_matches_records(&node);
}

fn a_crash_during_a_backfill_leaves_no_rows(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &puts(1..=3000));
    let row_count = count_rows(&node);
    let (pause_sender, pause_receiver) = mpsc::sync_channel(0);
    let hook = Hook::new(index::NAME, 1, move |change, rows| {
        if change.new.key() == b"002500" {
            pause_sender.send(())?;
            pause_sender.send(())?;
        }
        index::hook(change, rows)
    });
    let mut crashed = thread::scope(|scope| {
        scope.spawn(|| node.add_hook(hook).unwrap());
        pause_receiver.recv().unwrap();
        let unfinished = node.view().hook_rows(index::NAME).map(drop);
        let crashed = node.copy();
        pause_receiver.recv().unwrap();
        assert_fails!(unfinished, Error::UnknownHook(_));
        crashed
    });
    assert!(crashed.files_contain("in (\"t\""));
    crashed.reopen();
    assert_eq!(count_rows(&crashed), row_count);
    apply_new(&crashed, &[put("b", 9000, "000001", 0)]);
    crashed.add_hook(Hook::new(index::NAME, 1, index::hook)).unwrap();
    index::assert_matches_records(&crashed);
}

fn a_failed_backfill_leaves_no_hook(engine: Engine) {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    apply_new(&node, &puts(1..=2000));
    let row_count = count_rows(&node);
    let failing = Hook::new("failing", 1, |change, rows| match change.new.key() {
        b"002000" => Err("injected failure".into()),
        key => Ok(rows.put(key, [])?),
    });
    assert_fails!(node.add_hook(failing), Error::Hook { .. });
    apply_new(&node, &[put("a", 2001, "002000", 0)]);
    node.maintain().unwrap();
    assert_eq!((count_rows(&node), node.status().unwrap().hooks), (row_count, vec![]));
}

fn a_missing_hook_can_be_added_or_retired(engine: Engine) {
    let mut node = engine.open();
    put_in_tables(&node, "1");
    for name in ["kept", "retired"] {
        node.add_hook(define_listing_hook(name, 2, "").tables(["a"])).unwrap();
    }
    node.reopen_with(|builder| builder.add_hook(define_listing_hook("new", 1, "").tables(["b"])));
    let assert_is_missing = |result: applyonce::Result<()>, name: &str| {
        assert_fails!(result, Error::MissingHook { hook, .. } if **hook == *name);
    };
    assert_is_missing(node.add_hook(define_listing_hook("other", 1, "")), "kept");
    assert_is_missing(node.add_hook(define_listing_hook("kept", 1, "")), "kept");
    node.add_hook(define_listing_hook("kept", 2, "-again").tables(["a"])).unwrap();
    assert_is_missing(node.write(|tx| tx.delete("a", "1")).map(drop), "retired");

    assert!(node.retire_hook("retired").unwrap());
    put_in_tables(&node, "2");
    assert_eq!(list_row_keys(&node, "kept"), ["a1", "a2-again"]);
    assert_eq!(list_row_keys(&node, "new"), ["b1", "b2"]);
    assert_eq!(node.status().unwrap().hooks, [("kept".into(), 2), ("new".into(), 1)]);

    let row_count = count_rows(&node);
    assert!(node.retire_hook("kept").unwrap() && !node.retire_hook("kept").unwrap());
    assert_eq!(count_rows(&node), row_count - 2);
    node.crash();
    put_in_tables(&node, "3");
}

fn a_higher_version_replaces_a_running_hook(engine: Engine) {
    let node = engine.open_with(|builder| builder.add_hook(define_listing_hook("h", 1, "-old")));
    apply_new(&node, &[put("a", 1, "1", 1)]);
    node.add_hook(define_listing_hook("h", 2, "-new")).unwrap();
    apply_new(&node, &[put("a", 2, "2", 1)]);
    assert_eq!(list_row_keys(&node, "h"), ["t1-new", "t2-new"]);
}

fn a_hook_cannot_change_hooks_or_indexes(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &[put("a", 1, "k", 1)]);
    let slot = Mutex::new(Some(Store::clone(&node)));
    let hook = Hook::new("h", 1, move |_, _| {
        let store = slot.lock().unwrap().take().unwrap();
        assert_fails!(store.retire_hook("h"), Error::Reentered);
        assert_fails!(store.add_hook(define_listing_hook("other", 1, "")), Error::Reentered);
        assert_fails!(store.create_index(crate::define_index()), Error::Reentered);
        Ok(())
    });
    node.add_hook(hook).unwrap();
}
