//! A purge waits for running backups, snapshots and installs, within its bound.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use applyonce::{CopyKind, Error, Fields, InstallMode, Markers, State, Store, Transaction, engine};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, create_temp_directory, on_each_engine, wait_until,
};

use crate::canary::{self, Canary};
use crate::{count_pending_forgets, forget, injection, make_scannable, open, put, wait_for_purge};

on_each_engine!(
    an_explicit_purge_waits_for_a_backup_or_snapshot,
    a_scheduled_purge_waits_for_a_backup,
    a_transfer_starts_while_a_purge_waits_and_lacks_what_was_forgotten,
    a_stalled_backup_delays_one_purge_by_one_delay,
    an_explicit_purge_cancels_a_stalled_install,
    continuous_forgets_do_not_starve_a_reseed,
    continuous_snapshots_do_not_starve_a_purge,
    a_backup_made_while_writes_fail_is_listed_after_recovery,
);

/// An output whose first write blocks until `resume` is disconnected.
struct PausedOutput {
    bytes: Vec<u8>,
    started: Sender<()>,
    resume: Receiver<()>,
}

impl Write for PausedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.started.send(());
        let _ = self.resume.recv();
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A backup or snapshot that has taken its view and is blocked on its output.
struct PausedExport<'scope> {
    resume: Sender<()>,
    thread: ScopedJoinHandle<'scope, applyonce::Result<Vec<u8>>>,
}

impl<'scope> PausedExport<'scope> {
    fn start(scope: &'scope Scope<'scope, '_>, store: &'scope Store, kind: CopyKind) -> Self {
        let (started, started_receiver) = mpsc::channel();
        let (resume, resume_receiver) = mpsc::channel();
        let thread = scope.spawn(move || {
            let mut output = PausedOutput { bytes: Vec::new(), started, resume: resume_receiver };
            match kind {
                CopyKind::Backup => store.backup("slow", &mut output)?,
                CopyKind::Snapshot => store.snapshot("slow", &mut output)?,
            }
            Ok(output.bytes)
        });
        started_receiver.recv().unwrap();
        Self { resume, thread }
    }

    fn finish(self) -> applyonce::Result<Vec<u8>> {
        drop(self.resume);
        self.thread.join().unwrap()
    }
}

/// Waits until the purge is either blocked or done.
fn wait_for_purge_attempt(store: &Store) {
    wait_until("the purge is blocked or done", || {
        store.is_purge_waiting() || count_pending_forgets(store) == 0
    });
}

fn list_earlier_copies(store: &Store, key: &str) -> Vec<String> {
    let certificate = store.view().certificate("t", key).unwrap().unwrap();
    certificate.earlier_copies.into_iter().map(|copy| copy.label).collect()
}

fn an_explicit_purge_waits_for_a_backup_or_snapshot(engine: Engine) {
    for kind in [CopyKind::Backup, CopyKind::Snapshot] {
        let node = open(engine);
        apply_new(&node, &[put(1, "k", Canary::text(1))]);
        let expected = node.view().digest().unwrap();
        let bytes = thread::scope(|scope| {
            let export = PausedExport::start(scope, &node, kind);
            assert_eq!(node.purge().unwrap(), [], "without a forget there is nothing to wait for");
            apply_new(&node, &[forget(2, "k")]);
            let purge = scope.spawn(|| node.purge());
            wait_for_purge_attempt(&node);
            let bytes = export.finish().unwrap();
            assert_eq!(purge.join().unwrap().unwrap().len(), 1);
            bytes
        });
        assert_eq!(canary::find_on_disk(&node), [].into());
        assert_eq!(list_earlier_copies(&node, "k"), ["slow"]);

        let directory = create_temp_directory();
        let builder = engine.builder(directory.path());
        let copy = match kind {
            CopyKind::Backup => builder.restore(bytes.as_slice(), Markers::Waived).unwrap(),
            CopyKind::Snapshot => {
                let copy = builder.open().unwrap();
                copy.install(bytes.as_slice(), InstallMode::Merge).unwrap();
                copy
            }
        };
        assert_eq!(copy.view().digest().unwrap(), expected);
        // The backup's log is consistent with its rows.
        assert_eq!(copy.verify().unwrap().problems, []);
    }
}

