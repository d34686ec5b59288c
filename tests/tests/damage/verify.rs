//! What `verify` reports for intact stores, corrupt logs and corrupt rows.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::thread;

use applyonce::engine::{Direction, Driver, KeyRange};
use applyonce::index::Index;
use applyonce::{InstallMode, Lmdb, Problem, Store, Transaction, Verification, Version, fields};
use applyonce_tests::{
    Engine, TestStore, apply_new, index, on_each_engine, set_tiny_sizes, stream,
};
use fastrand::Rng;

use crate::store_fixture::{StoreFixture, assert_verifies, flip_bits};

on_each_engine!(
    an_intact_store_verifies_after_each_operation,
    an_intact_store_verifies_during_commits_and_maintenance,
    damage_to_the_log_of_an_open_store_is_found,
    each_kind_of_damage_to_the_engine_is_found,
    the_error_for_a_damaged_record_names_its_table,
    an_index_that_contradicts_its_records_is_found,
    a_damaged_or_missing_change_entry_is_found,
    a_report_counts_every_problem_and_lists_a_hundred,
);

fn an_intact_store_verifies_after_each_operation(engine: Engine) {
    for seed in 0..if engine == Engine::Lmdb { 30 } else { 3 } {
        let mut rng = Rng::with_seed(seed);
        let stream = stream::generate(&mut rng, "t", 60);
        let [node, peer] = [(); 2].map(|()| {
            engine.open_with(|builder| set_tiny_sizes(index::install(builder)).manual_maintenance())
        });
        for transaction in stream::deliveries(&mut rng, &stream) {
            if rng.bool() { &node } else { &peer }.apply(transaction).unwrap();
        }
        assert_verifies(&node);
        let mut snapshot = Vec::new();
        peer.snapshot("peer", &mut snapshot).unwrap();
        node.install(&*snapshot, InstallMode::Merge).unwrap();
        assert_verifies(&node);
        node.advance_horizon(Version(rng.u64(..40))).unwrap();
        node.maintain().unwrap();
        assert_verifies(&node);
        node.purge().unwrap();
        assert_verifies(&node);
        node.install(&*snapshot, InstallMode::Replace).unwrap();
        assert_verifies(&node);
    }
}

fn an_intact_store_verifies_during_commits_and_maintenance(engine: Engine) {
    let retention = applyonce::Retention { bytes: 2000, cap_bytes: 2000 };
    let node = engine.open_with(move |builder| {
        set_tiny_sizes(builder).retention(retention).manual_maintenance()
    });
    let store: &Store = &node;
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for batch in stream::generate(&mut Rng::with_seed(1), "t", 400).chunks(40) {
                apply_new(store, batch);
                store.maintain().unwrap();
                store.purge().unwrap();
            }
        });
        while !writer.is_finished() {
            assert_verifies(store);
        }
    });
}

fn damage_to_the_log_of_an_open_store_is_found(engine: Engine) {
    let fixture = StoreFixture::closed(engine);
    let store = fixture.open().unwrap();
    let last = fixture.locate_transaction(8).0;
    let first = fixture.corrupt_transaction(1);
    flip_bits(&last, 0, 1);
    let report = store.verify().unwrap();
    let [Problem::Log(one), Problem::Log(other)] = &report.problems[..] else {
        panic!("{report:?}")
    };
    assert_eq!((&one.file, &other.file, report.transactions), (&first, &last, 7));
}

type Rows = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// Applies `change` to the engine rows of a copy of `original`, and verifies the copy.
fn verify_modified_copy(
    engine: Engine,
    original: &TestStore,
    change: impl FnOnce(&mut Rows),
) -> Verification {
    open_modified_copy(engine, original, change).verify().unwrap()
}

fn open_modified_copy(
    engine: Engine,
    original: &TestStore,
    change: impl FnOnce(&mut Rows),
) -> TestStore {
    let mut node = original.copy();
    let directory = node.path().join("engine-1");
    let mut engine = match engine {
        Engine::Lmdb => Lmdb::default().open(&directory).unwrap(),
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => applyonce::RocksDb::default().open(&directory).unwrap(),
    };
    let mut rows = Rows::new();
    let mut keep = |key: &[u8], value: &[u8]| {
        rows.insert(key.into(), Some(value.into()));
        ControlFlow::Continue(())
    };
    engine.snapshot().unwrap().scan(&KeyRange::default(), Direction::Forward, &mut keep).unwrap();
    change(&mut rows);
    engine.write(&rows).unwrap();
    drop(engine);
    node.reopen();
    node
}

fn the_error_for_a_damaged_record_names_its_table(engine: Engine) {
    let mut node = engine.open();
    apply_new(&node, &[Transaction::new("a", 1).put("users", "k", fields! { "v": 1 })]);
    node.close_store();
    let node = open_modified_copy(engine, &node, |rows| *find_row(rows, b"r") = Some(vec![9]));
    for result in [
        node.get("users", "k").map(drop),
        node.view().digest().map(drop),
        node.apply(Transaction::new("a", 2).add("users", "k", "v", 1)).map(drop),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with("damaged record in table \"users\""), "{message}");
    }
}

