//! The keys of index entries hold payloads, so canaries must leave them too.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use applyonce::index::Index;
use applyonce::{Error, Hook, Markers, Store, Transaction, fields};
use applyonce_tests::{Engine, apply_new, create_temp_directory, on_each_engine};

use crate::canary::{self, Canaries, Canary};
use crate::injection::intercept_steps;
use crate::{forget, make_scannable, open};

on_each_engine!(
    a_purge_erases_index_keys,
    a_purge_erases_the_keys_of_an_unfinished_index,
    an_interrupted_drop_leaks_into_no_backup_and_survives_no_purge,
    an_interrupted_retirement_leaks_into_no_backup_and_survives_no_purge,
    a_restore_writes_no_index_key_that_a_newer_marker_covers,
);

const RECORD_COUNT: u32 = 1500;

fn define_index() -> Index {
    Index::new("by_secret", "t", ["secret"]).unique()
}

/// Applies a record for each canary. Every tenth value is too long for a key.
///
/// A table file leaves out what a key shares with the one before, which would hide a canary. So
/// each value begins with two bytes of its own.
fn apply_records(store: &Store) {
    let build_put = |number: u32| {
        let bytes = if number.is_multiple_of(10) { 2000 } else { 10 };
        let prefix = [(number / 200 + 2) as u8, (number % 200 + 2) as u8];
        let value = [&prefix[..], &Canary::text(number).spread_over(bytes)].concat();
        let transaction = Transaction::new("writer", u64::from(number) + 1);
        transaction.put("t", format!("k{number:04}"), fields! { "secret": value })
    };
    apply_new(store, &Vec::from_iter((0..RECORD_COUNT).map(build_put)));
}

/// Forgets the first and last record, which bound RocksDB's files, and others between. Returns the
/// canaries that must stay.
fn forget_records(store: &Store) -> Canaries {
    let is_forgotten = |number: &u32| number.is_multiple_of(7) || *number == RECORD_COUNT - 1;
    let build_forget = |number: u32| forget(u64::from(number) + 10_000, &format!("k{number:04}"));
    apply_new(store, &Vec::from_iter((0..RECORD_COUNT).filter(is_forgotten).map(build_forget)));
    (0..RECORD_COUNT).filter(|number| !is_forgotten(number)).map(Canary::text).collect()
}

fn a_purge_erases_index_keys(engine: Engine) {
    let node = open(engine);
    node.create_index(define_index()).unwrap();
    apply_records(&node);
    node.checkpoint().unwrap();
    let retained = forget_records(&node);
    assert_eq!(canary::find_in_engine(&node, canary::find_in_file).len() as u32, RECORD_COUNT);
    node.purge().unwrap();
    canary::assert_same(&canary::find_on_disk(&node), &retained, "after the purge");
    assert_eq!(node.view().index("by_secret").unwrap().count(), retained.len());
}

fn a_purge_erases_the_keys_of_an_unfinished_index(engine: Engine) {
    let node = open(engine);
    apply_records(&node);
    node.create_index_in_background(define_index()).unwrap();
    let retained = forget_records(&node);
    node.purge().unwrap();
    assert!(matches!(node.view().index("by_secret"), Err(Error::IndexNotReady(_))));
    canary::assert_same(&canary::find_on_disk(&node), &retained, "during the build");
    node.maintain().unwrap();
    canary::assert_same(&canary::find_on_disk(&node), &retained, "after the build");
}

fn an_interrupted_drop_leaks_into_no_backup_and_survives_no_purge(engine: Engine) {
    check_interrupted_removal(
        engine,
        |store| store.create_index(define_index()),
        |store| store.drop_index("by_secret"),
    );
}

fn an_interrupted_retirement_leaks_into_no_backup_and_survives_no_purge(engine: Engine) {
    let hook = Hook::new("copies", 1, |change, rows| {
        let key = change.new.key();
        match change.new.field("secret") {
            Some(secret) => Ok(rows.put(key, secret.as_bytes().unwrap())?),
            None => Ok(rows.delete(key)?),
        }
    });
    check_interrupted_removal(
        engine,
        |store| store.add_hook(hook),
        |store| store.retire_hook("copies"),
    );
}

/// Fails `remove` after its first sync, which leaves rows that no forget reaches.
fn check_interrupted_removal(
    engine: Engine,
    add: impl FnOnce(&Store) -> applyonce::Result<()>,
    remove: impl FnOnce(&Store) -> applyonce::Result<bool>,
) {
    let remaining_syncs = Arc::new(AtomicI64::new(i64::MAX));
    let syncs = Arc::clone(&remaining_syncs);
    let node = engine.open_with(intercept_steps(engine, move |step| {
        let is_failing = step == "sync" && syncs.fetch_sub(1, Ordering::Relaxed) <= 0;
        if is_failing { Err(io::Error::other("injected failure")) } else { Ok(()) }
    }));
    add(&node).unwrap();
    apply_records(&node);
    remaining_syncs.store(1, Ordering::Relaxed);
    remove(&node).unwrap_err();
    remaining_syncs.store(i64::MAX, Ordering::Relaxed);

    let retained = forget_records(&node);
    let status = node.status().unwrap();
    assert_eq!((status.indexes.len(), status.hooks.len()), (0, 1));
    let mut backup = Vec::new();
    node.backup("test", &mut backup).unwrap();
    canary::assert_same(&canary::find_in_bytes(&backup), &retained, "in the backup");
    node.purge().unwrap();
    canary::assert_same(&canary::find_on_disk(&node), &retained, "after the purge");
}

fn a_restore_writes_no_index_key_that_a_newer_marker_covers(engine: Engine) {
    let node = open(engine);
    node.create_index(define_index()).unwrap();
    apply_records(&node);
    let mut backup = Vec::new();
    node.backup("test", &mut backup).unwrap();
    let retained = forget_records(&node);
    let mut markers = Vec::new();
    node.export_markers(&mut markers).unwrap();

    let directory = create_temp_directory();
    let builder = make_scannable(engine, engine.builder(directory.path())).manual_maintenance();
    let restored = builder.restore(&*backup, Markers::From(&mut markers.as_slice())).unwrap();
    assert_eq!(restored.view().index("by_secret").unwrap().count(), retained.len());
    restored.close().unwrap();
    let found = canary::find_in_directory(directory.path(), canary::find_in_file);
    canary::assert_same(&found, &retained, "after the restore");
}