fn a_scheduled_purge_waits_for_a_backup(engine: Engine) {
    let time = Arc::new(AtomicU64::new(1 << 50));
    let clock = Arc::clone(&time);
    let clock = move || clock.load(SeqCst);
    let node =
        engine.open_with(move |builder| make_scannable(engine, builder).clock(clock.clone()));
    apply_new(&node, &[put(1, "k", Canary::text(1)), forget(2, "k")]);
    thread::scope(|scope| {
        let export = PausedExport::start(scope, &node, CopyKind::Backup);
        time.fetch_add(600_000_000, SeqCst);
        wait_for_purge_attempt(&node);
        assert_eq!(canary::find_in_bytes(&export.finish().unwrap()), [].into());
    });
    wait_for_purge(&node);
    assert_eq!(canary::find_on_disk(&node), [].into());
}

fn a_transfer_starts_while_a_purge_waits_and_lacks_what_was_forgotten(engine: Engine) {
    let node = open(engine);
    apply_new(&node, &[put(1, "k", Canary::text(1))]);
    thread::scope(|scope| {
        let export = PausedExport::start(scope, &node, CopyKind::Snapshot);
        apply_new(&node, &[forget(2, "k")]);
        scope.spawn(|| node.purge().unwrap());
        wait_for_purge_attempt(&node);
        let mut later = Vec::new();
        node.backup("later", &mut later).unwrap();
        assert_eq!(canary::find_in_bytes(&later), [].into());
        assert_eq!(canary::find_in_bytes(&export.finish().unwrap()).len(), 1);
    });
    assert_eq!(list_earlier_copies(&node, "k"), ["slow"]);
    let copies = node.view().copies().map(Result::unwrap);
    let copies: Vec<_> = copies.map(|copy| (copy.number, copy.forget_count)).collect();
    assert_eq!(copies, [(1, 0), (2, 1)]);
    assert_eq!(node.view().copies_after(1).next().unwrap().unwrap().copy.label, "later");
}

const SHORT_DELAY: Duration = Duration::from_millis(300);

fn open_with_short_delay(engine: Engine) -> TestStore {
    engine.open_with(move |builder| {
        make_scannable(engine, builder).manual_maintenance().purge_delay(SHORT_DELAY)
    })
}

fn a_stalled_backup_delays_one_purge_by_one_delay(engine: Engine) {
    let node = open_with_short_delay(engine);
    apply_new(&node, &[put(1, "k", Canary::text(1))]);
    thread::scope(|scope| {
        let export = PausedExport::start(scope, &node, CopyKind::Backup);
        apply_new(&node, &[forget(2, "k")]);
        let started = Instant::now();
        node.purge().unwrap();
        assert!(started.elapsed() >= SHORT_DELAY);
        assert_eq!(canary::find_on_disk(&node), [].into());

        // `maintain` never waits, so it purges only if the cancelled backup no longer counts.
        apply_new(&node, &[forget(3, "j")]);
        thread::sleep(SHORT_DELAY);
        node.maintain().unwrap();
        assert_eq!(count_pending_forgets(&node), 0);
        assert_fails!(export.finish(), Error::Engine(engine::Error::ViewExpired));
    });
}

/// A store with a record that is larger than a pipe's buffer.
fn open_padded(engine: Engine) -> TestStore {
    let node = open(engine);
    let padding = Fields::opaque(&[0; 1 << 20]);
    apply_new(&node, &[Transaction::new("a", 1).put("u", "padding", &padding)]);
    node
}

