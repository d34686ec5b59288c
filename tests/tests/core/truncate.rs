//! Truncates, of tables that fit the write buffer and of tables that do not.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use applyonce::integration::FencedRange;
use applyonce::{
    Builder, Error, InstallMode, Op, State, Store, Transaction, Version, Write, WriteOutcome,
    fields,
};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_no_change, get_integer, index, on_each_engine,
    read_records, read_transactions,
};

use crate::{add, forget, put, puts};

on_each_engine!(
    a_truncate_deletes_keys_seen_or_not_and_keeps_newer_writes,
    a_truncate_comes_between_repeated_writes,
    a_draft_reads_through_its_own_truncate,
    a_large_table_is_truncated_atomically_and_hooks_run_for_each_record_once,
    a_hook_that_fails_late_in_a_large_table_leaves_no_trace,
    a_payload_beside_a_large_truncate_can_be_purged,
    a_truncate_survives_collection_and_is_included_in_snapshots,
    a_truncate_needs_a_permit_for_every_shard_of_its_table,
);

/// With the index, their changes fill the smallest spilling buffer several times.
const RECORD_COUNT: u64 = 4000;

fn truncate(log_key: u64, version: u64) -> Transaction {
    Transaction::new("b", log_key).version(version).truncate("t")
}

fn set_small_buffer(builder: Builder) -> Builder {
    index::install(builder).buffer_bytes(256 << 10)
}

fn list_keys(store: &Store) -> Vec<String> {
    let name =
        |record: &applyonce::Record| format!("{}/{}", record.table(), record.key().escape_ascii());
    read_records(store).iter().map(name).collect()
}

fn a_truncate_deletes_keys_seen_or_not_and_keeps_newer_writes(engine: Engine) {
    let node = engine.open();
    let elsewhere = Transaction::new("a", 2).put("tt", "old", fields! {});
    apply_new(&node, &[put("a", 1, "old", 1), elsewhere, put("a", 20, "new", 1)]);
    apply_new(&node, &[add("a", 3, "sum", 1), add("a", 21, "sum", 10), truncate(1, 10)]);
    assert_eq!(list_keys(&node), ["t/new", "t/sum", "tt/old"]);
    assert_eq!(get_integer(node.get("t", "sum"), "v"), Some(10));
    assert_eq!(node.get("t", "unseen").unwrap().state(), State::Deleted);
    assert_eq!(node.get("tt", "unseen").unwrap().state(), State::Absent);

    for late in [put("a", 4, "unseen", 1), add("a", 5, "old", 1), truncate(2, 9)] {
        let outcome = node.apply(&late).unwrap();
        let [WriteOutcome::Rejected(rejection)] = outcome.writes() else { panic!("{outcome:?}") };
        assert_eq!(rejection.barrier.version, Version(10));
    }
    let history = node.history("t", b"new").unwrap().map(|logged| logged.unwrap().transaction);
    assert_eq!(Vec::from_iter(history), [put("a", 20, "new", 1), truncate(1, 10), truncate(2, 9)]);

    let keyed = Transaction::new("b", 3).write(Write::new("t", b"new", Op::Truncate));
    assert!(matches!(node.apply(keyed), Err(Error::Invalid(_))));
}

fn a_truncate_comes_between_repeated_writes(engine: Engine) {
    let node = engine.open();
    let stub = |transaction: Transaction| transaction.invalidate("t", "k", fields! {});
    apply_new(&node, &[stub(stub(Transaction::new("a", 1)).truncate("t"))]);
    assert_eq!(node.get("t", "k").unwrap().state(), State::Stub);
}

fn a_draft_reads_through_its_own_truncate(engine: Engine) {
    let node = engine.open_with(index::install);
    apply_new(&node, &[put("a", 1, "gone", 1), add("a", 2, "sum", 1)]);
    let written = node.write(|draft| {
        draft.truncate("t")?;
        assert_eq!(draft.get("t", "gone")?.state(), State::Deleted);
        draft.add("t", "sum", "v", 5)?;
        let scanned = draft.scan("t")?.map(|record| get_integer(record, "v"));
        Ok(Vec::from_iter(scanned))
    });
    assert_eq!(written.unwrap().value, [Some(5)]);
    assert_eq!(list_keys(&node), ["t/sum"]);
    assert_eq!(get_integer(node.get("t", "sum"), "v"), Some(5));
    index::assert_matches_records(&node);
}

