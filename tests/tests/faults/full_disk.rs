//! A real full disk: a small tmpfs in a private mount namespace.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use applyonce::fs::Disk;
use applyonce::{Error, Markers, Store};
use applyonce_tests::{Engine, assert_fails, create_temp_directory, on_each_engine, wait_until};

use crate::children;
use crate::injection::create_uncompressed_driver;
use crate::oracle::{Oracle, assert_purge_completes, find_leaks, read_files};
use crate::plan::FaultPlan;
use crate::workload::{self, Action, Step};

on_each_engine!(
    reads_continue_and_writes_resume_once_space_is_freed,
    an_engine_recovers_from_a_full_disk_at_any_point_of_a_write,
    a_purge_without_disk_space_fails_and_loses_nothing,
    a_store_on_a_full_disk_opens_for_reading_and_backup,
);

const PAGE_BYTES: u64 = 4096;

/// Runs the calling test again, in a child that sees a 16 MiB file system, and there runs `test`.
fn run_on_small_disk(test: impl FnOnce(&Path)) {
    if let Some(directory) = children::get_directory() {
        return test(&directory);
    }
    let directory = create_temp_directory();
    let mounted = || {
        let mut command = Command::new("unshare");
        let script = r#"mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@""#;
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(directory.path());
        command
    };
    let probe = mounted().arg("true").output();
    assert!(
        probe.as_ref().is_ok_and(|output| output.status.success()),
        "this test needs `unshare` and permission to mount a tmpfs in a user namespace: {probe:?}"
    );
    let mut command = mounted();
    command.arg(children::get_test_binary());
    let output = children::run_this_test(&mut command, directory.path()).output().unwrap();
    let printed = [output.stdout, output.stderr].concat();
    let printed = String::from_utf8_lossy(&printed);
    assert!(
        output.status.success() && printed.contains("1 passed"),
        "{}: {printed}",
        output.status
    );
}

/// A file that uses all free space except a few pages, until it is dropped.
struct DiskFiller(PathBuf);

impl DiskFiller {
    fn with_free_pages(pages: u64, disk: &Path) -> Self {
        let path = disk.join("filler");
        let mut file = File::create(&path).unwrap();
        let block = vec![0; 1 << 20];
        let error = std::iter::repeat_with(|| file.write_all(&block)).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
        file.set_len(file.metadata().unwrap().len() - pages * PAGE_BYTES).unwrap();
        Self(path)
    }
}

impl Drop for DiskFiller {
    fn drop(&mut self) {
        fs::remove_file(&self.0).unwrap();
    }
}

fn open(engine: Engine, disk: &Path) -> Store {
    workload::builder(engine, &disk.join("store"), Disk, &FaultPlan::default()).open().unwrap()
}

fn attempt(step: &Step, store: &Store, oracle: &mut Oracle) -> applyonce::Result<()> {
    let (outcomes, result) = step.run(store);
    oracle.record(step, outcomes);
    oracle.check(store);
    result.inspect_err(|error| assert!(error.is_retryable(), "{error}"))
}

fn reads_continue_and_writes_resume_once_space_is_freed(engine: Engine) {
    run_on_small_disk(|disk| {
        let store = open(engine, disk);
        let mut oracle = Oracle::default();
        let mut steps = (1..).map(|number| Step::random(3, number));
        for pages in [0, 1, 2, 3, 5, 8, 13, 21, 34] {
            let filler = DiskFiller::with_free_pages(pages, disk);
            let failures =
                steps.by_ref().take(500).filter(|step| attempt(step, &store, &mut oracle).is_err());
            let last_failure = failures.take(6).last().expect("the disk should fill up");
            store.status().unwrap();
            drop(filler);
            wait_until("a write after space is freed", || {
                attempt(&last_failure, &store, &mut oracle).and_then(|()| store.checkpoint())
            });
        }
        assert_purge_completes(&store, || read_files(disk));
        store.close().unwrap();
        oracle.check_with_log(&open(engine, disk));
    });
}

