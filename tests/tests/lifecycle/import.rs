//! Loading existing data.

use applyonce::Error;
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, index, on_each_engine, read_records,
    read_transactions,
};

use crate::*;

on_each_engine!(
    an_import_resumes_from_its_mark_after_a_crash,
    imported_records_merge_by_their_stamps,
    metadata_is_durable_with_the_records_before_it,
    without_a_receipt_the_stored_record_shows_a_duplicate,
    an_unfinished_import_holds_back_the_automatic_horizon,
    a_replace_makes_an_import_start_over,
);

fn run_import(store: &Store, transactions: &[Transaction], receipts: &Receipts) {
    let mut import = store.import("old").unwrap();
    transactions.iter().for_each(|transaction| import.add(transaction).unwrap());
    import.finish(receipts).unwrap();
}

fn an_import_resumes_from_its_mark_after_a_crash(engine: Engine) {
    let mut store = engine.open_with(|builder| index::install(set_tiny_sizes(builder)));
    let rows = puts(1..=250);
    let mut first_attempt = store.import("old").unwrap();
    assert_eq!(first_attempt.resume_from().unwrap(), None);
    for (row, done) in rows[..200].iter().zip(1_u8..) {
        first_attempt.add(row).unwrap();
        first_attempt.mark(&[done]);
    }
    store.crash();

    let done = usize::from(store.import("old").unwrap().resume_from().unwrap().unwrap()[0]);
    assert_eq!(read_records(&store).len(), done);
    run_import(&store, &rows[done - 5..], &build_receipts("a", 250));
    store.crash();
    assert_eq!(store.import("old").unwrap().resume_from().unwrap(), None);
    assert_eq!((read_records(&store).len(), read_transactions(&store)), (250, vec![]));
    index::assert_matches_records(&store);
    apply_duplicates(&store, &rows);
}

fn imported_records_merge_by_their_stamps(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &[put("b", 9, "newer", 9), delete("b", 8, "dead"), add("b", 7, "sum", 1)]);
    apply_new(&store, &[forget("b", 6, "secret")]);
    let keys = ["newer", "dead", "sum", "secret", "plain"];
    run_import(&store, &keys.map(|key| put("old", 5, key, 100)), &Receipts::default());
    apply_new(&store, &[put("b", 4, "plain", 4)]);
    assert_eq!(keys.map(|key| get_value(&store, key)), [Some(9), None, Some(101), None, Some(100)]);
    assert_fails!(
        store.import("old").unwrap().add(&add("old", 5, "k", 1)),
        Error::NotImportable(_)
    );
}

fn metadata_is_durable_with_the_records_before_it(engine: Engine) {
    let mut store = engine.open();
    let mut import = store.import("old").unwrap();
    for (key, is_flushed) in [("kept", true), ("lost", false)] {
        import.add(&put("old", 5, key, 1)).unwrap();
        import.set_metadata("last", Some(key.as_bytes())).unwrap();
        if is_flushed {
            import.flush().unwrap();
        }
    }
    store.crash();
    assert_eq!(["kept", "lost"].map(|key| get_value(&store, key)), [Some(1), None]);
    assert_eq!(store.view().metadata("last").unwrap().unwrap(), b"kept");
}

fn without_a_receipt_the_stored_record_shows_a_duplicate(engine: Engine) {
    let store = engine.open();
    let left = [
        delete("a", 1, "dead"),
        Transaction::new("a", 2).invalidate("t", "stub", fields! {}).delete("t", "too"),
        Transaction::new("a", 3).relocate("t", "stub", &["west"]),
    ];
    run_import(&store, &left, &Receipts::default());
    apply_duplicates(&store, &left);
    assert_eq!(read_transactions(&store), []);
    apply_new(&store, &[delete("b", 1, "dead"), delete("a", 4, "dead")]);
}

fn an_unfinished_import_holds_back_the_automatic_horizon(engine: Engine) {
    let store = engine.open();
    let mut started = store.import("old").unwrap();
    let mut source = store.source("wal").unwrap();
    source.submit(&delete("wal", 20, "k")).unwrap();
    store.maintain().unwrap();
    started.mark(b"half");
    started.flush().unwrap();
    drop(started);
    store.maintain().unwrap();

    run_import(&store, &[put("wal", 10, "k", 1)], &build_receipts("wal", 10));
    store.maintain().unwrap();
    assert_eq!((get_horizon(&store), get_state(&store, "k")), (Some(20), State::Absent));
}

fn a_replace_makes_an_import_start_over(engine: Engine) {
    let store = engine.open();
    let mut import = store.import("old").unwrap();
    import.mark(b"half");
    import.flush().unwrap();
    store.install(take_snapshot(&engine.open()).as_slice(), InstallMode::Replace).unwrap();
    assert_eq!(import.resume_from().unwrap(), None);
}
