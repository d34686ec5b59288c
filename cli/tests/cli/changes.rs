//! `changes` on a store, and `log --outcome`.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::{Value, json};

use crate::shell::{Shell, build_puts};

on_each_engine!(
    changes_prints_old_and_new_records_and_resumes,
    log_lists_only_the_writes_with_an_outcome,
);

/// The key of the first change of each line.
pub fn list_keys(lines: &[Value]) -> Vec<&str> {
    lines.iter().map(|line| line["changes"][0]["new"]["key"].as_str().unwrap()).collect()
}

fn changes_prints_old_and_new_records_and_resumes(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("table set s t --capture-changes ENGINE").expect_ok();
    shell.run("changes s other").expect_error("table \"other\" has no change capture");
    shell.run("changes s t --follow").expect_error("--follow needs the config file");
    shell.run("changes s t --from 7").expect_exit_code_2("not a change position");
    shell.run("changes s t --from 2-0000000000000000").expect_error("from another store");

    shell.run_with_stdin(&build_puts([1, 2]), "apply s").expect_ok();
    let lines = shell.run("changes s t --cursor reader").parse_json_lines();
    assert_eq!(list_keys(&lines), ["k1", "k2"]);
    assert_eq!((&lines[1]["origin"], &lines[1]["log_key"]), (&json!("a"), &json!(2)));
    let position = lines[0]["position"].as_str().unwrap();
    let resumed = shell.run(&format!("changes s t --from {position}")).parse_json_lines();
    assert_eq!(resumed, lines[1..]);
    assert_eq!(shell.run("changes s t --prefix azI= --base64").parse_json_lines(), lines[1..]);

    shell.run(r#"put s t k1 {"v":"SECRET"}"#).expect_ok();
    shell.run("forget s t k1 --requestor r --basis b").expect_ok();
    assert!(shell.run("certificate s t k1").expect_ok().contains("\"reader\""));
    assert!(shell.run("status s").expect_ok().contains("change cursor"));
    let lines = shell.run("changes s t --cursor reader").parse_json_lines();
    let forgotten = json!({"table": "t", "key": "k1", "state": "forgotten"});
    let expected =
        json!([{"old": forgotten, "new": forgotten, "is_forget": true, "is_old_erased": true}]);
    assert_eq!((lines.len(), &lines[1]["changes"]), (2, &expected));
    assert_eq!(lines[0]["changes"][0]["is_new_erased"], true);
    assert!(!shell.contains_text("s", "SECRET"));
    assert!(!shell.run("certificate s t k1").expect_ok().contains("\"reader\""));
    assert_eq!(shell.run("changes s t --cursor reader").expect_ok(), "");

    shell.run("cursor remove s reader").expect_ok();
    assert_eq!(shell.run("status s --json").parse_json()["changes"]["cursors"], json!([]));
}

fn log_lists_only_the_writes_with_an_outcome(engine: Engine) {
    let shell = &Shell::new(engine);
    let put = |key| json!({"op": "put", "table": "t", "key": key, "fields": {}});
    let delete = json!({"op": "delete", "table": "t", "key": "deleted"});
    let newer = json!({"origin": "a", "log_key": 9, "writes": [put("k"), delete]});
    let late =
        json!({"origin": "b", "log_key": 1, "writes": [put("new"), put("k"), put("deleted")]});
    shell.run_with_stdin(&format!("{newer}\n{late}\n"), "apply s ENGINE").expect_ok();
    let list_writes = |outcomes: &str| {
        let line = shell.run(&format!("log s --outcome {outcomes}")).parse_json();
        let writes = line["transaction"]["writes"].as_array().unwrap().iter();
        Vec::from_iter(writes.map(|write| format!("{} {}", write["key"], write["outcome"])))
    };
    assert_eq!(list_writes("rejected"), [r#""deleted" "rejected""#]);
    assert_eq!(
        list_writes("rejected,superseded"),
        [r#""k" "superseded""#, r#""deleted" "rejected""#]
    );
    shell.run("log s --outcome lost").expect_exit_code_2("must be one of applied");

    // A partial transaction under a whole one's identity must not replicate.
    let partial = shell.run("log s --outcome rejected").expect_ok();
    shell.run_with_stdin(&partial, "apply copy").expect_error("position");
}
