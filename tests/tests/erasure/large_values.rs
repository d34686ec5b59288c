//! Canaries in values that have files of their own.

use std::io::{self, Read};

use applyonce::{
    Error, InstallMode, Markers, MergeFunction, Patch, Receipts, TableOptions, Transaction, fields,
};
use applyonce_tests::{
    Engine, apply_new, assert_fails, create_temp_directory, on_each_engine, read_transactions,
};

use crate::canary::{self, Canary, assert_same};

use crate::workload::ErasureWorkload;
use crate::{forget, make_scannable, open};

on_each_engine!(
    a_purge_erases_the_covered_files_and_no_others,
    a_purge_erases_operands_and_moved_merge_results,
    a_purge_erases_a_value_that_readers_hold,
    a_covered_value_never_reaches_a_file,
);

const VALUE_BYTES: usize = 600 << 10;

fn put_large(log_key: u64, key: &str, number: u32) -> Transaction {
    let fields = fields! { "body": Canary::text(number).spread_over(VALUE_BYTES) };
    Transaction::new("writer", log_key).put("t", key, fields)
}

fn a_purge_erases_the_covered_files_and_no_others(engine: Engine) {
    for seed in 0..3 {
        let mut node = engine.open_with(move |builder| {
            let builder = builder.table("t", TableOptions::new().set_capture_changes(seed > 0));
            make_scannable(engine, builder).large_value_bytes(0).manual_maintenance()
        });
        let mut workload = ErasureWorkload::new(seed, 30, 64 << 10);
        workload.random.shuffle(&mut workload.writes);
        workload.apply_writes(&node);
        workload.fill_stubs(&node);
        let in_files = canary::find_in_directory(&node.path().join("values"), canary::find_in_file);
        assert!(!in_files.is_disjoint(&workload.expected_erased()), "seed {seed}");

        apply_new(&node, &workload.forgets);
        let logged = read_transactions(&node);
        node.purge().unwrap();
        for stage in ["purged", "crashed"] {
            let found = &canary::find_on_disk(&node) & &workload.all_canaries();
            assert_same(&found, &workload.expected_retained(), format!("seed {seed}, {stage}"));
            node.crash();
        }
        assert!(read_transactions(&node) == logged);
        assert_eq!(node.verify().unwrap().problems, []);
    }
}

fn a_purge_erases_operands_and_moved_merge_results(engine: Engine) {
    let node = open(engine);
    let append = MergeFunction::new("append", |_, value, operand| {
        let parts = [value, Some(operand)].map(|part| part.and_then(|part| part.as_bytes()));
        Ok(parts.map(Option::unwrap_or_default).concat().into())
    });
    node.set_table_options("t", TableOptions::new().merge(append)).unwrap();
    let merge = |log_key, number| {
        let patch = Patch::new().merge("body", Canary::text(number).spread_over(VALUE_BYTES));
        Transaction::new("writer", log_key).patch("t", "k", patch)
    };
    let add = Transaction::new("writer", 5).add("t", "k", "n", 1);
    apply_new(&node, &[put_large(1, "k", 1), merge(2, 2), merge(4, 4), add, forget(3, "k")]);
    node.purge().unwrap();
    assert_same(&canary::find_on_disk(&node), &[Canary::text(4)].into(), "after the purge");
    let expected = Canary::text(4).spread_over(VALUE_BYTES);
    assert!(node.get("t", "k").unwrap().field("body") == Some(expected.into()));
}

fn a_purge_erases_a_value_that_readers_hold(engine: Engine) {
    let node = open(engine);
    apply_new(&node, &[put_large(1, "k", 1), put_large(2, "kept", 2)]);
    let record = node.get("t", "k").unwrap();
    let mut reader = record.open_field("body").unwrap();
    reader.read_exact(&mut [0; 100]).unwrap();
    let kept_record = node.get("t", "kept").unwrap();
    let staged = node.stage_value(Canary::text(3).spread_over(VALUE_BYTES).as_slice()).unwrap();

    apply_new(&node, &[forget(3, "k")]);
    node.purge().unwrap();
    assert_same(&canary::find_on_disk(&node), &[2, 3].map(Canary::text).into(), "after the purge");
    assert_fails!(record.try_fields(), Error::ValueUnavailable(_));
    assert!(io::copy(&mut reader, &mut io::sink()).is_err());
    assert!(kept_record.try_field("body").unwrap().is_some());
    node.write(|tx| tx.set_staged("t", "k", "body", staged)).unwrap();
    assert_eq!(node.verify().unwrap().problems, []);
}

fn a_covered_value_never_reaches_a_file(engine: Engine) {
    let source = open(engine);
    apply_new(&source, &[put_large(1, "k", 1)]);
    let mut backup = Vec::new();
    source.backup("before the forget", &mut backup).unwrap();

    // The directory is created with the first file, so it shows even one that is removed again.
    let node = open(engine);
    apply_new(&node, &[forget(9, "k")]);
    apply_new(&node, &[put_large(2, "k", 2)]);
    apply_new(&node, &[put_large(10, "other", 3).forget("t", "other", "request", "basis")]);
    let mut import = node.import("test").unwrap();
    import.add(&put_large(3, "k", 4)).unwrap();
    import.finish(&Receipts::default()).unwrap();
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        node.install(backup.as_slice(), mode).unwrap();
    }
    assert!(!node.path().join("values").exists());
    assert_same(&canary::find_on_disk(&node), &[].into(), "without a purge");

    let mut markers = Vec::new();
    node.export_markers(&mut markers).unwrap();
    let directory = create_temp_directory();
    let builder = make_scannable(engine, engine.builder(directory.path()));
    drop(builder.restore(backup.as_slice(), Markers::From(&mut markers.as_slice())).unwrap());
    assert!(!directory.path().join("values").exists());
    let found = canary::find_in_directory(directory.path(), canary::find_in_file);
    assert_same(&found, &[].into(), "restored");
}
