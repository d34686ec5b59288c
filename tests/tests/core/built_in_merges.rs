//! The built-in merge functions.

use applyonce::{Error, MergeFunction, Patch, Store, TableOptions, Transaction, Value, fields};
use applyonce_tests::{Engine, TestStore, assert_fails, on_each_engine};

on_each_engine!(merge_patches_follow_rfc_7386, set_unions_converge_in_any_order);

/// Opens the store again without the options, so that it must resolve the function by name.
fn open_with_function(engine: Engine, function: MergeFunction) -> TestStore {
    let mut store = engine.open();
    store.set_table_options("t", TableOptions::new().merge(function)).unwrap();
    store.reopen();
    store
}

fn parse_value(text: &str) -> Value<'_> {
    Value::json(text).unwrap()
}

fn merge_into(store: &Store, target: &str, operand: &str) -> applyonce::Result<Value<'static>> {
    store.write(|tx| {
        tx.put("t", "k", fields! { "v": parse_value(target) })?;
        tx.patch("t", "k", Patch::new().merge("v", parse_value(operand)))
    })?;
    Ok(store.get("t", "k")?.field("v").unwrap().into_owned())
}

fn merge_patches_follow_rfc_7386(engine: Engine) {
    let store = open_with_function(engine, MergeFunction::json_merge_patch());
    for [target, patch, expected] in [
        [r#"{"a":"b"}"#, r#"{"a":"c"}"#, r#"{"a":"c"}"#],
        [r#"{"a":"b"}"#, r#"{"b":"c"}"#, r#"{"a":"b","b":"c"}"#],
        [r#"{"a":"b"}"#, r#"{"a":null}"#, "{}"],
        [r#"{"a":"b","b":"c"}"#, r#"{"a":null}"#, r#"{"b":"c"}"#],
        [r#"{"a":["b"]}"#, r#"{"a":"c"}"#, r#"{"a":"c"}"#],
        [r#"{"a":{"b":"c"}}"#, r#"{"a":{"b":"d","c":null}}"#, r#"{"a":{"b":"d"}}"#],
        [r#"{"a":[{"b":"c"}]}"#, r#"{"a":[1]}"#, r#"{"a":[1]}"#],
        [r#"["a","b"]"#, r#"["c","d"]"#, r#"["c","d"]"#],
        [r#"{"a":"foo"}"#, "null", "null"],
        [r#"{"a":"foo"}"#, "7", "7"],
        [r#"{"e":null}"#, r#"{"a":1}"#, r#"{"e":null,"a":1}"#],
        ["[1,2]", r#"{"a":"b","c":null}"#, r#"{"a":"b"}"#],
        ["{}", r#"{"a":{"bb":{"ccc":null}}}"#, r#"{"a":{"bb":{}}}"#],
        // Numbers keep their spelling, and bytes are not objects.
        [r#"{"a":1.10}"#, r#"{"\"\n":1e400}"#, r#"{"a":1.10,"\"\n":1e400}"#],
        [r#"{"a":{"b":1}}"#, r#"{"a":{"$base64":"AA=="}}"#, r#"{"a":{"$base64":"AA=="}}"#],
        [r#"{"a":{"$base64":"AA=="}}"#, r#"{"a":{"b":1}}"#, r#"{"a":{"b":1}}"#],
    ] {
        assert_eq!(merge_into(&store, target, patch).unwrap(), parse_value(expected), "{patch}");
    }
}

fn set_unions_converge_in_any_order(engine: Engine) {
    let operands = [r#"["b",10,"b"]"#, r#"[9,{"y":1,"x":2}]"#, "5", r#"[{"x":2,"y":1},"a",9.0]"#];
    for order in [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]] {
        let mut store = open_with_function(engine, MergeFunction::set_union());
        for index in order {
            let patch = Patch::new().merge("v", parse_value(operands[index]));
            store.apply(Transaction::new("a", index as u64 + 1).patch("t", "k", patch)).unwrap();
        }
        store.crash();
        let expected = parse_value(r#"[9,10,"a","b",9.0,{"x":2,"y":1}]"#);
        assert_eq!(store.get("t", "k").unwrap().field("v"), Some(expected));
    }

    let store = open_with_function(engine, MergeFunction::set_union());
    assert_eq!(merge_into(&store, "null", "[]").unwrap(), parse_value("[]"));
    assert_fails!(merge_into(&store, "[1]", "2"), Error::MergeRefused { .. });
    assert_fails!(merge_into(&store, "\"text\"", "[2]"), Error::MergeRefused { .. });
}
