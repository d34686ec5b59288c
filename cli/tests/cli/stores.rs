//! Creating and opening stores, and `status`.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{Shell, build_puts};

on_each_engine!(engine_and_node_are_remembered, status_shows_what_was_received);

fn engine_and_node_are_remembered(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1]), "apply s --node paris ENGINE").expect_ok();
    shell.run_with_stdin(&build_puts([2]), "apply s").expect_ok();
    shell
        .run_with_stdin(&build_puts([3]), "apply s --node tokyo")
        .expect_error(r#"is "paris", not "tokyo""#);
    let other = if engine == Engine::Lmdb { "rocksdb" } else { "lmdb" };
    shell
        .run_with_stdin(&build_puts([3]), &format!("apply s --engine {other}"))
        .expect_error(other);

    let status = shell.run("status s --json").parse_json();
    assert_eq!((&status["node"], &status["engine"]), (&json!("paris"), &json!(engine.name())));
    assert_eq!(shell.list_log_keys("s"), [1, 2]);
}

fn status_shows_what_was_received(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1, 2, 5]), "apply s ENGINE").expect_ok();
    assert_eq!(
        shell.run("status s --json").parse_json()["receipts"],
        json!([["a", 1, 2], ["a", 5, 5]])
    );
    assert!(shell.run("status s").expect_ok().contains(r#"log keys 1 to 2 of origin "a""#));
}

#[test]
fn a_new_store_is_lmdb_and_called_local() {
    let shell = Shell::new(Engine::Lmdb);
    shell.run("put s t k {}").expect_ok();
    let status = shell.run("status s --json").parse_json();
    assert_eq!((&status["node"], &status["engine"]), (&json!("local"), &json!("lmdb")));
}

#[test]
fn reads_deletes_and_refused_puts_create_no_store() {
    let shell = Shell::new(Engine::Lmdb);
    for command in ["dump s", "log s", "get s t k", "status s", "delete s t k"] {
        shell.run(command).expect_error("there is no such directory");
    }
    shell.run("put s t k [1]").expect_error("must be an object");
    shell.run(&format!("put s t {} {{}}", "k".repeat(1025))).expect_error("the limit is 1024");
    assert!(!shell.path("s").exists());
}

#[test]
fn a_file_given_as_the_store_is_not_modified() {
    let shell = Shell::new(Engine::Lmdb);
    shell.write_file("in.jsonl", build_puts([1]));
    shell.run("apply in.jsonl").expect_error("it is a file");
    assert_eq!(shell.read_file("in.jsonl"), build_puts([1]));
}
