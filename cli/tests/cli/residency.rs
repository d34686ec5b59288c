//! Residency, eviction and budgets in the commands on one store.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::Shell;

on_each_engine!(a_relocated_record_shows_its_stub_fields, a_cache_is_evicted_by_call_and_by_budget);

fn a_relocated_record_shows_its_stub_fields(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("table set s t --stub-fields name,age ENGINE").expect_ok();
    shell.run(r#"put s t a {"name":"ada","n":1} --residency c,b"#).expect_ok();
    shell.run(r#"put s t b {"n":1}"#).expect_ok();
    shell.run("relocate s t b b").expect_ok();
    let first = r#"{"table":"t","key":"a","state":"relocated","fields":{"name":"ada"},"residency":["b","c"]}"#;
    let second = r#"{"table":"t","key":"b","state":"relocated","residency":["b"]}"#;
    assert_eq!(shell.run("dump s").expect_ok(), format!("{first}\n{second}\n"));
    assert_eq!(shell.run("get s t a").expect_ok(), format!("{first}\n"));
    shell.run("table set s t --no-stub-fields").expect_error("stub_fields");
    shell.run("evict s t a").expect_error("last copy");

    shell.run("relocate s t a").expect_exit_code_2("NODE");
    shell.run("relocate s t a --everywhere").expect_ok();
    assert_eq!(shell.run("get s t a").parse_json()["fields"], json!({"name": "ada", "n": 1}));
}

fn a_cache_is_evicted_by_call_and_by_budget(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("table set s t --cache --stub-fields name --merge set_union ENGINE").expect_ok();
    let set = shell.run("table set s t --no-merge").expect_ok();
    assert_eq!(set, "\"t\": no records, stub fields [\"name\"], cache\n");
    let fields = json!({ "name": "ada", "text": "x".repeat(1000) });
    for key in 0..5 {
        shell.run(&format!("put s t {key} {fields}")).expect_ok();
    }
    assert_eq!(shell.run("evict s t 4").expect_ok(), "evicted\n");
    assert_eq!(shell.run("evict s t 4 --json").parse_json()["evicted"], false);

    shell.run("table set s t --budget-bytes 4800").expect_ok();
    let records = shell.run("dump s").parse_json_lines();
    let states = Vec::from_iter(records.iter().map(|record| &record["state"]));
    assert_eq!(states, ["stub", "stub", "live", "live", "stub"]);
    assert!(shell.run("status s").expect_ok().contains("of 4.69 KiB, in 2 records"));
    assert_eq!(
        shell.run("table set s t --no-budget --json").parse_json()["budget_bytes"],
        json!(null)
    );
}
