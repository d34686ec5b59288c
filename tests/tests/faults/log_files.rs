//! The log's files through a store: their count, their indexes, and their names in errors.

use std::path::Path;

use applyonce::{Conflict, Error, Retention, Store, Transaction, fields};
use applyonce_tests::{
    Engine, apply_duplicates, assert_fails, create_temp_directory, on_each_engine,
    read_transactions,
};
use fastrand::Rng;

use crate::memory_disk::MemoryDisk;
use crate::plan::{Call, Fault, FaultPlan};
use crate::workload;

on_each_engine!(
    a_32_bit_hash_collision_is_an_identity_conflict,
    the_file_count_does_not_grow_with_the_purge_count,
    a_merge_of_segments_survives_a_failure_at_each_step,
    log_errors_name_the_path,
);

fn a_32_bit_hash_collision_is_an_identity_conflict(engine: Engine) {
    let [original, colliding] = ["00016233", "00033023"]
        .map(|value| Transaction::new("a", 1).put("t", "k", fields! { "v": value }));
    let assert_conflict = |store: &Store| {
        assert_fails!(
            store.apply(&colliding),
            Error::IdentityConflict { conflict: Conflict::OtherWrites, .. }
        );
        apply_duplicates(store, std::slice::from_ref(&original));
    };
    let mut node = engine.open_with(|builder| builder.segment_bytes(1));
    node.apply(&original).unwrap();
    assert_conflict(&node);
    node.apply(Transaction::new("a", 2)).unwrap();
    assert_eq!(node.log_files("index").len(), 1);
    assert_conflict(&node);
    node.reopen();
    assert_conflict(&node);
}

const SECRET: &str = "a payload that is to be erased";

fn put_and_forget(store: &Store, round: u64) {
    let key = round.to_string();
    store.apply(Transaction::new("a", 2 * round).put("t", &key, fields! { "v": SECRET })).unwrap();
    store.apply(Transaction::new("a", 2 * round + 1).forget("t", &key, "r", "b")).unwrap();
}

fn the_file_count_does_not_grow_with_the_purge_count(engine: Engine) {
    let round_count = if engine == Engine::Lmdb { 40 } else { 8 };
    let mut node = engine.open();
    let mut feed = node.read_log();
    for round in 1..=round_count {
        put_and_forget(&node, round);
        // The feed holds a segment that the purge merges.
        assert_eq!(feed.next().unwrap().unwrap().transaction.header().log_key.0, round + 1);
        node.purge().unwrap();
    }
    assert_eq!((node.log_files("log").len(), node.log_files("index").len()), (2, 1));
    assert_eq!(feed.map(Result::unwrap).count() as u64, round_count);
    let transactions = read_transactions(&node);
    assert_eq!(transactions.len() as u64, 2 * round_count);
    node.reopen();
    assert_eq!(read_transactions(&node), transactions);
    assert_eq!(node.verify().unwrap().problems, []);
    apply_duplicates(&node, &transactions);
}

fn a_merge_of_segments_survives_a_failure_at_each_step(engine: Engine) {
    let stride = if engine == Engine::Lmdb { 1 } else { 7 };
    for (fault, loses_power) in [(Fault::Crash, true), (Fault::Partial, false)] {
        for skipped_calls in (0..).step_by(stride) {
            let plan = FaultPlan::default();
            let disk = MemoryDisk::default();
            let directory = create_temp_directory();
            let builder = workload::builder(engine, directory.path(), disk.clone(), &plan)
                .retention(Retention::EVERYTHING);
            let store = builder.clone().segment_bytes(1).open().unwrap();
            (1..=2).for_each(|round| put_and_forget(&store, round));
            let expected = read_transactions(&store);
            store.close().unwrap();

            let mut store = builder.clone().open().unwrap();
            plan.arm(None, skipped_calls, fault);
            let _ = store.purge();
            let has_failed = !plan.state().fired.is_empty();
            plan.state().triggers.clear();
            if loses_power {
                plan.state().active_fault = Some(Fault::Crash);
                drop(store);
                disk.lose_power_at_random(&mut Rng::with_seed(skipped_calls as u64));
                plan.state().active_fault = None;
                assert_eq!(builder.clone().plan_repair(|_| {}).unwrap().plan().losses, []);
                store = builder.open().unwrap();
            }
            assert_eq!(
                read_transactions(&store),
                expected,
                "{fault:?} after {skipped_calls} calls"
            );
            assert_eq!(store.verify().unwrap().problems, []);
            store.purge().unwrap();
            assert_eq!(read_transactions(&store), expected);
            apply_duplicates(&store, &expected);
            for (path, bytes) in disk.read_files() {
                let offset = memchr::memmem::find(&bytes, SECRET.as_bytes());
                assert_eq!(offset, None, "{path:?}: {fault:?} after {skipped_calls} calls");
            }
            if !has_failed {
                assert!(skipped_calls > 10);
                break;
            }
        }
    }
}

fn log_errors_name_the_path(engine: Engine) {
    let plan = FaultPlan::default();
    let directory = create_temp_directory();
    let builder = workload::builder(engine, directory.path(), MemoryDisk::default(), &plan);
    let store = builder.open().unwrap();
    let assert_names = |error: Error, path: &Path| {
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
    };
    let segment_path = directory.path().join("log/00000000000000000001.log");
    for call in [Call::Write, Call::Sync] {
        plan.arm(call, 0, Fault::Error);
        assert_names(store.apply(Transaction::new("a", 1)).unwrap_err(), &segment_path);
        store.apply(Transaction::new("b", call as u64)).unwrap();
    }
    plan.arm(Call::Read, 0, Fault::Error);
    assert_names(store.read_log().next().unwrap().unwrap_err(), &segment_path);
    plan.arm(Call::List, 0, Fault::Error);
    assert_names(store.maintain().unwrap_err(), &directory.path().join("log"));
}