/// The first row whose key begins with `prefix`.
fn find_row<'a>(rows: &'a mut Rows, prefix: &[u8]) -> &'a mut Option<Vec<u8>> {
    rows.iter_mut().find(|(key, _)| key.starts_with(prefix)).unwrap().1
}

fn each_kind_of_damage_to_the_engine_is_found(engine: Engine) {
    let mut node = engine.open();
    let transactions = [
        Transaction::new("a", 1).put("t", "put", fields! { "v": "SECRET" }),
        Transaction::new("a", 2).add("t", "sum", "n", 5),
        Transaction::new("a", 3).forget("t", "gone", "r", "b"),
        Transaction::new("a", 4).delete("t", "deleted"),
    ];
    apply_new(&node, &transactions);
    node.save_cursor("reader", 1.into()).unwrap();
    node.close_store();

    let assert_problems = |change: &dyn Fn(&mut Rows), expected: &[&str]| {
        let report = verify_modified_copy(engine, &node, change);
        assert_eq!(Vec::from_iter(report.problems.iter().map(Problem::to_string)), expected);
    };
    let format_missing_write = |position, key| {
        format!("position {position}: key \"{key}\" of table \"t\" does not show this write")
    };
    let miscounted = "key \"sum\" of table \"t\": counter \"n\" does not match its adds";
    assert_problems(&|_| {}, &[]);
    assert_problems(&|rows| *find_row(rows, b"ru\0put") = None, &[&format_missing_write(1, "put")]);
    assert_problems(
        &|rows| *find_row(rows, b"ru\0deleted") = None,
        &[&format_missing_write(5, "deleted")],
    );
    assert_problems(
        &|rows| *find_row(rows, b"a") = None,
        &[&format_missing_write(2, "sum"), miscounted],
    );
    assert_problems(
        &|rows| *find_row(rows, b"a") = Some(vec![2]),
        &[&format_missing_write(2, "sum"), miscounted],
    );
    assert_problems(
        &|rows| {
            let put = find_row(rows, b"ru\0put").as_mut().unwrap();
            *put.iter_mut().find(|byte| **byte == b'S').unwrap() = b'X';
        },
        &[&format_missing_write(1, "put")],
    );
    assert_problems(
        &|rows| *find_row(rows, b"m") = None,
        &["position 3: the forget of key \"gone\" of table \"t\" has no marker"],
    );
    assert_problems(
        &|rows| *find_row(rows, b"n") = Some(vec![3]),
        &["position 5: log key 4 of origin \"a\" has no receipt"],
    );
    assert_problems(
        &|rows| *find_row(rows, b"ru\0put") = Some(vec![9]),
        &["key \"put\" of table \"t\": damaged row: record"],
    );
    assert_problems(&|rows| *find_row(rows, b"c") = Some(vec![]), &["damaged row: cursor"]);
    assert_problems(&|rows| *find_row(rows, b"f") = Some(vec![]), &["damaged row: forget request"]);
    assert_problems(&|rows| _ = rows.insert(b"?".into(), Some(vec![])), &["damaged row: key"]);
}

fn an_index_that_contradicts_its_records_is_found(engine: Engine) {
    let mut node = engine.open_with(|builder| builder.index(Index::new("by_v", "t", ["v"])));
    apply_new(&node, &[Transaction::new("a", 1).put("t", "k", fields! { "v": "SECRET" })]);
    node.close_store();
    let assert_problem = |change: &dyn Fn(&mut Rows), expected: &str| {
        let report = verify_modified_copy(engine, &node, change);
        assert_eq!(Vec::from_iter(report.problems.iter().map(Problem::to_string)), [expected]);
    };
    let mismatch =
        "key \"k\" of table \"t\": index \"by_v\" does not match it; drop and create the index";
    assert_problem(&|rows| *find_row(rows, b"j") = None, mismatch);
    assert_problem(&|rows| _ = rows.insert(b"j\0\0\0\0\x10k".into(), Some(vec![0, 1])), mismatch);
    assert_problem(&|rows| *find_row(rows, b"j") = Some(vec![]), "damaged row: index entry");
}

fn a_damaged_or_missing_change_entry_is_found(engine: Engine) {
    let mut node = engine.open();
    node.set_table_options("t", applyonce::TableOptions::new().capture_changes()).unwrap();
    apply_new(&node, &applyonce_tests::transactions::puts(1..4));
    node.close_store();
    // Entry 1 marks the start of capture.
    for number in 1..=4_u64 {
        let key = [b"q".as_slice(), &number.to_be_bytes()].concat();
        for value in [None, Some(vec![1, 1, 1])] {
            let report = verify_modified_copy(engine, &node, |rows| {
                assert!(rows.insert(key.clone(), value.clone()).is_some());
            });
            let problems = Vec::from_iter(report.problems.iter().map(Problem::to_string));
            assert_eq!(problems, ["damaged row: change entry"]);
        }
    }
}

fn a_report_counts_every_problem_and_lists_a_hundred(engine: Engine) {
    let mut node = engine.open();
    node.close_store();
    let invalid_rows = (0..5000).map(|number| (format!("?{number}").into_bytes(), Some(vec![])));
    let report = verify_modified_copy(engine, &node, |rows| rows.extend(invalid_rows));
    assert_eq!((report.problem_count, report.problems.len()), (5000, 100));
}
