//! Every reader of the log gets the outcome of each write.

use applyonce::{
    Error, Feed, Markers, Op, Receipts, Store, Transaction, Write, WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, apply_new, assert_fails, create_temp_directory, on_each_engine, set_tiny_sizes, stream,
};

use crate::{delete, forget, put, puts};

on_each_engine!(
    a_subscriber_sees_that_a_put_was_rejected,
    the_log_keeps_the_outcomes_that_the_caller_got,
    the_outcomes_of_a_large_truncate_are_logged,
    an_import_ends_only_the_feeds_that_it_concerns,
);

fn read_outcomes(store: &Store) -> Vec<Vec<WriteOutcome>> {
    let entries = store.read_log().map(Result::unwrap);
    entries.map(|logged| logged.writes().map(|(_, outcome)| outcome.clone()).collect()).collect()
}

fn a_subscriber_sees_that_a_put_was_rejected(engine: Engine) {
    let node = engine.open();
    let mut feed = node.subscribe();
    let late = Transaction::new("a", 1).put("t", "other", fields! {}).put("t", "k", fields! {});
    apply_new(&node, &[delete("a", 2, "k"), late.clone()]);
    assert_eq!(feed.recv().unwrap().effective_writes().count(), 1);

    let logged = feed.recv().unwrap();
    assert_eq!(Vec::from_iter(logged.effective_writes().map(|write| write.key)), [b"other"]);
    let history = node.history("t", b"k").unwrap().last().unwrap().unwrap();
    assert!(matches!(history.writes().next(), Some((_, WriteOutcome::Rejected(_)))));

    let mut json = Vec::new();
    logged.write_json(&mut json);
    let json = String::from_utf8(json).unwrap();
    assert!(json.ends_with(r#""key":"k","fields":{},"outcome":"rejected"}]}"#), "{json}");
    assert_eq!(Transaction::from_json(&json).unwrap(), late);
}

fn the_log_keeps_the_outcomes_that_the_caller_got(engine: Engine) {
    let mut node = engine.open();
    let rng = &mut fastrand::Rng::with_seed(3);
    let mut transactions = stream::generate(rng, "t", 300);
    rng.shuffle(&mut transactions);
    transactions.push(forget("z", 1000, "k"));
    let mut expected = Vec::new();
    for result in node.apply_batch(&transactions) {
        let mut outcomes = result.unwrap().writes().to_vec();
        outcomes.retain(|outcome| *outcome != WriteOutcome::NoOp);
        expected.push(outcomes);
    }
    for name in ["applied", "merged", "superseded", "rejected"] {
        assert!(expected.iter().flatten().any(|outcome| outcome.name() == name), "{name}");
    }
    assert_eq!(read_outcomes(&node), expected);

    node.crash();
    node.purge().unwrap();
    assert_eq!(read_outcomes(&node), expected);

    let directory = create_temp_directory();
    let mut backup = Vec::new();
    node.backup("backup", &mut backup).unwrap();
    let restored = engine.builder(directory.path()).restore(backup.as_slice(), Markers::Waived);
    assert_eq!(read_outcomes(&restored.unwrap()), expected);
}

fn the_outcomes_of_a_large_truncate_are_logged(engine: Engine) {
    let node = engine.open_with(set_tiny_sizes);
    apply_new(&node, &puts(1..200));
    apply_new(&node, &[put("a", 500, "k", 1)]);
    let late_delete = Write::new("t", b"k", Op::Delete);
    apply_new(&node, &[Transaction::new("b", 300).truncate("t").write(late_delete)]);
    let outcomes = read_outcomes(&node).pop().unwrap();
    assert_eq!(outcomes, [WriteOutcome::Applied, WriteOutcome::Superseded]);
}

fn an_import_ends_only_the_feeds_that_it_concerns(engine: Engine) {
    let mut node = engine.open();
    let start = node.subscribe().position();
    let mut unrelated = node.subscribe().only_table("t");
    let affected = [node.subscribe(), node.subscribe().only_table("imported")];
    for table in ["imported", "imported later"] {
        let mut import = node.import("rows").unwrap();
        import.add(&Transaction::new("old", 1).put(table, "k", fields! {})).unwrap();
        import.finish(&Receipts::default()).unwrap();
    }
    apply_new(&node, &[delete("a", 1, "k").put("u", "k", fields! {})]);

    let read_next = |feed: &mut Feed| feed.recv().map(|logged| logged.transaction);
    assert_eq!(read_next(&mut unrelated).unwrap(), delete("a", 1, "k"));
    for mut feed in affected {
        assert_fails!(read_next(&mut feed), Error::NeedsSnapshot { .. });
    }
    node.reopen();
    assert!(read_next(&mut node.read_log_from(start).only_table("t")).is_ok());

    // An install may change any table.
    let mut snapshot = Vec::new();
    node.snapshot("copy", &mut snapshot).unwrap();
    let mut feed = node.subscribe().only_table("t");
    node.install(snapshot.as_slice(), applyonce::InstallMode::Merge).unwrap();
    assert_fails!(read_next(&mut feed), Error::NeedsSnapshot { .. });
}
