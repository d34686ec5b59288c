//! Hooks see each visible change once, and their rows commit with it.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use applyonce::State::{self, Absent, Deleted, Forgotten, Live, Relocated, Stub};
use applyonce::engine::{Direction, Driver, KeyRange};
use applyonce::{Builder, Error, Lmdb, Store, Transaction, fields};
use applyonce_tests::{
    Engine, TestStore, apply_duplicates, apply_new, assert_fails, assert_no_change, get_integer,
    index, on_each_engine, set_tiny_sizes,
};

use crate::{add, delete, forget, put, puts};

on_each_engine!(
    a_hook_runs_for_each_visible_change_once,
    a_hook_runs_for_every_forget,
    duplicates_rejections_and_recovery_call_no_hook,
    a_hook_can_veto_a_local_write,
    a_hook_can_check_a_transaction_at_its_end,
    a_failing_hook_leaves_the_transaction_unreceived,
    a_new_hook_is_backfilled_once,
    a_higher_version_starts_from_no_rows,
    a_program_that_lacks_a_hook_can_read_but_not_write,
    a_retired_hook_loses_its_rows,
    hooks_have_separate_rows,
);

/// The old state, the new state and whether it was a forget, for each call.
#[derive(Clone, Default)]
struct CallRecorder(Arc<Mutex<Vec<(State, State, bool)>>>);

impl CallRecorder {
    fn hook(&self) -> impl Fn(Builder) -> Builder + use<> {
        let calls = self.clone();
        move |builder| {
            let calls = calls.clone();
            index::install(builder).hook("calls", 1, move |change, _| {
                calls.0.lock().unwrap().push((
                    change.old.state(),
                    change.new.state(),
                    change.is_forget,
                ));
                Ok(())
            })
        }
    }

    fn take(&self) -> Vec<(State, State, bool)> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    fn apply_and_take(&self, store: &Store, transaction: Transaction) -> Vec<(State, State, bool)> {
        apply_new(store, &[transaction]);
        self.take()
    }
}

fn open_with_recorder(engine: Engine) -> (TestStore, CallRecorder) {
    let calls = CallRecorder::default();
    (engine.open_with(calls.hook()), calls)
}

/// Adds a hook that keeps `row` under each record's key.
fn add_suffix_hook(builder: Builder, name: &str, version: u32, row: &'static str) -> Builder {
    builder.hook(name, version, move |change, rows| {
        Ok(rows.put([change.new.key(), row.as_bytes()].concat(), row)?)
    })
}

fn list_row_keys(store: &Store, hook: &str) -> Vec<String> {
    let rows = store.view().hook_rows(hook).unwrap();
    rows.map(|row| String::from_utf8(row.unwrap().0).unwrap()).collect()
}

fn a_hook_runs_for_each_visible_change_once(engine: Engine) {
    let (node, calls) = open_with_recorder(engine);
    let next = |log_key| Transaction::new("a", log_key);
    let two_writes = put("a", 1, "k", 1).add("t", "k", "v", 1);
    assert_eq!(calls.apply_and_take(&node, two_writes), [(Absent, Live, false)]);
    assert_eq!(calls.apply_and_take(&node, put("a", 2, "k", 2)), []);
    assert_eq!(calls.apply_and_take(&node, next(3).publish("t", "k", fields! {})), []);
    assert_eq!(
        calls.apply_and_take(&node, next(4).invalidate("t", "k", fields! {})),
        [(Live, Stub, false)]
    );
    let relocate = next(5).relocate("t", "k", &["far"]);
    assert_eq!(calls.apply_and_take(&node, relocate), [(Stub, Relocated, false)]);
    assert_eq!(calls.apply_and_take(&node, delete("a", 6, "k")), [(Relocated, Deleted, false)]);
    assert_eq!(calls.apply_and_take(&node, delete("a", 7, "k").delete("t", "absent")), []);
}

fn a_hook_runs_for_every_forget(engine: Engine) {
    let (node, calls) = open_with_recorder(engine);
    assert_eq!(calls.apply_and_take(&node, forget("a", 2, "k")), [(Absent, Forgotten, true)]);
    assert_eq!(calls.apply_and_take(&node, put("a", 9, "k", 1)), [(Forgotten, Live, false)]);
    assert_eq!(calls.apply_and_take(&node, forget("a", 3, "k")), [(Live, Live, true)]);
    assert_eq!(calls.apply_and_take(&node, forget("a", 1, "k")), [(Live, Live, true)]);
}

