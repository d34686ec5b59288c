//! A repair that crashes at each of its steps.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicIsize, Ordering};

use applyonce::fs::{Disk, File, FileSystem};
use applyonce_tests::{Engine, index, on_each_engine};

use crate::store_fixture::{HEADER_BYTES, StoreFixture, edit_file};

on_each_engine!(an_interrupted_repair_can_be_run_again);

/// Allows this many more directory changes, and fails all later ones. A file's contents matter only
/// after its rename, so this reaches every state that a crash can leave.
struct CrashingDisk(AtomicIsize);

impl CrashingDisk {
    fn count_change(&self) -> io::Result<Disk> {
        let is_alive = self.0.fetch_sub(1, Ordering::SeqCst) > 0;
        if is_alive { Ok(Disk) } else { Err(io::Error::other("simulated crash")) }
    }
}

impl FileSystem for CrashingDisk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.count_change()?.create(path)
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Disk.open(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.count_change()?.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.count_change()?.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        Disk.list(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.count_change()?.sync_directory(directory)
    }

    fn free_bytes(&self, directory: &Path) -> io::Result<u64> {
        Disk.free_bytes(directory)
    }
}

fn an_interrupted_repair_can_be_run_again(engine: Engine) {
    let damaged = StoreFixture::killed(engine);
    damaged.corrupt_transaction(1);
    damaged.corrupt_transaction(4);
    edit_file(&damaged.locate_transaction(8).0, |bytes| bytes[..HEADER_BYTES].fill(0));

    let mut rejection_count = 0;
    for step_count in 0.. {
        let fixture = damaged.copy();
        let builder = fixture.node.builder().file_system(CrashingDisk(step_count.into()));
        let applied = builder.plan_repair(|_| {}).unwrap().apply();
        let interrupted = fixture.copy();
        match interrupted.open() {
            Some(store) => index::assert_matches_records(&store),
            None => rejection_count += 1,
        }
        assert_eq!(fixture.repair_and_redeliver().1, [4], "after {step_count} steps");
        if applied.is_ok() {
            break;
        }
    }
    assert!(rejection_count > 10);
}
