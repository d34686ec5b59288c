//! Version units, and the reports on writes that lose to others.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::Shell;

on_each_engine!(
    a_manual_write_does_not_make_a_feed_lose,
    the_version_unit_is_remembered,
    writes_that_change_nothing_are_reported_and_marked_in_the_log,
);

fn build_put(log_key: u64, version: u64, value: &str) -> String {
    let write = json!({"op": "put", "table": "t", "key": "k", "fields": {"v": value}});
    json!({"origin": "a", "log_key": log_key, "version": version, "writes": [write]}).to_string()
        + "\n"
}

fn a_manual_write_does_not_make_a_feed_lose(engine: Engine) {
    let shell = &Shell::new(engine);
    for (store, option) in [("named", " --sequence-versions"), ("unnamed", "")] {
        shell
            .run_with_stdin(&build_put(1, 100, "first"), &format!("apply {store} ENGINE{option}"))
            .expect_ok();
        assert_eq!(shell.run(&format!("put {store} t k {{}} --json")).parse_json()["version"], 101);
        let report = shell
            .run_with_stdin(&build_put(2, 200, "second"), &format!("apply {store} --json"))
            .parse_json();
        assert_eq!((&report["applied"], &report["superseded_writes"]), (&json!(1), &json!(0)));
        assert_eq!(shell.run(&format!("get {store} t k")).parse_json()["fields"]["v"], "second");
    }
}

fn the_version_unit_is_remembered(engine: Engine) {
    let shell = &Shell::new(engine);
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    shell.run("apply s ENGINE --version-unit milliseconds").expect_ok();
    let version = shell.run("put s t k {} --json").parse_json()["version"].as_u64().unwrap();
    assert!((now_ms..now_ms + 600_000).contains(&version), "{version}");
    assert!(shell.run("status s").expect_ok().contains("milliseconds"));
    shell.run("put s t k {} --sequence-versions").expect_error("milliseconds");
    shell.run("delete s t k --version-unit nanoseconds").expect_error("milliseconds");
    shell
        .run("put s t k {} --sequence-versions --version-unit sequence")
        .expect_exit_code_2("cannot be used");

    let nanoseconds = build_put(1, now_ms * 1_000_000, "v");
    shell.run_with_stdin(&nanoseconds, "apply unnamed ENGINE").expect_error("--version-unit");
    shell.run_with_stdin(&nanoseconds, "apply named ENGINE --version-unit nanoseconds").expect_ok();
}

fn writes_that_change_nothing_are_reported_and_marked_in_the_log(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_put(1, 20, "new"), "apply s ENGINE").expect_ok();
    let report = shell.run_with_stdin(&build_put(2, 10, "old"), "apply s").expect_ok();
    assert_eq!(
        report,
        "1 transaction applied, 0 duplicates skipped, 1 write superseded by newer ones\n"
    );
    shell.run("delete s t k").expect_ok();
    let report = shell.run_with_stdin(&build_put(3, 15, "older"), "apply s --json").parse_json();
    assert_eq!((&report["rejected_writes"], &report["superseded_writes"]), (&json!(1), &json!(0)));

    let expected = [json!(null), json!("superseded"), json!(null), json!("rejected")];
    let log = shell.run("log s").parse_json_lines();
    assert_eq!(
        Vec::from_iter(log.iter().map(|line| line["writes"][0]["outcome"].clone())),
        expected
    );
    let history = shell.run("history s t k").parse_json_lines();
    let outcomes = history.iter().map(|line| line["transaction"]["writes"][0]["outcome"].clone());
    assert_eq!(Vec::from_iter(outcomes), expected);
    shell.run_with_stdin(&shell.run("log s").expect_ok(), "apply copy ENGINE").expect_ok();
    assert_eq!(shell.run("digest copy").expect_ok(), shell.run("digest s").expect_ok());
}
