//! Tests of parsing and printing transactions as JSON.

use crate::{Fields, JsonError, Op, Patch, Provenance, Transaction, Write, fields};

const EVERY_OP: &str = concat!(
    r#"{"origin":"a\n","log_key":7,"prev":4,"version":9,"#,
    r#""provenance":{"actor":"é","client_time":-1},"writes":["#,
    r#"{"op":"put","table":"t","key":"k","fields":{"":{"$base64":"/w=="},"n":[1,1.0,true,null]},"#,
    r#""residency":["a","b"]},{"op":"put","table":"t","key":"k","fields":{"$base64":"a field"}},"#,
    r#"{"op":"patch","table":"t","key":"k","set":{"s":"{"},"unset":["u"],"add":{"n":-2}},"#,
    r#"{"op":"patch","table":"t","key":"k"},{"op":"invalidate","table":"t","key":"k"},"#,
    r#"{"op":"relocate","table":"t","key":{"$base64":"/wA="},"residency":[]},"#,
    r#"{"op":"publish","table":"t","key":"k","fields":{}},"#,
    r#"{"op":"delete","table":"t","key":"k","version":0},{"op":"truncate","table":"t"},"#,
    r#"{"op":"forget","table":"t","key":"k","requestor":"r","basis":"b"},"#,
    r#"{"op":"erased","table":"t","key":"k","forgotten_at":3}]}"#,
);

fn print_to_string(write: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    write(&mut out);
    String::from_utf8(out).unwrap()
}

#[test]
fn every_op_prints_as_it_was_read() {
    let transaction = Transaction::from_json(EVERY_OP).unwrap();
    assert_eq!(print_to_string(|out| transaction.write_json(out)), EVERY_OP);
}

#[test]
fn order_spacing_escapes_and_nulls_do_not_matter() {
    let text = r#" { "writes" : [ { "fields" : { "b" : 2, "a" : "\u0078" }, "residency" : null,
        "version" : 3, "key" : { "$base64" : "aw==" }, "t\u0061ble" : "t", "op" : "put" },
        { "op": "relocate", "table": "t", "key": "k", "residency": ["b", "a", "b"] } ],
        "provenance" : { "client_time" : null, "actor" : "me" }, "prev" : null,
        "log_key" : 2, "origin" : "o" } "#;
    let built = Transaction::new("o", 2)
        .provenance(Provenance { actor: Some("me"), client_time: None })
        .write(Write::new("t", b"k", Op::put(&fields! { "a": "x", "b": 2 })).at(3))
        .relocate("t", "k", &["a", "b"]);
    assert_eq!(Transaction::from_json(text), Ok(built));
}

#[test]
fn fields_and_patches_parse_outside_a_transaction() {
    let text = r#"{"a":1,"b":"x"}"#;
    assert_eq!(Fields::from_json(text), Ok(fields! { "a": 1, "b": "x" }));
    assert_eq!(print_to_string(|out| fields! { "a": 1, "b": "x" }.write_json(out)), text);
    assert_eq!(Fields::from_json(r#"{"a":1,"a":1}"#), Err(JsonError::Repeated("a".into())));

    let text = r#"{"set":{"c":true},"unset":["b"],"add":{"a":2}}"#;
    let patch = Patch::new().set("c", true).unset("b").add("a", 2);
    assert_eq!(print_to_string(|out| patch.write_json(out)), text);
    assert_eq!(Patch::from_json(text), Ok(patch));
    assert_eq!(Patch::from_json(r#"{"op":"patch"}"#), Err(JsonError::unknown("op", "a patch")));
}

#[test]
fn a_syntax_error_counts_bytes_from_the_start_of_the_text() {
    let error = Fields::from_json("{\"a\":\n[1,\n?]}").unwrap_err();
    assert_eq!(error.to_string(), "not valid JSON at byte 11: expected value");
}

#[test]
fn mutated_text_has_a_syntax_error_only_if_serde_json_rejects_it() {
    let mut rng = fastrand::Rng::with_seed(1);
    let replacements: Vec<_> = "{}[]\",:\\ \t\x0c\0-+.e01nué".chars().collect();
    let mut accepted_count = 0;
    for _ in 0..5000 {
        let mut text: Vec<_> = EVERY_OP.chars().collect();
        let index = rng.usize(..text.len());
        let character = rng.choice(&replacements).copied();
        let replacement = if rng.u8(..4) > 0 { character } else { None };
        text.splice(index..index + rng.usize(..2), replacement);
        let text = String::from_iter(text);

        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        match Transaction::from_json(&text) {
            Ok(read) => {
                assert!(is_json, "{text}");
                assert_eq!(
                    Transaction::from_json(&print_to_string(|out| read.write_json(out))),
                    Ok(read)
                );
                accepted_count += 1;
            }
            Err(error) => assert!(!(is_json && error.to_string().contains("valid JSON")), "{text}"),
        }
    }
    assert!(accepted_count > 100);
}
