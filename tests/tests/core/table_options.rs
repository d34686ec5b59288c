//! Table options: the store remembers them, and replicas compare them.

use applyonce::{
    Error, InstallMode, Markers, MergeFunction, Patch, State, TableOptions, Transaction, Value,
    WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, apply_new, assert_fails, assert_no_change, create_temp_directory, get_integer,
    on_each_engine,
};

on_each_engine!(
    an_update_only_patch_waits_for_an_earlier_put,
    options_that_would_change_records_need_an_empty_table,
    recovery_uses_the_options_of_each_transaction,
    a_program_without_the_function_only_reads,
    an_install_compares_the_options_and_a_restore_keeps_them,
);

fn with_function(name: &str) -> TableOptions {
    TableOptions::new().merge(MergeFunction::new(name, |_, value, operand| {
        let value = value.and_then(Value::as_int).unwrap_or(0);
        Ok((value * 10 + operand.as_int().ok_or("not an integer")?).into())
    }))
}

fn merge_at(version: u64) -> Transaction {
    Transaction::new("a", version).patch("t", "k", Patch::new().merge("f", version as i64))
}

fn an_update_only_patch_waits_for_an_earlier_put(engine: Engine) {
    let mut store =
        engine.open_with(|builder| builder.table("t", TableOptions::new().update_only()));
    store.reopen_with(|builder| builder);
    let outcome = store.apply(Transaction::new("a", 5).add("t", "k", "n", 1)).unwrap();
    assert_eq!(outcome.writes(), [WriteOutcome::NoRecord]);
    assert_eq!(store.get("t", "k").unwrap().state(), State::Absent);
    apply_new(&store, &[Transaction::new("a", 2).put("t", "k", fields! { "n": 10 })]);
    assert_eq!(get_integer(store.get("t", "k"), "n"), Some(11));
    apply_new(&store, &[Transaction::new("a", 3).delete("t", "k")]);
    assert_eq!(store.get("t", "k").unwrap().state(), State::Deleted);
}

fn options_that_would_change_records_need_an_empty_table(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &[Transaction::new("a", 1).put("t", "k", fields! {})]);
    store.set_table_options("t", with_function("first").capture_changes()).unwrap();
    for options in
        [with_function("second"), with_function("first").update_only(), TableOptions::new()]
    {
        assert_fails!(store.set_table_options("t", options), Error::TableNotEmpty { .. });
    }
    apply_new(&store, &[Transaction::new("a", 2).truncate("t")]);
    store.set_table_options("t", TableOptions::new()).unwrap();
    assert!(store.view().table_options().unwrap().is_empty());
}

fn recovery_uses_the_options_of_each_transaction(engine: Engine) {
    let mut store = engine.open();
    store.set_table_options("t", TableOptions::new().update_only()).unwrap();
    apply_new(&store, &[Transaction::new("a", 1).add("t", "k", "n", 1)]);
    store.crash();
    assert_eq!(store.get("t", "k").unwrap().state(), State::Absent);
}

fn a_program_without_the_function_only_reads(engine: Engine) {
    let mut store = engine.open_with(|builder| builder.table("t", with_function("digits")));
    apply_new(&store, &[merge_at(2), merge_at(1)]);

    store.reopen_with(|builder| builder);
    assert_eq!(get_integer(store.get("t", "k"), "f"), Some(12));
    assert_eq!(store.verify().unwrap().problems, []);
    let result = assert_no_change(&store, || store.apply(merge_at(3)));
    assert_fails!(result, Error::MissingMergeFunction { function, .. } if &**function == "digits");
    store.set_table_options("t", with_function("digits")).unwrap();
    apply_new(&store, &[merge_at(3)]);
    assert_eq!(get_integer(store.get("t", "k"), "f"), Some(123));
}

fn an_install_compares_the_options_and_a_restore_keeps_them(engine: Engine) {
    let store = engine.open_with(|builder| builder.table("t", with_function("digits")));
    let plain =
        engine.open_with(|builder| builder.table("t", TableOptions::new().capture_changes()));
    apply_new(&store, &[merge_at(1), merge_at(3)]);
    for (source, target) in [(&store, &plain), (&plain, &store)] {
        let mut snapshot = Vec::new();
        source.snapshot("test", &mut snapshot).unwrap();
        let result = assert_no_change(target, || target.install(&*snapshot, InstallMode::Replace));
        assert_fails!(result, Error::TableMismatch { table, .. } if &**table == "t");
    }

    let mut backup = Vec::new();
    store.backup("test", &mut backup).unwrap();
    let directory = create_temp_directory();
    let restored = engine.builder(directory.path()).restore(&*backup, Markers::Waived).unwrap();
    let schema = restored.view().merge_schema().unwrap();
    schema.check_matches(&store.view().merge_schema().unwrap()).unwrap();
    restored.set_table_options("t", with_function("digits")).unwrap();
    apply_new(&restored, &[merge_at(2)]);
    assert_eq!(get_integer(restored.get("t", "k"), "f"), Some(123));
}
