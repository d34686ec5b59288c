//! The order of arrival does not matter, and old writes that come again never reach the disk.

use applyonce::{InstallMode, Markers, Receipts, Stage, Store, Transaction, fields};
use applyonce_tests::{
    Engine, TestStore, apply_duplicates, apply_new, create_temp_directory, on_each_engine,
};

use crate::canary::{self, Canaries, Canary, assert_same};
use crate::workload::{ErasureWorkload, find_readable};
use crate::{count_pending_forgets, forget, make_scannable, open, put};

on_each_engine!(
    forgets_may_come_before_between_or_after_the_writes,
    a_forget_below_a_later_write_erases_only_what_is_below_it,
    a_forget_below_the_horizon_erases_what_collection_has_folded,
    applying_old_writes_again_stores_nothing,
    importing_old_writes_stores_nothing,
    installing_an_old_snapshot_stores_nothing_forgotten,
    a_forget_that_comes_in_a_snapshot_or_as_an_erased_write_is_purged,
    restoring_an_old_backup_stores_nothing_forgotten,
    a_restore_drops_hook_rows_that_missed_a_forget,
);

fn create_workload() -> ErasureWorkload {
    ErasureWorkload::new(3, 16, 5000)
}

/// A store that has all of the workload's writes and none of its forgets.
fn open_without_forgets(engine: Engine, workload: &ErasureWorkload) -> TestStore {
    let node = open(engine);
    workload.apply_writes(&node);
    node
}

fn open_purged(engine: Engine, workload: &ErasureWorkload) -> TestStore {
    let node = open_without_forgets(engine, workload);
    apply_new(&node, &workload.forgets);
    node.purge().unwrap();
    node
}

fn take_snapshot(store: &Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    store.snapshot("copy", &mut bytes).unwrap();
    bytes
}

/// The checkpoint brings to disk whatever only the write buffer held.
#[track_caller]
fn assert_none_on_disk(node: &TestStore, expected_erased: &Canaries) {
    node.checkpoint().unwrap();
    assert_eq!(&canary::find_on_disk(node) & expected_erased, [].into());
}

fn forgets_may_come_before_between_or_after_the_writes(engine: Engine) {
    let mut workload = create_workload();
    let expected = find_readable(&open_purged(engine, &workload));
    for share in 0..=4 {
        workload.random.shuffle(&mut workload.writes);
        let (before, after) = workload.writes.split_at(workload.writes.len() * share / 4);
        let node = open(engine);
        apply_new(&node, before);
        node.checkpoint().unwrap();
        apply_new(&node, &workload.forgets);
        node.purge().unwrap();
        apply_new(&node, after);
        node.checkpoint().unwrap();
        assert_same(
            &canary::find_on_disk(&node),
            &workload.expected_retained(),
            format!("after {share} quarters"),
        );
        assert_same(&find_readable(&node), &expected, format!("after {share} quarters"));
    }
}

fn a_forget_below_a_later_write_erases_only_what_is_below_it(engine: Engine) {
    let old = Canary::text(1);
    let new = Canary::text(2);
    let delete = Transaction::new("writer", 3).delete("t", "k");
    for (later, kept) in [(delete, Canaries::new()), (put(3, "k", new), [new].into())] {
        let steps = [put(1, "k", old), forget(2, "k"), later];
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let node = open(engine);
            for step in order {
                apply_new(&node, &steps[step..=step]);
                node.checkpoint().unwrap();
                node.purge().unwrap();
            }
            assert_same(&canary::find_on_disk(&node), &kept, format!("{order:?}"));
            assert_same(&find_readable(&node), &kept, format!("{order:?}"));
        }
    }
}

fn a_forget_below_the_horizon_erases_what_collection_has_folded(engine: Engine) {
    let workload = create_workload();
    let node = open_without_forgets(engine, &workload);
    node.advance_horizon(1000.into()).unwrap();
    node.maintain().unwrap();
    assert_eq!(node.status().unwrap().horizon.collected, Some(1000.into()));
    apply_new(&node, &workload.forgets);
    node.purge().unwrap();
    assert_same(&canary::find_on_disk(&node), &workload.expected_retained(), "below the horizon");
}

fn applying_old_writes_again_stores_nothing(engine: Engine) {
    let workload = create_workload();
    let mut node = open_purged(engine, &workload);
    for origin in ["retry", "retry after a restart"] {
        apply_duplicates(&node, &workload.writes);
        let renamed = |original: &Transaction| {
            original.under(&applyonce::Header { origin, ..original.header() })
        };
        apply_new(&node, &workload.writes.iter().map(renamed).collect::<Vec<_>>());
        assert_none_on_disk(&node, &workload.expected_erased());
        node.reopen();
    }
    assert_eq!(count_pending_forgets(&node), 0);
}