fn duplicates_rejections_and_recovery_call_no_hook(engine: Engine) {
    let (mut node, calls) = open_with_recorder(engine);
    let stream = [put("a", 5, "k", 1), delete("a", 6, "gone"), forget("a", 7, "erased")];
    apply_new(&node, &stream);
    calls.take();
    apply_duplicates(&node, &stream);
    apply_new(&node, &[put("b", 1, "gone", 1), put("b", 2, "erased", 1), put("b", 3, "k", 2)]);
    node.crash();
    assert_eq!(calls.take(), []);
    index::assert_matches_records(&node);
}

#[derive(Debug)]
struct InDebt;

impl std::fmt::Display for InDebt {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("in debt")
    }
}

impl std::error::Error for InDebt {}

fn a_hook_can_check_a_transaction_at_its_end(engine: Engine) {
    let node = engine.open_with(|builder| {
        builder.hook("unique", 1, |change, rows| {
            let get_value = |record: &applyonce::Record| Some(record.field("v")?.as_int()? as u8);
            if let Some(old) = get_value(change.old) {
                rows.delete([&[old], change.new.key()].concat())?;
            }
            let Some(new) = get_value(change.new) else { return Ok(()) };
            rows.check_at_end(move |rows| match rows.scan().prefix([new]).count() {
                1 => Ok(()),
                _ => Err("the value is taken".into()),
            });
            Ok(rows.put([&[new], change.new.key()].concat(), [])?)
        })
    });
    let write_values = |ada: i64, bob: i64| {
        node.write(|tx| {
            tx.put("t", "ada", fields! { "v": ada })?;
            tx.put("t", "bob", fields! { "v": bob })
        })
    };
    write_values(1, 2).unwrap();
    write_values(2, 1).unwrap();
    assert_fails!(
        assert_no_change(&node, || write_values(3, 3)),
        Error::Hook { is_veto: true, .. }
    );
    assert_eq!(node.view().hook_rows("unique").unwrap().count(), 2);
    assert_eq!(get_integer(node.get("t", "ada"), "v"), Some(2));
}

fn a_hook_can_veto_a_local_write(engine: Engine) {
    let node = engine.open_with(|builder| {
        index::install(builder).hook("no_debt", 1, |change, _| {
            let is_debt = change.new.field("v").and_then(|value| value.as_int()) < Some(0);
            if is_debt && change.is_local() { Err(InDebt.into()) } else { Ok(()) }
        })
    });
    let transfer = assert_no_change(&node, || {
        node.write(|tx| {
            tx.add("t", "payee", "v", 5)?;
            tx.add("t", "payer", "v", -5)
        })
    });
    let veto = assert_fails!(transfer, Error::Hook { hook, .. } if &**hook == "no_debt");
    assert!(!veto.is_retryable());
    assert!(std::error::Error::source(&veto).unwrap().is::<InDebt>());
    let aborted = Error::abort(InDebt);
    assert!(std::error::Error::source(&aborted).unwrap().is::<InDebt>());
    apply_new(&node, &[add("b", 1, "payer", -5)]);
    index::assert_matches_records(&node);
}

fn a_failing_hook_leaves_the_transaction_unreceived(engine: Engine) {
    let is_broken = Arc::new(AtomicBool::new(true));
    let failure_flag = Arc::clone(&is_broken);
    let mut node = engine.open_with(move |builder| {
        let is_broken = Arc::clone(&is_broken);
        index::install(builder).hook("failing", 1, move |change, _| match change.new.key() {
            b"error" if is_broken.load(Ordering::Relaxed) => Err("injected failure".into()),
            b"panic" if is_broken.load(Ordering::Relaxed) => panic!("a payload"),
            _ => Ok(()),
        })
    });
    let count = |log_key, key| add("a", log_key, "count", 1).put("t", key, fields! {});
    let batch = [count(1, "first"), count(2, "error"), count(3, "panic"), count(4, "last")];
    let results = node.apply_batch(&batch);
    assert!(results[0].is_ok() && results[3].is_ok());
    for result in &results[1..3] {
        let error = assert_fails!(result.clone(), Error::Hook { .. });
        assert!(error.is_retryable() && !error.to_string().contains("payload"));
    }
    assert_eq!(get_integer(node.get("t", "count"), "v"), Some(2));
    node.crash();
    index::assert_matches_records(&node);

    failure_flag.store(false, Ordering::Relaxed);
    apply_new(&node, &batch[1..3]);
    assert_eq!(get_integer(node.get("t", "count"), "v"), Some(4));
    index::assert_matches_records(&node);
}

