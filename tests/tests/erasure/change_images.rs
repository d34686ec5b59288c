//! The change feed retains old and new records, so canaries must leave those too.

use applyonce::{Fields, Markers, Store, TableOptions, Transaction};
use applyonce_tests::{
    ChangeCopy, Engine, TestStore, apply_new, create_temp_directory, on_each_engine,
};

use crate::canary::{self, Canaries, Canary, assert_same};
use crate::workload::ErasureWorkload;
use crate::{forget, make_scannable, open, put};

on_each_engine!(
    a_purge_erases_the_covered_images_and_no_others,
    a_purge_erases_images_after_capture_has_ended,
    no_backup_or_restore_holds_an_image,
);

fn open_with_capture(engine: Engine) -> TestStore {
    let node = open(engine);
    node.set_table_options("t", TableOptions::new().capture_changes()).unwrap();
    node
}

/// The canaries that the change feed yields.
fn find_in_feed(store: &Store) -> Canaries {
    let mut found = Canaries::new();
    for change in store.changes().read_retained().unwrap().flat_map(|batch| batch.unwrap().changes)
    {
        for fields in [change.old.fields(), change.new.fields()].into_iter().flatten() {
            // The wire encoding shows names and integers as they are stored.
            let put = Transaction::new("a", 1).put("t", "k", fields.iter().collect::<Fields>());
            found.extend(canary::find_in_bytes(put.as_bytes()));
        }
    }
    found
}

fn a_purge_erases_the_covered_images_and_no_others(engine: Engine) {
    for seed in 0..3 {
        let mut node = open_with_capture(engine);
        let mut copy = ChangeCopy::new(&node);
        let mut workload = ErasureWorkload::new(seed, 30, 256 << 10);
        if seed > 0 {
            workload.random.shuffle(&mut workload.writes);
        }
        workload.apply_writes(&node);
        workload.fill_stubs(&node);
        assert!(!find_in_feed(&node).is_disjoint(&workload.expected_erased()), "seed {seed}");

        apply_new(&node, &workload.forgets);
        let readable = find_in_feed(&node);
        assert!(readable.is_disjoint(&workload.expected_erased()), "seed {seed}");
        assert!(!readable.is_empty());
        node.purge().unwrap();
        for stage in ["purged", "crashed"] {
            let context = format!("seed {seed}, {stage}");
            let found = &canary::find_on_disk(&node) & &workload.all_canaries();
            assert_same(&found, &workload.expected_retained(), &context);
            assert_same(&find_in_feed(&node), &readable, &context);
            node.crash();
        }
        copy.assert_matches(&node);
        assert_eq!(node.verify().unwrap().problems, []);
    }
}

/// Both cases leave entries that no feed can read, and that maintenance has not deleted yet.
fn a_purge_erases_images_after_capture_has_ended(engine: Engine) {
    let end_capture: [fn(&Store); 2] = [
        |store| store.set_table_options("t", TableOptions::new()).unwrap(),
        |store| store.note_restore().unwrap(),
    ];
    for end_capture in end_capture {
        let node = open_with_capture(engine);
        apply_new(&node, &[put(1, "k", Canary::text(1)), put(2, "kept", Canary::text(2))]);
        end_capture(&node);
        apply_new(&node, &[forget(3, "k")]);
        node.purge().unwrap();
        assert_same(&canary::find_on_disk(&node), &[Canary::text(2)].into(), "after the purge");
    }
}

fn no_backup_or_restore_holds_an_image(engine: Engine) {
    let node = open_with_capture(engine);
    apply_new(&node, &[put(1, "k", Canary::text(1)), put(2, "later", Canary::text(2))]);
    apply_new(&node, &[put(3, "kept", Canary::text(3)), forget(4, "k")]);
    let mut backup = Vec::new();
    node.backup("before the purge", &mut backup).unwrap();
    assert_same(&canary::find_in_bytes(&backup), &[2, 3].map(Canary::text).into(), "backup");

    apply_new(&node, &[forget(5, "later")]);
    let mut markers = Vec::new();
    node.export_markers(&mut markers).unwrap();
    let directory = create_temp_directory();
    let builder = make_scannable(engine, Store::builder(&directory)).manual_maintenance();
    let restored = builder.restore(backup.as_slice(), Markers::From(&mut markers.as_slice()));
    restored.unwrap().close().unwrap();
    let found = canary::find_in_directory(directory.path(), canary::find_in_file);
    assert_same(&found, &[Canary::text(3)].into(), "restored");
}
