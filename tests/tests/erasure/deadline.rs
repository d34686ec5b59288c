//! A purge starts by itself once its delay has passed, whatever else the store is doing.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use applyonce::{Builder, Error, InstallMode, State, Transaction};
use applyonce_tests::{Engine, TestStore, apply_new, assert_fails, on_each_engine};

use crate::canary::{self, Canary};
use crate::{count_pending_forgets, forget, make_scannable, open, put, wait_for_purge};

on_each_engine!(
    forgets_wait_for_the_delay_of_the_oldest_and_share_one_purge,
    the_delay_elapses_while_the_store_is_closed,
    a_clock_that_is_stopped_or_is_set_back_does_not_delay_the_purge,
    a_program_that_lacks_the_hooks_still_purges,
    a_long_sweep_does_not_delay_the_purge,
    a_stalled_install_does_not_delay_the_purge,
);

const MINUTE: u64 = 60_000_000;
const START: u64 = 1000 * MINUTE;

/// A store with the default delay and one forget, and the clock that it reads.
fn open_with_forget(
    engine: Engine,
    configure: fn(Builder) -> Builder,
) -> (TestStore, Arc<AtomicU64>) {
    let clock = Arc::new(AtomicU64::new(START));
    let time = Arc::clone(&clock);
    let node = engine.open_with(move |builder| {
        let time = Arc::clone(&time);
        configure(make_scannable(engine, builder).clock(move || time.load(SeqCst)))
    });
    apply_new(&node, &[put(1, "k", Canary::text(1)), forget(2, "k")]);
    (node, clock)
}

#[track_caller]
fn assert_purges_by_itself(node: &TestStore) {
    wait_for_purge(node);
    assert_eq!(canary::find_on_disk(node), [].into());
}

fn forgets_wait_for_the_delay_of_the_oldest_and_share_one_purge(engine: Engine) {
    let (node, clock) = open_with_forget(engine, Builder::manual_maintenance);
    clock.store(START + 10 * MINUTE - 1, SeqCst);
    apply_new(
        &node,
        &(3..102).map(|number| forget(number, &format!("k{number}"))).collect::<Vec<_>>(),
    );
    node.maintain().unwrap();
    assert_eq!((count_pending_forgets(&node), canary::find_on_disk(&node).len()), (100, 1));

    clock.fetch_add(1, SeqCst);
    node.maintain().unwrap();
    let purges = node.view().forgets().map(|forget| forget.unwrap().purge.unwrap());
    let covered: Vec<_> = purges.map(|purge| (purge.first_forget, purge.last_forget)).collect();
    assert_eq!(covered, [(1, 100); 100]);
    assert_eq!(canary::find_on_disk(&node), [].into());
    assert_eq!(node.purge().unwrap(), []);
}

fn the_delay_elapses_while_the_store_is_closed(engine: Engine) {
    let (node, clock) = open_with_forget(engine, |builder| builder);
    let mut crashed = node.copy();
    clock.store(START + 10 * MINUTE, SeqCst);
    crashed.reopen();
    assert_purges_by_itself(&crashed);
}

fn a_clock_that_is_stopped_or_is_set_back_does_not_delay_the_purge(engine: Engine) {
    let (stopped, _) =
        open_with_forget(engine, |builder| builder.purge_delay(Duration::from_millis(100)));
    let (mut set_back, clock) = open_with_forget(engine, |builder| builder);
    set_back.close_store();
    clock.store(START - 500 * MINUTE, SeqCst);
    set_back.reopen();
    assert_purges_by_itself(&stopped);
    assert_purges_by_itself(&set_back);
}

fn a_program_that_lacks_the_hooks_still_purges(engine: Engine) {
    let (mut node, _) = open_with_forget(engine, |builder| builder);
    node.reopen_with(|builder| builder);
    assert_fails!(node.apply(forget(3, "other")), Error::MissingHook { .. });
    assert_purges_by_itself(&node);
}

fn a_long_sweep_does_not_delay_the_purge(engine: Engine) {
    // Each step of the sweep reads the clock, and so takes four minutes.
    let time = Arc::new(AtomicU64::new(START));
    let micros_per_read = Arc::new(AtomicU64::new(0));
    let step = Arc::clone(&micros_per_read);
    let clock = move || time.fetch_add(step.load(SeqCst), SeqCst);
    let node = engine.open_with(move |builder| builder.manual_maintenance().clock(clock.clone()));
    let deletes = (0..5000).fold(Transaction::new("a", 1), |transaction, key| {
        transaction.delete("t", key.to_string())
    });
    apply_new(&node, &[deletes, forget(2, "k")]);
    node.advance_horizon(2.into()).unwrap();

    micros_per_read.store(4 * MINUTE, SeqCst);
    node.maintain().unwrap();
    let purge = node.view().forgets().next().unwrap().unwrap().purge.unwrap();
    assert!((10 * MINUTE..30 * MINUTE).contains(&(purge.started_at.0 - START)));
    assert_eq!(node.status().unwrap().horizon.collected, Some(2.into()));
}

fn a_stalled_install_does_not_delay_the_purge(engine: Engine) {
    let source = open(engine);
    let mut snapshot = Vec::new();
    // Enough for the half that arrives to reach the files of the engine being built.
    let padding = applyonce::Fields::opaque(&[0; 64 << 10]);
    let writes = (10..110)
        .map(|number| Transaction::new("a", number).put("u", number.to_string(), &padding));
    apply_new(&source, &writes.chain([put(1, "k", Canary::text(1))]).collect::<Vec<_>>());
    source.snapshot("for the new node", &mut snapshot).unwrap();

    let node = engine.open_with(move |builder| {
        make_scannable(engine, builder).buffer_bytes(1).purge_delay(Duration::from_millis(100))
    });
    thread::scope(|scope| {
        let (input, mut peer) = io::pipe().unwrap();
        let install = scope.spawn(|| node.install(input, InstallMode::Merge));
        peer.write_all(&snapshot[..snapshot.len() / 2]).unwrap();
        assert_eq!(canary::find_on_disk(&node).len(), 1);
        apply_new(&node, &[forget(2, "k")]);
        assert_purges_by_itself(&node);
        drop(peer);
        assert!(assert_fails!(install.join().unwrap(), Error::InstallGaveWay).is_retryable());
    });
    assert_eq!(node.get("u", "10").unwrap().state(), State::Absent);
    node.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
    assert_eq!(node.get("u", "10").unwrap().state(), State::Live);
    assert_eq!(canary::find_on_disk(&node), [].into());
}