/// Each extra free page lets the write fail later. With these long keys, that includes the middle
/// of RocksDB's manifest.
fn an_engine_recovers_from_a_full_disk_at_any_point_of_a_write(engine: Engine) {
    run_on_small_disk(|disk| {
        let directory = disk.join("engine");
        fs::create_dir(&directory).unwrap();
        let mut opened = create_uncompressed_driver(engine).open(&directory).unwrap();
        let mut preserved_snapshot_count = 0;
        let mut keys = Vec::new();
        for pages in 0..8 {
            let key = |end| [vec![pages as u8; 1900], vec![end]].concat();
            let batch = BTreeMap::from([0, 1].map(|end| (key(end), Some(vec![1; 100]))));
            let before = opened.snapshot().unwrap();
            let filler = DiskFiller::with_free_pages(pages, disk);
            let has_failed = opened.write(&batch).is_err();
            drop(filler);
            wait_until("a write after space is freed", || opened.write(&batch));
            // A snapshot expires if the engine reopens with the batch applied, as after an error
            // late in the write or in a background compaction. It must never show the batch.
            match before.get(&key(0)) {
                Ok(None) => preserved_snapshot_count += usize::from(has_failed),
                Err(applyonce::engine::Error::ViewExpired) if engine != Engine::Lmdb => {}
                unexpected => panic!("the earlier snapshot returned {unexpected:?}"),
            }
            keys.extend(batch.into_keys());
        }
        assert!(preserved_snapshot_count > 0, "no snapshot survived a failed write");
        drop(opened);
        let rows = create_uncompressed_driver(engine).open(&directory).unwrap().snapshot().unwrap();
        assert!(keys.iter().all(|key| rows.get(key).unwrap().is_some()));
    });
}

/// A store with a forget that awaits its purge.
fn open_with_pending_forget(engine: Engine, disk: &Path) -> (Store, Oracle) {
    let store = open(engine, disk);
    let mut oracle = Oracle::default();
    let mut steps = Step::series(&[Action::Apply, Action::Import, Action::Source, Action::Purge]);
    steps[3].action = Action::Apply;
    steps.iter().for_each(|step| attempt(step, &store, &mut oracle).unwrap());
    assert!(!find_leaks(&store, read_files(disk)).is_empty());
    (store, oracle)
}

fn a_purge_without_disk_space_fails_and_loses_nothing(engine: Engine) {
    run_on_small_disk(|disk| {
        let (store, mut oracle) = open_with_pending_forget(engine, disk);
        // The last value leaves space for the log's copy, but not for the engine's.
        for pages in [0, 1, 4, 64, 320] {
            let _filler = DiskFiller::with_free_pages(pages, disk);
            assert_fails!(store.purge(), Error::NoRoomToPurge { .. });
            assert!(store.status().unwrap().pending_forgets > 0);
            oracle.check(&store);
        }
        assert_purge_completes(&store, || read_files(disk));
        oracle.check_with_log(&store);
    });
}

fn a_store_on_a_full_disk_opens_for_reading_and_backup(engine: Engine) {
    run_on_small_disk(|disk| {
        let (store, mut oracle) = open_with_pending_forget(engine, disk);
        let filler = DiskFiller::with_free_pages(0, disk);
        let mut steps = (10..500).map(|number| Step::random(5, number));
        let rejected = steps.find(|step| attempt(step, &store, &mut oracle).is_err()).unwrap();
        drop(store);
        // Closing the store may have freed some space.
        let elsewhere = disk.join("more");
        fs::create_dir(&elsewhere).unwrap();
        let second_filler = DiskFiller::with_free_pages(0, &elsewhere);

        let store = open(engine, disk);
        let mut backup = Vec::new();
        oracle.check(&store);
        store.backup("rescue", &mut backup).unwrap();
        let restore_directory = create_temp_directory();
        let builder =
            workload::builder(engine, restore_directory.path(), Disk, &FaultPlan::default());
        oracle.check_with_log(&builder.restore(backup.as_slice(), Markers::Waived).unwrap());

        drop((filler, second_filler));
        wait_until("a write after space is freed", || {
            attempt(&rejected, &store, &mut oracle).and_then(|()| store.checkpoint())
        });
        assert_purge_completes(&store, || read_files(disk));
    });
}