fn a_large_table_is_truncated_atomically_and_hooks_run_for_each_record_once(engine: Engine) {
    let calls = Arc::new(AtomicUsize::new(0));
    let mut node = engine.open_with({
        let calls = Arc::clone(&calls);
        move |builder| {
            let calls = Arc::clone(&calls);
            // A queue of the records, so that the hook scans rows that have spilled.
            set_small_buffer(builder).hook("queue", 1, move |change, rows| {
                calls.fetch_add(1, Ordering::Relaxed);
                if change.new.exists() {
                    return Ok(rows.put(change.new.key(), [])?);
                }
                rows.delete(change.old.key())?;
                let neighbours = rows.scan().prefix(&change.old.key()[..5]).reverse();
                let left =
                    neighbours.map(|row| row.map(|(key, _)| key)).collect::<Result<Vec<_>, _>>()?;
                assert!(left.iter().all(|key| key.as_slice() > change.old.key()));
                assert_eq!(left.is_empty(), change.old.key().ends_with(b"9"));
                Ok(())
            })
        }
    });
    apply_new(&node, &puts(1..RECORD_COUNT));
    let before = node.view();
    let mut feed = node.subscribe();
    let last = format!("{:06}", RECORD_COUNT - 1);
    let truncate_and_add =
        Transaction::new("b", 1).version(RECORD_COUNT).truncate("t").add("t", "x", "v", 7);
    calls.store(0, Ordering::Relaxed);

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                let view = node.view();
                let found = ["000001", &last, "x"].map(|key| view.get("t", key).unwrap().exists());
                assert!(found == [true, true, false] || found == [false, false, true]);
                thread::yield_now();
            }
        });
        let results = node.apply_batch(&[
            truncate_and_add.clone(),
            truncate_and_add.clone(),
            add("c", 9000, "x", 1),
        ]);
        is_done.store(true, Ordering::Relaxed);
        let applied = results.into_iter().map(|result| result.unwrap().is_applied());
        assert_eq!(Vec::from_iter(applied), [true, false, true]);
    });
    assert_eq!(calls.swap(0, Ordering::Relaxed) as u64, RECORD_COUNT + 1);
    assert_eq!(before.scan("t").count() as u64, RECORD_COUNT - 1);
    assert_eq!(feed.next().unwrap().unwrap().transaction, truncate_and_add);
    assert!(!node.path().join("scratch").exists());

    node.crash();
    apply_duplicates(&node, std::slice::from_ref(&truncate_and_add));
    assert_eq!(list_keys(&node), ["t/x"]);
    assert_eq!(get_integer(node.get("t", "x"), "v"), Some(8));
    assert_eq!(read_transactions(&node).len() as u64, RECORD_COUNT + 1);
    assert_eq!(calls.load(Ordering::Relaxed), 0);
    index::assert_matches_records(&node);
}

fn a_hook_that_fails_late_in_a_large_table_leaves_no_trace(engine: Engine) {
    let node = engine.open_with(|builder| {
        set_small_buffer(builder).hook("veto", 1, |change, _| {
            let is_kept = change.is_local() && change.old.key() == b"003999";
            if is_kept { Err("it is kept".into()) } else { Ok(()) }
        })
    });
    apply_new(&node, &puts(1..RECORD_COUNT));
    let vetoed = assert_no_change(&node, || node.write(|draft| draft.truncate("t")));
    assert!(matches!(vetoed, Err(Error::Hook { .. })), "{vetoed:?}");
    index::assert_matches_records(&node);

    apply_new(&node, &[truncate(1, RECORD_COUNT)]);
    assert_eq!(list_keys(&node), [""; 0]);
    index::assert_matches_records(&node);
}

fn a_payload_beside_a_large_truncate_can_be_purged(engine: Engine) {
    let node = engine.open_with(set_small_buffer);
    apply_new(&node, &puts(1..1000));
    apply_new(&node, &[truncate(1, 1000).put("t", "k", fields! { "s": "canary-1f7e" })]);
    assert!(node.files_contain("canary-1f7e"));
    apply_new(&node, &[forget("c", 2000, "k")]);
    node.purge().unwrap();
    assert!(!node.files_contain("canary-1f7e"));
}

fn a_truncate_survives_collection_and_is_included_in_snapshots(engine: Engine) {
    let node = engine.open();
    let mut snapshot = Vec::new();
    apply_new(&node, &[put("a", 1, "k", 1), truncate(1, 10)]);
    node.snapshot("peer", &mut snapshot).unwrap();

    let peer = engine.open_with(index::install);
    apply_new(&peer, &[put("c", 5, "old", 1), put("c", 15, "new", 1)]);
    peer.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
    apply_new(&peer, &[put("c", 6, "late", 1)]);
    assert_eq!(list_keys(&peer), ["t/new"]);
    index::assert_matches_records(&peer);

    peer.advance_horizon(Version(12)).unwrap();
    peer.maintain().unwrap();
    assert_eq!(peer.get("t", "k").unwrap().state(), State::Deleted);
}

fn a_truncate_needs_a_permit_for_every_shard_of_its_table(engine: Engine) {
    let node = engine.open();
    let shard = |name: &str| FencedRange {
        shard: name.into(),
        table: "t".into(),
        prefix: name.into(),
        host: None,
    };
    node.set_fenced(vec![shard("a"), shard("b")]).unwrap();
    let truncate_with = |permits: &[&str]| {
        node.write(|draft| {
            permits.iter().for_each(|shard| draft.permit(shard));
            draft.truncate("t")
        })
    };
    assert!(matches!(truncate_with(&["a"]), Err(Error::Fenced { .. })));
    truncate_with(&["a", "b"]).unwrap();
}
