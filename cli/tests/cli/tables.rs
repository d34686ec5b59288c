//! `table`, and the commands' forms of expiry and the new edits.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::Shell;

on_each_engine!(
    table_options_shape_later_writes,
    a_dropped_table_is_dropped_on_replicas,
    expiry_round_trips_through_put_dump_and_import,
);

/// In microseconds since 1970: the year 2096.
pub const FAR_EXPIRY: u64 = 4_000_000_000_000_000;

fn build_patch(log_key: u64, key: &str, edits: &str) -> String {
    let write = format!(r#"{{"op":"patch","table":"t","key":"{key}",{edits}}}"#);
    format!(r#"{{"origin":"a","log_key":{log_key},"version":9,"writes":[{write}]}}"#) + "\n"
}

fn table_options_shape_later_writes(engine: Engine) {
    let shell = &Shell::new(engine);
    let set = shell.run("table set s t --update-only --merge set_union ENGINE").expect_ok();
    assert_eq!(set, "\"t\": no records, update-only, merge function \"set_union\"\n");
    shell.run_with_stdin(r#"{"id":"k","tags":["b"]}"#, "import s --table t --key id").expect_ok();
    let edits = r#""merge":{"tags":["a"]},"max":{"high":2.50},"min":{"low":-1}"#;
    let patches = build_patch(1, "k", edits) + &build_patch(2, "absent", edits);
    let patches = patches + &build_patch(3, "k", r#""merge":{"tags":1}"#);
    let summary = shell.run_with_stdin(&patches, "apply s --json").parse_json();
    assert!(summary["no_record_writes"] == 1 && summary["merge_refused_writes"] == 1);
    let fields = r#"{"high":2.50,"id":"k","low":-1,"tags":["a","b"]}"#;
    let expected = format!(r#"{{"table":"t","key":"k","state":"live","fields":{fields}}}"#);
    assert_eq!(shell.run("dump s").expect_ok(), expected + "\n");

    shell.run("table set s t --capture-changes").expect_ok();
    for change in ["--update-only=false", "--no-merge", "--merge json_merge_patch"] {
        shell.run(&format!("table set s t {change}")).expect_error("has records");
    }
    let expected = json!({
        "table": "t", "has_records": true, "update_only": true, "capture_changes": true,
        "merge": "set_union",
    });
    assert_eq!(shell.run("table show s t --json").parse_json(), expected);

    shell.run("table drop s t").expect_ok();
    assert_eq!(shell.run("table list s --json").parse_json()["merge"], "set_union");
    shell.run("table set s t --update-only=false --capture-changes=false --no-merge").expect_ok();
    assert_eq!(shell.run("table list s").expect_ok(), "");
    shell.run("table set s t").expect_exit_code_2("--update-only");
    shell.run("table set s t --merge sum").expect_exit_code_2("json_merge_patch");
}

fn a_dropped_table_is_dropped_on_replicas(engine: Engine) {
    let shell = &Shell::new(engine);
    for table in ["users", "orders"] {
        shell.run(&format!("put s {table} k {{}} ENGINE")).expect_ok();
    }
    let replicate = || {
        shell.run_with_stdin(&shell.run("log s").expect_ok(), "apply replica").expect_ok();
        shell.run("table list replica").expect_ok()
    };
    assert_eq!(replicate(), "\"orders\"\n\"users\"\n");
    shell.run("table drop s orders").expect_ok();
    assert_eq!(replicate(), "\"users\"\n");
}

fn expiry_round_trips_through_put_dump_and_import(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run(&format!("put s t later {{}} --expires-at {FAR_EXPIRY} ENGINE")).expect_ok();
    shell.run("put s t past {} --expires-at 1000").expect_ok();
    let expected = format!(
        r#"{{"table":"t","key":"later","state":"live","fields":{{}},"expires_at":{FAR_EXPIRY}}}"#
    ) + "\n";
    assert_eq!(shell.run("dump s").expect_ok(), expected);
    assert_eq!(shell.run("get s t later").expect_ok(), expected);
    let expired = json!({"table": "t", "key": "past", "state": "expired", "expires_at": 1000});
    assert_eq!(shell.run("get s t past").parse_json(), expired);

    shell.run_with_stdin(&expected, "import copy --version 1").expect_ok();
    assert_eq!(shell.run("dump copy").expect_ok(), expected);
    let in_sequence = "put sequence t k {} --expires-at 5 --version-unit sequence";
    shell.run(in_sequence).expect_error("expires_at needs versions that are times");
}