fn an_explicit_purge_cancels_a_stalled_install(engine: Engine) {
    let mut snapshot = Vec::new();
    open_padded(engine).snapshot("test", &mut snapshot).unwrap();
    let node = open_with_short_delay(engine);
    thread::scope(|scope| {
        let (input, mut peer) = io::pipe().unwrap();
        let install = scope.spawn(|| node.install(input, InstallMode::Merge));
        peer.write_all(&snapshot[..snapshot.len() / 2]).unwrap();
        apply_new(&node, &[forget(2, "k")]);
        scope.spawn(|| node.purge().unwrap());
        wait_for_purge(&node);
        drop(peer);
        assert_fails!(install.join().unwrap(), Error::InstallGaveWay);
    });
}

fn continuous_forgets_do_not_starve_a_reseed(engine: Engine) {
    let source = open_padded(engine);
    let target = open(engine);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for (store, first_log_key) in [(&source, 2), (&target, 1 << 20)] {
            let is_done = &is_done;
            scope.spawn(move || {
                for log_key in (first_log_key..).take_while(|_| !is_done.load(SeqCst)) {
                    apply_new(store, &[forget(log_key, "k")]);
                    store.purge().unwrap();
                }
            });
        }
        let (input, mut peer) = io::pipe().unwrap();
        let export = PausedExport::start(scope, &source, CopyKind::Snapshot);
        let install = scope.spawn(|| target.install(input, InstallMode::Merge));
        thread::sleep(Duration::from_secs(1));
        let sent = export.finish().map(|bytes| peer.write_all(&bytes));
        drop(peer);
        let installed = install.join();
        is_done.store(true, SeqCst);
        sent.unwrap().unwrap();
        installed.unwrap().unwrap();
    });
    assert_eq!(target.get("u", "padding").unwrap().state(), State::Live);
}

fn continuous_snapshots_do_not_starve_a_purge(engine: Engine) {
    let node = open_with_short_delay(engine);
    apply_new(&node, &[put(1, "k", Canary::text(1)), forget(2, "k")]);
    thread::sleep(SHORT_DELAY);
    thread::scope(|scope| {
        // Each starts before the previous one ends, so that one is always running.
        let mut running = PausedExport::start(scope, &node, CopyKind::Snapshot);
        node.maintain().unwrap();
        let started = Instant::now();
        while count_pending_forgets(&node) > 0 {
            assert!(started.elapsed() < Duration::from_secs(60), "no purge ran");
            let next = PausedExport::start(scope, &node, CopyKind::Snapshot);
            drop(std::mem::replace(&mut running, next).finish());
            thread::sleep(Duration::from_millis(20));
        }
        running.finish().unwrap();
    });
    assert_eq!(canary::find_on_disk(&node), [].into());
}

fn a_backup_made_while_writes_fail_is_listed_after_recovery(engine: Engine) {
    let is_full = Arc::new(AtomicBool::new(false));
    let is_failing = Arc::clone(&is_full);
    let node = engine.open_with(injection::intercept_steps(engine, move |_| {
        if is_failing.load(SeqCst) { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }));
    apply_new(&node, &[put(1, "k", Canary::text(1))]);
    is_full.store(true, SeqCst);
    node.backup("while full", io::sink()).unwrap();
    is_full.store(false, SeqCst);

    apply_new(&node, &[forget(2, "k")]);
    node.purge().unwrap();
    assert_eq!(list_earlier_copies(&node, "k"), ["while full"]);
}

/// Each purge starts a log segment, and merges the small ones before it.
#[test]
fn many_purges_leave_few_log_files() {
    let mut node = open(Engine::Lmdb);
    for number in 1..=200 {
        let key = number.to_string();
        apply_new(&node, &[put(2 * number, &key, Canary::text(1)), forget(2 * number + 1, &key)]);
        node.purge().unwrap();
    }
    let file_count = std::fs::read_dir(node.path().join("log")).unwrap().count();
    assert!(file_count <= 25, "{file_count} files");
    node.crash();
    assert_eq!(node.read_log().map(Result::unwrap).count(), 400);
    assert_eq!(node.verify().unwrap().problems, []);
    assert_eq!(canary::find_on_disk(&node), [].into());
}
