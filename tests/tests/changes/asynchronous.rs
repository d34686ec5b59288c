//! Awaiting a feed never blocks the executor, loses nothing when cancelled, and yields nothing that
//! has been forgotten.

use std::pin::pin;
use std::task::{Context, Waker};

use applyonce::{Error, InstallMode, Op, Retention};
use applyonce_tests::transactions::{forget, put, puts};
use applyonce_tests::{Engine, apply_new, assert_fails, block_on, on_each_engine};
use futures_util::StreamExt;

use crate::gate::{Call, Gate};
use crate::{configure, describe_batch, drain, open};

on_each_engine!(
    a_task_runs_while_a_log_feed_waits_for_the_disk,
    a_task_runs_while_a_change_stream_waits_for_the_disk,
    a_backlog_does_not_starve_other_tasks,
    cancelled_and_blocking_reads_lose_nothing,
    a_forget_erases_what_was_read_ahead,
    an_install_discards_what_was_read_ahead,
    a_stream_ends_after_an_error_and_at_close,
);

/// Runs `read` on a single thread, with a second task that releases its blocked `call`. If `read`
/// blocks the thread, that call times out and fails.
fn run_with_blocked_call<T>(gate: &Gate, call: Call, read: impl Future<Output = T>) -> T {
    gate.block(call);
    let release = async {
        gate.wait_for_blocked_call();
        gate.release();
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async { tokio::join!(biased; read, release).0 })
}

fn a_task_runs_while_a_log_feed_waits_for_the_disk(engine: Engine) {
    let gate = Gate::default();
    let store = gate.open_store(engine);
    apply_new(&store, &puts(1..3));
    let mut feed = store.read_log();
    let logged = run_with_blocked_call(&gate, Call::LogRead, feed.recv_async());
    assert_eq!(logged.unwrap().transaction, puts(1..2)[0]);
}

fn a_task_runs_while_a_change_stream_waits_for_the_disk(engine: Engine) {
    let gate = Gate::default();
    let mut store = gate.open_store(engine);
    apply_new(&store, &[put("a", 1, "k", 1)]);
    store.reopen();
    let mut stream = store.changes().read_retained().unwrap().into_stream();
    let batch = run_with_blocked_call(&gate, Call::EngineRead, stream.next()).unwrap().unwrap();
    assert_eq!(describe_batch(&batch), "k: absent -> 1");
    assert_eq!(stream.position(), batch.position);
}

fn a_backlog_does_not_starve_other_tasks(engine: Engine) {
    let gate = Gate::default();
    let mut store = gate.open_store(engine);
    apply_new(&store, &puts(1..3000));
    store.reopen();
    let mut stream = store.changes().read_retained().unwrap().into_stream();
    block_on(stream.next()).unwrap().unwrap();
    // The rest cannot all have been read ahead, so the stream must yield to the second task.
    let read_rest = stream.take(2998).map(|batch| batch.unwrap().changes[0].key().to_vec());
    let keys = run_with_blocked_call(&gate, Call::EngineRead, read_rest.collect::<Vec<_>>());
    assert_eq!(keys, Vec::from_iter((2..3000).map(|key| format!("{key:06}").into_bytes())));
}

/// Polls `future` once, and drops it.
fn poll_once<T>(future: impl Future<Output = T>) -> Option<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        std::task::Poll::Ready(value) => Some(value),
        std::task::Poll::Pending => None,
    }
}

fn cancelled_and_blocking_reads_lose_nothing(engine: Engine) {
    let store = open(engine);
    let mut changes = store.changes().subscribe().unwrap();
    let mut log = store.subscribe();
    apply_new(&store, &puts(1..600));
    let mut rng = fastrand::Rng::with_seed(1);
    for (key, expected) in (1..).zip(puts(1..600)) {
        let (batch, logged) = match rng.u8(..8) {
            0 => (changes.recv(), log.recv()),
            1 => (
                poll_once(changes.recv_async()).unwrap_or_else(|| changes.recv()),
                poll_once(log.recv_async()).unwrap_or_else(|| log.recv()),
            ),
            _ => (
                poll_once(changes.recv_async()).unwrap_or_else(|| block_on(changes.recv_async())),
                poll_once(log.recv_async()).unwrap_or_else(|| block_on(log.recv_async())),
            ),
        };
        let (batch, logged) = (batch.unwrap(), logged.unwrap());
        assert_eq!(describe_batch(&batch), format!("{key:06}: absent -> {key}"));
        assert_eq!(logged.transaction, expected);
        assert_eq!((changes.position(), log.position()), (batch.position, logged.position.next()));
    }
    assert!(drain(&mut changes).is_empty());
}

fn a_forget_erases_what_was_read_ahead(engine: Engine) {
    let store = open(engine);
    let mut changes = store.changes().subscribe().unwrap();
    let mut log = store.subscribe();
    apply_new(&store, &[put("a", 1, "first", 1), put("a", 2, "k", 2)]);
    block_on(changes.recv_async()).unwrap();
    block_on(log.recv_async()).unwrap();
    apply_new(&store, &[forget("a", 3, "k")]);

    for expected in ["k: absent -> erased", "k: erased -> forgotten (forget)"] {
        assert_eq!(describe_batch(&block_on(changes.recv_async()).unwrap()), expected);
    }
    let logged = block_on(log.recv_async()).unwrap();
    assert!(matches!(logged.transaction.writes().next().unwrap().op, Op::Erased { .. }));
}

fn an_install_discards_what_was_read_ahead(engine: Engine) {
    let [store, source] = [open(engine), open(engine)];
    let mut changes = store.changes().subscribe().unwrap();
    let mut log = store.subscribe();
    apply_new(&store, &[put("a", 1, "first", 1), put("a", 2, "k", 2)]);
    block_on(changes.recv_async()).unwrap();
    block_on(log.recv_async()).unwrap();

    apply_new(&source, &[forget("b", 3, "k")]);
    let mut snapshot = Vec::new();
    source.snapshot("seed", &mut snapshot).unwrap();
    store.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
    assert_fails!(block_on(changes.recv_async()), Error::ChangesUnavailable { .. });
    assert_fails!(block_on(log.recv_async()), Error::NeedsSnapshot { .. });
}

fn a_stream_ends_after_an_error_and_at_close(engine: Engine) {
    let retention = Retention { bytes: 0, cap_bytes: 0 };
    let mut store = engine.open_with(move |builder| configure(builder).retention(retention));
    let mut passed = store.changes().subscribe().unwrap().into_stream();
    apply_new(&store, &puts(1..3));
    store.maintain().unwrap();
    assert_fails!(block_on(passed.next()).unwrap(), Error::ChangesUnavailable { .. });
    assert!(block_on(passed.next()).is_none());

    let mut stream = store.changes().subscribe().unwrap().into_stream();
    let (sender, receiver) = std::sync::mpsc::channel();
    let subscriber = std::thread::spawn(move || {
        while let Some(batch) = block_on(stream.next()) {
            sender.send(batch.unwrap().identity).unwrap();
        }
    });
    for transaction in puts(3..50) {
        store.apply(&transaction).unwrap();
        assert_eq!(receiver.recv().unwrap(), Some(transaction.identity()));
    }
    store.close_store();
    subscriber.join().unwrap();
}