fn a_new_hook_is_backfilled_once(engine: Engine) {
    let mut node = engine.open();
    apply_new(&node, &puts(1..=200));
    apply_new(&node, &[delete("b", 999, "000007")]);
    let calls = CallRecorder::default();
    let hook = calls.hook();
    node.reopen_with(move |builder| hook(set_tiny_sizes(builder)));
    assert_eq!(calls.take(), [(Absent, Live, false); 199]);
    node.crash();
    assert_eq!(calls.take(), []);
    index::assert_matches_records(&node);
}

fn a_higher_version_starts_from_no_rows(engine: Engine) {
    let mut node = engine.open_with(|builder| add_suffix_hook(builder, "marks", 1, "-old"));
    apply_new(&node, &[put("a", 1, "k", 1)]);
    node.reopen_with(|builder| add_suffix_hook(builder, "marks", 2, "-new"));
    assert_eq!(list_row_keys(&node, "marks"), ["k-new"]);

    node.reopen_with(|builder| add_suffix_hook(builder, "marks", 1, "-old"));
    assert_fails!(node.apply(put("a", 2, "k", 2)), Error::MissingHook { version: 2, .. });
    assert_eq!(list_row_keys(&node, "marks"), ["k-new"]);
}

fn a_program_that_lacks_a_hook_can_read_but_not_write(engine: Engine) {
    let mut node = engine.open_with(index::install);
    apply_new(&node, &[put("a", 1, "k", 1)]);
    node = node.copy();
    node.reopen_with(|builder| builder);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(1));
    index::assert_matches_records(&node);
    assert_no_change(&node, || {
        assert_fails!(node.apply(put("a", 2, "k", 2)), Error::MissingHook { .. });
        assert_fails!(node.write(|tx| tx.delete("t", "k")), Error::MissingHook { .. });
    });
    assert!(node.status().unwrap().read_only.unwrap().contains(index::NAME));
    node.reopen_with(index::install);
    apply_new(&node, &[put("a", 2, "k", 2)]);
}

fn a_retired_hook_loses_its_rows(engine: Engine) {
    let mut node = engine.open_with(index::install);
    apply_new(&node, &[put("a", 1, "k", 1)]);
    node.reopen_with(|builder| builder.retire_hook(index::NAME));
    assert_fails!(node.view().hook_rows(index::NAME), Error::UnknownHook(_));
    node.reopen_with(|builder| builder);
    apply_new(&node, &[put("a", 2, "k", 2)]);
    node.reopen_with(index::install);
    index::assert_matches_records(&node);
}

fn hooks_have_separate_rows(engine: Engine) {
    let mut node = engine.open_with(|builder| {
        add_suffix_hook(add_suffix_hook(builder, "a", 1, "-1"), "ab", 1, "-2")
    });
    apply_new(&node, &[put("a", 1, "bk", 1)]);
    assert_eq!([list_row_keys(&node, "a"), list_row_keys(&node, "ab")], [["bk-1"], ["bk-2"]]);
    node.reopen_with(|builder| add_suffix_hook(builder.retire_hook("a"), "ab", 1, "-2"));
    assert_eq!(list_row_keys(&node, "ab"), ["bk-2"]);
}

/// No hook would remove such rows on a forget, so their payloads would never be erased.
#[test]
fn the_rows_of_an_abandoned_backfill_are_removed() {
    let mut node = Engine::Lmdb
        .open_with(|builder| add_suffix_hook(add_suffix_hook(builder, "a", 1, "-1"), "c", 1, "-2"));
    apply_new(&node, &puts(1..=100));
    node.close_store();
    let abandoned =
        set_tiny_sizes(node.builder()).hook("b", 1, |change, rows| match change.new.key() {
            b"000100" => Err("injected failure".into()),
            key => Ok(rows.put(key, [b'x'; 200])?),
        });
    assert_fails!(abandoned.open(), Error::Hook { .. });
    node.reopen();
    assert_eq!([list_row_keys(&node, "a").len(), list_row_keys(&node, "c").len()], [100, 100]);
    node.close_store();

    let rows = Lmdb::default().open(&node.path().join("engine-1")).unwrap().snapshot().unwrap();
    let mut abandoned_count = 0;
    let mut count = |_: &[u8], value: &[u8]| {
        abandoned_count += usize::from(value == [b'x'; 200]);
        ControlFlow::Continue(())
    };
    rows.scan(&KeyRange::default(), Direction::Forward, &mut count).unwrap();
    assert_eq!(abandoned_count, 0);
}
