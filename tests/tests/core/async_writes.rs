//! Awaited writes never block their executor, and blocking calls do not overtake them.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use applyonce::{Error, Fields, Pending, State, Store, Transaction, fields};
use applyonce_tests::{
    Engine, TestStore, assert_fails, block_on, get_integer, on_each_engine, read_transactions,
    wait_until,
};

use crate::{add, put};

on_each_engine!(
    no_commit_of_a_group_is_synced_before_the_group_ends,
    a_task_runs_while_awaited_writes_are_blocked,
    blocking_calls_wait_for_earlier_submissions,
    closing_commits_the_queued_writes,
);

/// Only a failing test waits for all of it.
const LATCH_TIMEOUT: Duration = Duration::from_secs(60);
const MEBIBYTE: usize = 1 << 20;

/// Controls a hook that blocks each change to table `gate` until it is released.
struct Latch {
    entered: mpsc::Receiver<()>,
    release: mpsc::Sender<()>,
}

impl Latch {
    fn wait_until_entered(&self) {
        self.entered.recv_timeout(LATCH_TIMEOUT).unwrap();
    }

    fn release(&self) {
        self.release.send(()).unwrap();
    }
}

fn open_with_latch(engine: Engine) -> (TestStore, Latch) {
    let (enter, entered) = mpsc::channel();
    let (release, released) = mpsc::channel();
    let released = Arc::new(Mutex::new(released));
    let store = engine.open_with(move |builder| {
        let (enter, released) = (enter.clone(), Arc::clone(&released));
        builder.hook("latch", 1, move |change, _| {
            if change.new.table() == "gate" {
                enter.send(())?;
                released.lock().unwrap().recv_timeout(LATCH_TIMEOUT)?;
            }
            Ok(())
        })
    });
    (store, Latch { entered, release })
}

/// Returns once the store's write thread is inside the hook.
fn block_write_thread(store: &Store, latch: &Latch) -> Pending<applyonce::Result<()>> {
    let blocked = store.submit_write(|tx| tx.put("gate", "k", fields! { "v": tx.version().0 }));
    latch.wait_until_entered();
    blocked.map(|result| result.map(drop))
}

fn a_task_runs_while_awaited_writes_are_blocked(engine: Engine) {
    let (store, latch) = open_with_latch(engine);
    let build_gated = |log_key| Transaction::new("a", log_key).add("gate", "k", "v", 1);
    let submissions: [&dyn Fn() -> Pending<bool>; 4] = [
        &|| store.submit(build_gated(1)).map(|result| result.is_ok()),
        &|| store.submit_batch(&[build_gated(2)]).map(|results| results[0].is_ok()),
        &|| store.submit_write(|tx| tx.add("gate", "k", "v", 1)).map(|result| result.is_ok()),
        &|| store.submit_write(|tx| tx.truncate("gate")).map(|result| result.is_ok()),
    ];
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for (index, submit) in submissions.into_iter().enumerate() {
        let read_and_write = |tx: &mut applyonce::Draft| {
            let count = get_integer(tx.get("t", "count"), "v").unwrap_or(0);
            tx.put("t", "count", fields! { "v": count + 1 })
        };
        // `biased` polls in order, so the latch is released only if neither write blocks the thread.
        let (is_committed, queued, ()) = runtime.block_on(async {
            tokio::join!(
                biased;
                async { submit().await },
                async { store.submit_write(read_and_write).await },
                async {
                    latch.wait_until_entered();
                    latch.release();
                },
            )
        });
        assert!(is_committed, "submission {index} blocked the executor");
        queued.unwrap();
    }
    assert_eq!(get_integer(store.get("t", "count"), "v"), Some(4));
    assert_eq!(store.get("gate", "k").unwrap().state(), State::Deleted);
}

fn blocking_calls_wait_for_earlier_submissions(engine: Engine) {
    let store = engine.open();
    for round in 1..=50 {
        drop(store.submit(add("a", 2 * round - 1, "k", 1)));
        let read = store.write(|tx| Ok(get_integer(tx.get("t", "k"), "v"))).unwrap().value;
        assert_eq!(read, Some(2 * round as i64 - 1));

        drop(store.submit_batch(&[add("a", 2 * round, "k", 1)]));
        store.sync().unwrap();
        assert_eq!(get_integer(store.get("t", "k"), "v"), Some(2 * round as i64));
    }
}

fn closing_commits_the_queued_writes(engine: Engine) {
    let mut store = engine.open();
    let pending = Vec::from_iter((1..=500).map(|log_key| store.submit(add("a", log_key, "k", 1))));
    let closed = Store::clone(&store);
    store.reopen();
    assert!(pending.into_iter().all(|commit| commit.wait().unwrap().is_applied()));
    assert_eq!(get_integer(store.get("t", "k"), "v"), Some(500));
    assert_fails!(block_on(closed.submit(put("a", 501, "k", 1))), Error::Closed);
}

fn build_large_put(log_key: u64) -> Transaction {
    Transaction::new("a", log_key).put("t", "k", Fields::opaque(&vec![0; 16 * MEBIBYTE]))
}

