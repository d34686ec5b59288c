//! `applyonce index`.

use applyonce::index::Index;
use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{Shell, build_puts};

on_each_engine!(an_index_is_kept_by_every_command, an_interrupted_build_is_finished_by_create);

fn look_up(shell: &Shell, options: &str) -> String {
    let records = shell.run(&format!("index lookup s {options}")).parse_json_lines();
    Vec::from_iter(records.iter().map(|record| record["key"].as_str().unwrap())).join(" ")
}

fn an_index_is_kept_by_every_command(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("index create s bad t city city ENGINE").expect_error("\"city\" is repeated");
    assert!(!shell.path("s").exists());
    shell.run("index create s people t city age --unique ENGINE").expect_ok();
    shell.run(r#"put s t ada {"city":"Oslo","age":36}"#).expect_ok();
    shell.run(r#"put s t bob {"city":"Oslo","age":-1.5}"#).expect_ok();
    shell.run(r#"put s t cy {"city":"Rome","age":9}"#).expect_ok();
    shell.run(r#"put s t eve {"city":"Oslo","age":36.0}"#).expect_error("unique index \"people\"");
    assert_eq!(look_up(shell, "people"), "bob ada cy");
    assert_eq!(look_up(shell, r#"people --equal "Oslo" --equal -1.50"#), "bob");
    assert_eq!(look_up(shell, r#"people --equal "Oslo" --from -2 --to 36"#), "bob");
    assert_eq!(look_up(shell, r#"people --equal "Oslo" --through 36 --reverse --limit 1"#), "ada");
    assert_eq!(look_up(shell, r#"people --prefix "R""#), "cy");
    shell.run("index lookup s people --equal Oslo").expect_error("`--equal` must be a JSON value");
    assert_eq!(shell.run("index violations s people").expect_ok(), "");

    let write = r#"{"op":"put","table":"t","key":"eve","fields":{"city":"Oslo","age":36.0}}"#;
    let replicated = format!(r#"{{"origin":"b","log_key":1,"writes":[{write}]}}"#);
    shell.run_with_stdin(&replicated, "apply s").expect_ok();
    let listed = shell.run("index violations s people").expect_error("has duplicates").stdout;
    assert_eq!(
        listed,
        "{\"values\":[\"Oslo\",36],\"keys\":[\"ada\",\"eve\"],\"record_count\":2}\n"
    );
    assert_eq!(
        shell.run("index create s people t city age --unique --json").parse_json()["violations"],
        1
    );
    shell.run("index create s people t city").expect_error("drop it first");

    let expected = json!({
        "name": "people", "table": "t", "fields": ["city", "age"], "unique": true,
        "multi_entry": false, "ready": true,
    });
    assert_eq!(shell.run("index list s --json").parse_json_lines(), [expected]);
    assert!(shell.run("status s").expect_ok().contains(r#""people" on table "t""#));
    shell.run(r#"put s t tagged {"tags":["a","b"]}"#).expect_ok();
    shell.run("index create s tags t tags --multi-entry").expect_ok();
    assert_eq!(look_up(shell, r#"tags --equal "b""#), "tagged");
    shell.run("verify s").expect_ok();
    shell.run("index drop s people").expect_ok();
    shell.run("index drop s people").expect_error("no index called \"people\"");
    shell.run("index lookup s people").expect_error("no index called \"people\"");
}

fn an_interrupted_build_is_finished_by_create(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts(1..=3000), "apply s ENGINE").expect_ok();
    let store = engine.builder(&shell.path("s")).manual_maintenance().open().unwrap();
    store.create_index_in_background(Index::new("by_n", "t", ["n"])).unwrap();
    store.close().unwrap();

    assert!(shell.run("index list s").expect_ok().ends_with(", not built yet\n"));
    shell.run("index lookup s by_n").expect_error("repeat `applyonce index create`");
    shell.run("index create s by_n t n").expect_ok();
    assert_eq!(shell.run("index lookup s by_n").parse_json_lines().len(), 3000);
}
