//! `forget`, `purge`, `forgets` and `certificate` on one store.

use std::time::Duration;

use applyonce::{Clock, Store, SystemClock};
use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{FORGET_OPTIONS, Shell, build_puts};

on_each_engine!(
    a_forget_erases_before_it_returns_and_leaves_its_provenance,
    a_purge_can_be_left_pending,
    an_overdue_purge_is_done_by_a_write_and_by_no_read,
    a_key_file_may_have_a_byte_order_mark_crlf_and_blank_lines,
    an_ambiguous_key_file_forgets_nothing,
);

fn a_forget_erases_before_it_returns_and_leaves_its_provenance(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run(r#"put s t k {"v":"SECRET"} ENGINE"#).expect_ok();
    shell.run(r#"put s t other {"v":"KEPT"}"#).expect_ok();
    shell.run("backup s b --label tape-3").expect_ok();
    shell.run("certificate s t k").expect_error("has no forget of that record");
    assert!(
        shell.contains_text("s", "SECRET")
            && shell.run("history s t k").expect_ok().contains("SECRET")
    );

    assert_eq!(
        shell.run(&format!("forget s t k {FORGET_OPTIONS}")).expect_ok(),
        "1 key forgotten and erased from disk\n"
    );
    assert!(!shell.contains_text("s", "SECRET") && shell.contains_text("s", "KEPT"));
    let history = shell.run("history s t k").parse_json_lines();
    let writes = Vec::from_iter(history.iter().map(|line| &line["transaction"]["writes"][0]));
    assert_eq!(Vec::from_iter(writes.iter().map(|write| &write["op"])), ["erased", "forget"]);
    assert_eq!(writes[1]["requestor"], "request-7");

    let certificate = shell.run("certificate s t k --json").parse_json();
    assert_eq!(certificate["stage"], "physical");
    assert_eq!(certificate["earlier_copies"][0]["label"], "tape-3");
    assert!(shell.run("certificate s t k").expect_ok().contains("gdpr_art17"));
}

fn a_purge_can_be_left_pending(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run(r#"put s t k {"v":"SECRET"} ENGINE"#).expect_ok();
    let report =
        shell.run(&format!("forget s t k {FORGET_OPTIONS} --no-purge --json")).parse_json();
    assert_eq!(
        report,
        json!({ "forgotten": 1, "unknown_keys": 0, "stage": "logical", "pending_forgets": 1 })
    );
    assert!(shell.contains_text("s", "SECRET"));
    assert!(shell.run("status s").expect_ok().contains("pending forgets  1, the oldest since 2"));
    assert!(shell.run("certificate s t k").expect_ok().contains("NOT YET ERASED"));
    assert!(
        shell.run("forgets s --pending").expect_ok().contains(r#"logical   "t" "k"  requestor"#)
    );

    assert_eq!(shell.run("purge s").expect_ok(), "1 forget erased from disk\n");
    assert!(!shell.contains_text("s", "SECRET"));
    assert_eq!(shell.run("forgets s --pending").expect_ok(), "");
    assert_eq!(shell.run("forgets s --json").parse_json()["stage"], "physical");
    assert_eq!(shell.run("purge s").expect_ok(), "no forget is pending\n");
}

fn an_overdue_purge_is_done_by_a_write_and_by_no_read(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run(r#"put s t k {"v":"SECRET"} --sequence-versions ENGINE"#).expect_ok();
    shell.run_with_stdin(&build_puts(2..=5000), "apply s").expect_ok();
    let an_hour_ago = || SystemClock.now_micros() - 3_600_000_000;
    let host =
        Store::builder(shell.path("s")).clock(an_hour_ago).manual_maintenance().open().unwrap();
    host.write(|draft| draft.forget("t", "k", "request-7", "gdpr_art17")).unwrap();
    host.close().unwrap();

    for read in ["status s", "digest s", "forgets s", "backup s b", "horizon s", "retention s"] {
        shell.run(read).expect_ok();
    }
    // A full pipe keeps the store open for longer than the interval of background maintenance.
    let dump = shell.spawn("dump s");
    std::thread::sleep(Duration::from_millis(1500));
    crate::shell::CommandOutput::from(dump).expect_ok();
    assert!(shell.contains_text("s", "SECRET"));

    assert_eq!(shell.run("delete s t k2 --json").parse_json()["pending_forgets"], 0);
    assert!(!shell.contains_text("s", "SECRET"));
}

fn a_key_file_may_have_a_byte_order_mark_crlf_and_blank_lines(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts(1..=2500), "apply s ENGINE").expect_ok();
    shell.write_file("keys", "\u{feff}k1\r\n\r\n \t\r\nk2\r\nk1\ntypo\nk3");
    let report = shell.run(&format!("forget s t --keys keys {FORGET_OPTIONS}")).expect_ok();
    assert!(report.starts_with("4 keys forgotten and erased from disk\n1 key matched no record"));
    assert!(shell.run("dump s").parse_json_lines().len() == 2497);

    shell
        .run_with_stdin(
            "azQ=\r\n",
            &format!("forget s t --keys - --base64 --no-purge {FORGET_OPTIONS}"),
        )
        .expect_ok();
    assert_eq!(shell.get_state("s", "k4"), "forgotten");
    let rest: String = (5..2500).map(|number| format!("k{number}\n")).collect();
    shell.run_with_stdin(&rest, &format!("forget s t --keys - {FORGET_OPTIONS}")).expect_ok();
    assert_eq!(shell.run("dump s").parse_json()["key"], "k2500");
}

fn an_ambiguous_key_file_forgets_nothing(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1]), "apply s ENGINE").expect_ok();
    let long_keys = [1025, 2 << 20].map(|bytes| vec![b'k'; bytes]);
    for (line, cause) in [
        (&b"k2 "[..], "the key begins or ends with white space"),
        (b"k2\rk3", "the key has a tab"),
        ("\u{feff}k2".as_bytes(), "the key has a tab"),
        (b"\"k2\"", "the key is in quotes"),
        (b"Zo\xeb", "not UTF-8"),
        (&long_keys[0], "the limit is 1024"),
        (&long_keys[1], "too long to be a key"),
    ] {
        shell.write_file("keys", [b"k1\n", line].concat());
        let output =
            shell.run(&format!("forget s t --keys keys {FORGET_OPTIONS}")).expect_error(cause);
        assert!(output.stderr.starts_with("error: keys: line 2: "), "{output:?}");
    }
    shell
        .run_with_stdin("\n", &format!("forget s t --keys - {FORGET_OPTIONS}"))
        .expect_error("contains no key");
    shell.run("forget s t k1").expect_exit_code_2("--requestor");
    shell.run(&format!("forget s t {FORGET_OPTIONS}")).expect_exit_code_2("required");
    shell
        .run(&format!("forget s t k1 --keys keys {FORGET_OPTIONS}"))
        .expect_exit_code_2("cannot be used with");
    assert_eq!(shell.run("forgets s").expect_ok(), "");
}
