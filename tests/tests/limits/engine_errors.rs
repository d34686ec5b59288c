//! After any I/O error in the engine, the same process commits again and its views still read.

use std::error::Error as _;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use applyonce::engine::{self, Rows, WriteBuffer};
use applyonce::{Error, Store, Transaction, fields};
use applyonce_tests::{Engine, apply_new, get_integer, on_each_engine};

use crate::child::run_with_faults;
use crate::write_fault::{Fault, FaultInjector};
use crate::{MIB, create_batch, create_driver};

const EIO: i32 = 5;
const ENOSPC: i32 = 28;
const EDQUOT: i32 = 122;
const TIMEOUT: Duration = Duration::from_secs(120);

/// Commits `count` to one record, so that all checkpoints overlap.
fn put_count(store: &Store, count: i64) {
    let transaction = Transaction::new("a", count as u64).put("t", "k", fields! { "n": count });
    apply_new(store, &[transaction]);
}

fn wait_for_checkpoint(store: &Store) {
    let deadline = Instant::now() + TIMEOUT;
    while let Err(error) = store.checkpoint() {
        assert!(Instant::now() < deadline, "checkpoints still fail: {error}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Checks the store's state after `count` commits, also after a reopen.
fn assert_intact(engine: Engine, directory: &Path, store: Store, count: i64) {
    assert_eq!(get_integer(store.get("t", "k"), "n"), Some(count));
    store.close().unwrap();
    let store = engine.builder(directory).open().unwrap();
    assert_eq!(get_integer(store.get("t", "k"), "n"), Some(count));
    assert_eq!(applyonce_tests::read_transactions(&store).len(), count as usize);
}

/// Keeps `fault` active until checkpoints have failed repeatedly, and returns the first error.
fn check_recovery(
    engine: Engine,
    directory: &Path,
    injector: &FaultInjector,
    fault: Fault,
) -> Error {
    let store = engine.builder(directory).manual_maintenance().open().unwrap();
    put_count(&store, 1);
    store.checkpoint().unwrap();
    injector.start_fault(fault);
    let mut count = 1;
    let (view, error) = loop {
        count += 1;
        assert!(count < 40, "no checkpoint failed");
        put_count(&store, count);
        let view = store.view();
        // A failing compaction blocks checkpoints only once level 0 is full.
        if let Err(error) = store.checkpoint()
            && (0..3).all(|_| store.checkpoint().is_err())
        {
            break (view, error);
        }
    };
    assert!(injector.get_hit_count() > 0);
    assert!(error.is_retryable(), "{error}");
    assert_eq!(get_integer(store.get("t", "k"), "n"), Some(count));
    assert!(store.get("t", "absent").unwrap().field("n").is_none());

    injector.stop_fault();
    wait_for_checkpoint(&store);
    match view.get("t", "absent") {
        // The engine kept the batch that it reported as failed, so the state before it is gone.
        Err(Error::Engine(engine::Error::ViewExpired)) if fault.call == "meta-sync" => {}
        record => {
            assert!(record.unwrap().field("n").is_none());
            assert_eq!(get_integer(view.get("t", "k"), "n"), Some(count));
        }
    }
    for _ in 0..10 {
        count += 1;
        put_count(&store, count);
        store.checkpoint().unwrap();
    }
    assert_intact(engine, directory, store, count);
    error
}

macro_rules! test_recovery {
    ($engine:ident: $($name:ident: $call:literal, $path_part:literal, $errno:ident;)+) => {
        $(#[test]
        fn $name() {
            let fault = Fault { call: $call, path_part: $path_part, errno: $errno };
            run_with_faults(|directory, injector| {
                check_recovery(Engine::$engine, directory, injector, fault);
            });
        })+
    };
}

test_recovery! { Lmdb:
    lmdb_recovers_from_a_failed_page_write: "write", "data.mdb", EDQUOT;
    lmdb_recovers_from_a_failed_sync: "sync", "data.mdb", EIO;
    lmdb_recovers_from_a_failed_meta_write_that_took_effect: "meta-sync", "data.mdb", ENOSPC;
}

#[cfg(feature = "rocksdb")]
test_recovery! { RocksDb:
    rocksdb_recovers_from_a_failed_table_write: "write", "incoming.table", EDQUOT;
    rocksdb_recovers_from_a_failed_table_sync: "sync", ".sst", EIO;
    rocksdb_recovers_from_a_failed_manifest_write: "write", "MANIFEST", EDQUOT;
    rocksdb_recovers_from_a_failed_manifest_sync: "sync", "MANIFEST", EIO;
}

#[test]
fn lmdb_recovers_from_enospc_on_its_meta_page_and_names_the_cause() {
    run_with_faults(|directory, injector| {
        let error = check_recovery(Engine::Lmdb, directory, injector, Fault::LMDB_META_PAGE);
        let message = error.to_string();
        assert!(message.contains(directory.join("engine-1").to_str().unwrap()), "{message}");
        assert!(message.contains("free disk space"), "{message}");
        let root_cause = iter::successors(error.source(), |&cause| cause.source()).last().unwrap();
        assert_eq!(root_cause.downcast_ref::<io::Error>().unwrap().raw_os_error(), Some(ENOSPC));
    });
}

#[cfg(feature = "rocksdb")]
#[test]
fn rocksdb_recovers_from_edquot_in_every_compaction_and_names_the_cause() {
    run_with_faults(|directory, injector| {
        let error = check_recovery(Engine::RocksDb, directory, injector, Fault::ROCKSDB_COMPACTION);
        let message = error.to_string();
        assert!(message.contains(directory.join("engine-1").to_str().unwrap()), "{message}");
        assert!(error.source().is_some());
    });
}

#[cfg(feature = "rocksdb")]
#[test]
fn rocksdb_recovers_from_edquot_in_one_compaction() {
    run_with_faults(|directory, injector| {
        let store = Engine::RocksDb.builder(directory).open().unwrap();
        injector.inject_once(Fault::ROCKSDB_COMPACTION);
        for count in 1..=60 {
            put_count(&store, count);
            let view = store.view();
            wait_for_checkpoint(&store);
            assert!(view.get("t", "absent").unwrap().field("n").is_none());
        }
        assert_eq!(injector.get_hit_count(), 1);
        assert_intact(Engine::RocksDb, directory, store, 60);
    });
}

/// RocksDB deletes the table that its `MANIFEST` already names. With few tables the next open fails,
/// and with many it succeeds and later reads fail.
#[cfg(feature = "rocksdb")]
#[test]
fn rocksdb_opens_without_data_loss_after_a_failed_manifest_sync() {
    run_with_faults(|directory, injector| {
        let driver = create_driver(Engine::RocksDb);
        let mut engine = driver.open(directory).unwrap();
        for index in 0..40 {
            if index == 1 || index == 39 {
                // The first sync only reserves a file number.
                injector.inject_at(Fault { call: "sync", path_part: "MANIFEST", errno: EIO }, 2);
                assert!(engine.write(&create_batch(&[index], b"1")).is_err());
                drop(engine);
                engine = driver.open(directory).unwrap();
                assert_eq!(engine.snapshot().unwrap().get(&[index]).unwrap().unwrap(), b"1");
            }
            engine.write(&create_batch(&[index], b"1")).unwrap();
        }
    });
}

#[cfg(feature = "rocksdb")]
#[test]
fn failed_reopens_of_rocksdb_leave_no_files_behind() {
    run_with_faults(|directory, injector| {
        let mut engine = create_driver(Engine::RocksDb).open(directory).unwrap();
        for call in ["write", "sync"] {
            injector.start_fault(Fault { call, path_part: "MANIFEST", errno: EDQUOT });
            let mut list_files_after = |attempt_count| {
                for _ in 0..attempt_count {
                    let error = engine.write(&create_batch(b"k", b"1")).unwrap_err();
                    assert!(error.to_string().contains("raise the disk quota"), "{error}");
                }
                Vec::from_iter(
                    directory.read_dir().unwrap().map(|entry| entry.unwrap().file_name()),
                )
            };
            let initial_count = list_files_after(3).len();
            let files = list_files_after(20);
            assert_eq!(files.len(), initial_count, "{call}: {files:?}");
        }
        injector.stop_fault();
        engine.write(&create_batch(b"k", b"1")).unwrap();
    });
}

on_each_engine!(every_write_and_sync_of_a_checkpoint_may_fail);

fn every_write_and_sync_of_a_checkpoint_may_fail(engine: Engine) {
    run_with_faults(|directory, injector| {
        let driver = create_driver(engine);
        let (buffer, mut writer) = WriteBuffer::open(driver.open(directory).unwrap(), MIB).unwrap();
        let mut keys = Vec::new();
        for call in ["write", "sync"] {
            for ordinal in 1.. {
                let initial_hit_count = injector.get_hit_count();
                let key = format!("{call} {ordinal}").into_bytes();
                writer.set(&key, Some(&key)).unwrap();
                injector.inject_at(Fault { call, path_part: "/data", errno: EIO }, ordinal);
                writer.freeze().unwrap();
                let _ = buffer.wait_for_checkpoint();
                keys.push(key);
                for key in &keys {
                    assert_eq!(writer.get(key).unwrap().as_ref(), Some(key), "{call} {ordinal}");
                }
                // A compaction may have hit the previous fault too, so two attempts can fail.
                assert!((0..3).any(|_| buffer.wait_for_checkpoint().is_ok()), "{call} {ordinal}");
                injector.stop_fault();
                if injector.get_hit_count() == initial_hit_count {
                    assert!(ordinal > 1, "no {call} call was intercepted");
                    break;
                }
            }
        }
        drop((buffer, writer));
        let snapshot = driver.open(directory).unwrap().snapshot().unwrap();
        for key in &keys {
            assert_eq!(snapshot.get(key).unwrap().as_ref(), Some(key));
        }
    });
}

#[test]
fn a_checkpoint_failure_is_reported_until_a_retry_succeeds() {
    run_with_faults(|directory, injector| {
        let engine = create_driver(Engine::Lmdb).open(directory).unwrap();
        let (buffer, mut writer) = WriteBuffer::open(engine, 1 << 20).unwrap();
        injector.start_fault(Fault::LMDB_META_PAGE);
        writer.set(b"k", Some(b"1")).unwrap();
        assert!(buffer.get_checkpoint_failure().is_none());
        writer.freeze().unwrap();
        for _ in 0..3 {
            assert!(buffer.wait_for_checkpoint().is_err());
            assert!(buffer.get_checkpoint_failure().is_some());
        }
        injector.stop_fault();
        let deadline = Instant::now() + TIMEOUT;
        while buffer.get_checkpoint_failure().is_some() {
            assert!(Instant::now() < deadline, "no retry succeeded");
            thread::sleep(Duration::from_millis(50));
        }
        assert_eq!(buffer.get_checkpointed(b"k").unwrap().unwrap(), b"1");
    });
}

#[test]
fn a_failed_direct_write_that_took_effect_leaves_the_buffer_readable() {
    run_with_faults(|directory, injector| {
        let engine = create_driver(Engine::Lmdb).open(directory).unwrap();
        let (buffer, mut writer) = WriteBuffer::open(engine, 1 << 20).unwrap();
        injector.start_fault(Fault { call: "meta-sync", path_part: "data.mdb", errno: EIO });
        assert!(writer.write_through(&create_batch(b"k", b"1")).is_err());
        assert_eq!(writer.get(b"k").unwrap().unwrap(), b"1");
        assert!(buffer.get_checkpointed(b"k").is_err(), "the row is not known to be durable");
        injector.stop_fault();
        writer.write_through(&create_batch(b"k", b"1")).unwrap();
        assert_eq!(buffer.get_checkpointed(b"k").unwrap().unwrap(), b"1");
    });
}