fn importing_old_writes_stores_nothing(engine: Engine) {
    let node = open(engine);
    apply_new(&node, &[forget(5, "put"), forget(6, "stub")]);
    node.purge().unwrap();
    let [old, stub, other] = [1, 2, 3].map(Canary::text);
    let mut import = node.import("legacy").unwrap();
    import.add(&put(5, "put", old).put("t", "other", other.fields())).unwrap();
    import.add(&Transaction::new("legacy", 1).invalidate("t", "stub", stub.fields())).unwrap();
    import.finish(&Receipts::default()).unwrap();
    assert_eq!(canary::find_on_disk(&node), [other].into());
}

fn installing_an_old_snapshot_stores_nothing_forgotten(engine: Engine) {
    let workload = create_workload();
    let old = take_snapshot(&open_without_forgets(engine, &workload));
    let expected = find_readable(&open_purged(engine, &workload));
    assert!(!canary::find_in_bytes(&old).is_disjoint(&workload.expected_erased()));
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        let only_forgets = open(engine);
        apply_new(&only_forgets, &workload.forgets);
        only_forgets.purge().unwrap();
        // A higher horizon than the snapshot's makes the install build on the store's own rows.
        let higher_horizon = open_purged(engine, &workload);
        higher_horizon.advance_horizon(1000.into()).unwrap();
        for node in [only_forgets, open_purged(engine, &workload), higher_horizon] {
            node.install(old.as_slice(), mode).unwrap();
            assert_none_on_disk(&node, &workload.expected_erased());
            assert_same(&find_readable(&node), &expected, format!("{mode:?}"));
            assert_eq!(count_pending_forgets(&node), 0);
        }
    }
}

fn a_forget_that_comes_in_a_snapshot_or_as_an_erased_write_is_purged(engine: Engine) {
    let workload = create_workload();
    let source = open_without_forgets(engine, &workload);
    apply_new(&source, &workload.forgets);
    let new = take_snapshot(&source);
    assert!(
        canary::find_in_bytes(&new).is_disjoint(&workload.expected_erased()),
        "even before the purge"
    );
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        let node = open_without_forgets(engine, &workload);
        node.install(new.as_slice(), mode).unwrap();
        assert_eq!(count_pending_forgets(&node), workload.forgets.len() as u64);
        node.purge().unwrap();
        assert_none_on_disk(&node, &workload.expected_erased());
    }

    let source = open(engine);
    let node = open(engine);
    apply_new(&source, &[put(2, "k", Canary::text(2)), forget(3, "k")]);
    apply_new(
        &node,
        &[put(1, "k", Canary::text(1)), applyonce_tests::read_transactions(&source).remove(0)],
    );
    node.purge().unwrap();
    assert_eq!(canary::find_on_disk(&node), [].into());
}

/// Restores an earlier backup of `node` with the markers that it has now.
fn restore(node: &TestStore, backup: &[u8], builder: applyonce::Builder) -> Store {
    let mut markers = Vec::new();
    node.export_markers(&mut markers).unwrap();
    assert_eq!(canary::find_in_bytes(&markers), [].into());
    builder.manual_maintenance().restore(backup, Markers::From(&mut markers.as_slice())).unwrap()
}

fn restoring_an_old_backup_stores_nothing_forgotten(engine: Engine) {
    let workload = create_workload();
    let node = open_without_forgets(engine, &workload);
    let mut backup = Vec::new();
    node.backup("nightly", &mut backup).unwrap();
    assert_same(&canary::find_in_bytes(&backup), &workload.all_canaries(), "the backup");
    apply_new(&node, &workload.forgets);

    let directory = create_temp_directory();
    let restored =
        restore(&node, &backup, make_scannable(engine, engine.builder(directory.path())));
    assert_same(&find_readable(&restored), &find_readable(&node), "restored");
    let stages: Vec<_> = restored.view().forgets().map(|forget| forget.unwrap().stage).collect();
    assert_eq!(stages, vec![Stage::Logical; workload.forgets.len()]);
    restored.close().unwrap();
    assert_same(
        &canary::find_in_directory(directory.path(), canary::find_in_file),
        &workload.expected_retained(),
        "restored",
    );
}

/// The forget changes no record here, yet the hook holds what it covers.
fn a_restore_drops_hook_rows_that_missed_a_forget(engine: Engine) {
    let with_hook = move |builder| {
        make_scannable(engine, builder).hook("first_value", 1, |change, rows| {
            let key = change.new.key();
            let value = change.new.field("secret");
            match value.as_ref().and_then(|value| value.as_bytes()) {
                _ if change.is_forget => Ok(rows.delete(key)?),
                Some(bytes) if !change.old.exists() => Ok(rows.put(key, bytes)?),
                _ => Ok(()),
            }
        })
    };
    let node = engine.open_with(with_hook);
    let mut backup = Vec::new();
    let later = Transaction::new("writer", 3).put("t", "k", fields! { "n": 1 });
    apply_new(&node, &[put(1, "k", Canary::text(1)), later]);
    node.backup("nightly", &mut backup).unwrap();
    apply_new(&node, &[forget(2, "k")]);

    let directory = create_temp_directory();
    restore(&node, &backup, with_hook(engine.builder(directory.path()))).close().unwrap();
    assert_eq!(canary::find_in_directory(directory.path(), canary::find_in_file), [].into());
}