#[test]
fn dropped_futures_are_cancelled_beyond_the_queue_limit() {
    let (store, latch) = open_with_latch(Engine::Lmdb);
    let blocked = block_write_thread(&store, &latch);
    for log_key in 1..=6 {
        let mut pending = store.submit(build_large_put(log_key));
        let polled = Pin::new(&mut pending).poll(&mut Context::from_waker(Waker::noop()));
        assert!(polled.is_pending());
    }
    let kept = store.submit(put("a", 7, "k", 1));
    latch.release();
    blocked.wait().unwrap();
    kept.wait().unwrap();

    let receipts = store.view().receipts().unwrap();
    let received = Vec::from_iter((1..=7).filter(|&key| receipts.contains("a", key.into())));
    assert_eq!(received, [1, 2, 3, 4, 7]);
}

#[test]
fn a_caller_that_keeps_no_result_is_throttled_and_loses_nothing() {
    let (store, latch) = open_with_latch(Engine::Lmdb);
    let blocked = block_write_thread(&store, &latch);
    let (sender, submitted) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            for log_key in 1..=6 {
                drop(store.submit(build_large_put(log_key)));
                sender.send(log_key).unwrap();
            }
        });
        assert_eq!(Vec::from_iter(submitted.iter().take(4)), [1, 2, 3, 4]);
        let fifth = submitted.recv_timeout(Duration::from_millis(500));
        latch.release();
        assert!(fifth.is_err(), "more than 64 MiB were queued");
    });
    blocked.wait().unwrap();
    store.sync().unwrap();
    assert_eq!(read_transactions(&store).len(), 7);
}

#[test]
fn a_panic_reaches_the_caller_and_spares_later_writes() {
    let store = Engine::Lmdb.open();
    let panicking = store.submit_write(|tx| -> applyonce::Result<()> {
        tx.add("t", "k", "v", 1)?;
        panic!("closure failed")
    });
    let later = store.submit_write(|tx| tx.add("t", "k", "v", 10));
    let payload = thread::spawn(|| panicking.wait()).join().unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"closure failed"));
    later.wait().unwrap();
    assert_eq!(get_integer(store.get("t", "k"), "v"), Some(10));
}

#[test]
fn a_queued_closure_cannot_deadlock_on_its_own_store() {
    let store = Engine::Lmdb.open();
    let handle = Store::clone(&store);
    let nested = store.submit_write(move |_| {
        handle.sync()?;
        handle.submit(put("a", 1, "k", 1)).wait()
    });
    assert_fails!(nested.wait(), Error::Reentered);
}

#[test]
fn a_queued_closure_that_owns_the_last_handle_closes_the_store() {
    let directory = applyonce_tests::create_temp_directory();
    let store = Store::builder(&directory).open().unwrap();
    let handle = store.clone();
    let (sender, dropped) = mpsc::channel();
    let pending = store.submit_write(move |tx| {
        dropped.recv().unwrap();
        tx.put("t", handle.node(), fields! {})
    });
    drop(store);
    sender.send(()).unwrap();
    pending.wait().unwrap();
    let store = wait_until("the store is closed", || Store::builder(&directory).open());
    assert!(store.get("t", "local").unwrap().exists());
}

#[test]
fn records_expire_while_the_queue_has_a_backlog() {
    let now_micros = Arc::new(AtomicU64::new(1_800_000_000_000_000));
    let has_expired = Arc::new(AtomicBool::new(false));
    let directory = applyonce_tests::create_temp_directory();
    let (clock, expiry_flag) = (Arc::clone(&now_micros), Arc::clone(&has_expired));
    let builder = Store::builder(&directory).clock(move || clock.load(Ordering::SeqCst));
    let builder = builder.hook("expiry", 1, move |change, _| {
        expiry_flag.fetch_or(change.is_expiry(), Ordering::SeqCst);
        Ok(())
    });
    let store = builder.open().unwrap();
    let lifetime = Duration::from_secs(1);
    store.write(|tx| tx.put_expiring("t", "k", fields! {}, tx.version_after(lifetime)?)).unwrap();

    // The backlog lasts for `LATCH_TIMEOUT`, unless the record expires.
    const BACKLOG_LENGTH: u32 = 3000;
    let submit_slow_write = |_| {
        let has_expired = Arc::clone(&has_expired);
        store.submit_write(move |_| {
            if !has_expired.load(Ordering::SeqCst) {
                thread::sleep(LATCH_TIMEOUT / BACKLOG_LENGTH);
            }
            Ok(has_expired.load(Ordering::SeqCst))
        })
    };
    let mut backlog = Vec::from_iter((0..BACKLOG_LENGTH).map(submit_slow_write));
    now_micros.fetch_add(2_000_000, Ordering::SeqCst);
    assert!(backlog.pop().unwrap().wait().unwrap().value, "the expirer waited for the backlog");
}

fn no_commit_of_a_group_is_synced_before_the_group_ends(engine: Engine) {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    let pending = node.submit_group(0, |group| {
        let local = group.try_write(|tx| tx.add("t", "k", "v", 1));
        let failed = group.try_write(|tx| tx.add("", "k", "v", 1));
        let replicated = group.apply_batch(&[crate::put("a", 1, "other", 1)]);
        thread::sleep(Duration::from_millis(50));
        let was_synced = local.is_ready() || replicated.is_ready();
        (was_synced, local, failed, replicated)
    });
    let (was_synced, local, failed, replicated) = pending.wait().unwrap();
    assert!(!was_synced);
    assert!(local.is_ready() && replicated.is_ready());
    assert!(local.wait().unwrap().commit.is_some());
    assert!(failed.wait().is_err());
    assert!(replicated.wait()[0].as_ref().unwrap().is_applied());
}
