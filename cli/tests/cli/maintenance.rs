//! Retention, cursors, the horizon, and reading the log from a position.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{FORGET_OPTIONS, Shell, build_puts};

on_each_engine!(
    the_log_starts_from_a_position,
    a_cursor_holds_the_log_until_it_is_removed,
    retention_is_remembered_and_set_in_part,
    the_horizon_collects_tombstones_and_refuses_older_writes,
    an_emptied_store_shrinks_when_compacted,
);

fn the_log_starts_from_a_position(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1, 2]), "apply s ENGINE").expect_ok();
    let next = shell.run("status s --json").parse_json()["last_position"].as_u64().unwrap() + 1;
    assert_eq!(shell.run(&format!("log s --from {next}")).expect_ok(), "");
    shell.run_with_stdin(&build_puts([3]), "apply s").expect_ok();
    assert_eq!(shell.run(&format!("log s --from {next}")).expect_ok(), build_puts([3]));
    shell.run("log s --from 99").expect_error("past the end of the log");
    shell.run("log s --from 0").expect_exit_code_2("--from");
}

fn a_cursor_holds_the_log_until_it_is_removed(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1]), "apply s ENGINE").expect_ok();
    // A purge starts a new segment, and only earlier segments are pruned.
    shell.run(&format!("forget s t gone {FORGET_OPTIONS}")).expect_ok();
    shell.run("cursor set s search 1").expect_ok();
    shell.run("cursor set s search 99").expect_error("past the end of the log");
    assert!(shell.run("retention s --bytes 0").expect_ok().contains(r#"held by cursor "search""#));
    let status = shell.run("status s").expect_ok();
    assert!(status.contains("held by cursor") && status.contains(r#""search" is at position 1"#));
    assert!(shell.run("log s").expect_ok().starts_with(&build_puts([1])));

    shell.run("cursor remove s serach").expect_error("no such cursor");
    shell.run("cursor remove s search").expect_ok();
    assert_eq!(shell.run("log s").expect_warning("the log lacks changes"), "");
    shell.run("log s --from 1").expect_error("a snapshot is needed");
    shell.run("cursor set s search 1").expect_error("a snapshot is needed");
    assert_eq!(shell.get_state("s", "k1"), "live");
}

fn retention_is_remembered_and_set_in_part(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("apply s ENGINE").expect_ok();
    shell.run("retention s --bytes 5000 --cap-bytes 9000").expect_ok();
    shell.run("retention s --bytes 6000").expect_ok();
    shell.run("retention s --cap-bytes 10").expect_error("--cap-bytes is below");
    let get_setting = || shell.run("retention s --json").parse_json()["setting"].take();
    assert_eq!(get_setting(), json!({ "bytes": 6000, "cap_bytes": 9000 }));
    shell.run("retention s --everything").expect_ok();
    assert_eq!(get_setting()["bytes"], u64::MAX);
}

fn the_horizon_collects_tombstones_and_refuses_older_writes(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("apply s ENGINE").expect_ok();
    shell.run("delete s t k --sequence-versions").expect_ok();
    assert_eq!(
        shell.run("horizon s --promise 5").expect_ok(),
        "none, so tombstones are kept; promised up to 5\n"
    );
    assert_eq!(shell.get_state("s", "k"), "deleted");
    shell.run("horizon s --advance 5").expect_ok();
    assert_eq!(shell.get_state("s", "k"), "absent");
    shell.run_with_stdin(&build_puts([5]), "apply s").expect_error("at or below the horizon");
    shell.run_with_stdin(&build_puts([5]), "import s").expect_error("at or below the horizon");

    shell.run("apply clock ENGINE").expect_ok();
    shell.run("horizon clock --advance 9000000000000000000").expect_error("24 hours ahead");
    shell.run("horizon s --advance 2").expect_ok();
    assert_eq!(shell.run("horizon s --json").parse_json()["effective"], 5);
    assert!(shell.run("status s").expect_ok().contains("horizon          version 5"));
}

fn an_emptied_store_shrinks_when_compacted(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut random = fastrand::Rng::with_seed(1);
    let mut line = |key: u32| {
        let value: String = (0..10_000).map(|_| random.alphanumeric()).collect();
        json!({"table": "old", "key": key.to_string(), "state": "live", "fields": {"v": value}})
            .to_string()
    };
    shell.write_file("records", Vec::from_iter((0..500).map(&mut line)).join("\n"));
    shell.run("import s records --version 1 ENGINE").expect_ok();
    let truncate = r#"{"origin":"b","log_key":2,"writes":[{"op":"truncate","table":"old"}]}"#;
    shell.run_with_stdin(&(build_puts([1]) + truncate), "apply s").expect_ok();
    let digest = shell.run("digest s").expect_ok();

    let report = shell.run("compact s --json").parse_json();
    assert!(report["bytes_before"].as_u64() > Some(5_000_000), "{report}");
    assert!(report["bytes_after"].as_u64() < Some(2_000_000), "{report}");
    let file_bytes = shell.list_tree("s").into_iter().map(|path| path.metadata().unwrap().len());
    assert!(file_bytes.sum::<u64>() < 2_000_000);
    assert_eq!(shell.run("digest s").expect_ok(), digest);
    shell.run("verify s").expect_ok();
}
