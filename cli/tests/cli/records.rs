//! Reading and writing records, and replication through `log | apply`.

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::{SAMPLE, Shell, build_line_with_value};

on_each_engine!(
    a_piped_log_makes_an_exact_replica,
    values_keep_their_kind_and_spelling,
    get_names_each_state_and_dump_lists_what_exists,
    local_writes_outrank_what_is_stored,
);

const STATES: &str = concat!(
    r#"{"origin":"a","log_key":7,"prev":4,"version":9,"#,
    r#""provenance":{"actor":"billing","client_time":5},"writes":["#,
    r#"{"op":"put","table":"tt","key":"a","fields":{}},"#,
    r#"{"op":"put","table":"t","key":{"$base64":"/wA="},"fields":{"b":{"$base64":"AAE="}}},"#,
    r#"{"op":"put","table":"t","key":"live","fields":{"n":1},"residency":["b","local"]},"#,
    r#"{"op":"invalidate","table":"t","key":"stub","fields":{"name":"kept"}},"#,
    r#"{"op":"put","table":"t","key":"relocated","fields":{"n":2}},"#,
    r#"{"op":"relocate","table":"t","key":"relocated","residency":["b"]},"#,
    r#"{"op":"publish","table":"t","key":"absent","fields":{"text":"hi"}},"#,
    r#"{"op":"delete","table":"t","key":"deleted","version":3},"#,
    r#"{"op":"forget","table":"t","key":"forgotten","requestor":"r","basis":"b"}]}"#,
    "\n",
);

fn a_piped_log_makes_an_exact_replica(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&[STATES, SAMPLE].concat(), "apply s ENGINE").expect_ok();
    shell.run(r#"put s t mine {"n":1}"#).expect_ok();
    let log = shell.run("log s").expect_ok();
    assert!(log.starts_with(STATES));
    assert!(log.contains(r#""key":"eve","forgotten_at":190"#) && !log.contains("Eve"), "{log}");

    assert_eq!(shell.run_with_stdin(&log, "apply copy --json").parse_json()["applied"], 11);
    // The copy receives the rejected write as `erased`, which is a second forget at that version.
    let rejected = r#""forgotten_at":190,"outcome":"rejected""#;
    assert_eq!(log.matches(rejected).count(), 1);
    let expected = log.replace(rejected, r#""forgotten_at":190,"outcome":"superseded""#);
    assert_eq!(shell.run("log copy").expect_ok(), expected);
    assert_eq!(shell.run("dump copy").expect_ok(), shell.run("dump s").expect_ok());
    assert_eq!(shell.run_with_stdin(&log, "apply s --json").parse_json()["duplicates"], 11);
}

fn values_keep_their_kind_and_spelling(engine: Engine) {
    let shell = &Shell::new(engine);
    let values = r#"1 1.0 true "1" null -0 1e400 18446744073709551616 -9223372036854775808 "\ud800"
        "é\n\u0000" {"$base64":""} {"$base64":"AA==","x":1} [{"$base64":"?"}] {} []"#;
    for (index, value) in values.split_whitespace().enumerate() {
        let line = build_line_with_value(value).replace(r#""z""#, &format!(r#""z{index:02}""#));
        shell.run_with_stdin(&line, "apply s ENGINE").expect_ok();
        let printed = shell.run("get s t k").expect_ok();
        assert!(
            printed.ends_with(&format!("\"fields\":{{\"v\":{value}}}}}\n")),
            "{value}: {printed}"
        );
    }
}

fn get_names_each_state_and_dump_lists_what_exists(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(STATES, "apply s ENGINE").expect_ok();
    for state in ["absent", "live", "stub", "relocated", "deleted", "forgotten"] {
        assert_eq!(shell.run(&format!("get s t {state}")).parse_json()["state"], state);
    }
    let expected = [
        r#"{"table":"t","key":"live","state":"live","fields":{"n":1},"residency":["b","local"]}"#,
        r#"{"table":"t","key":"relocated","state":"relocated","residency":["b"]}"#,
        r#"{"table":"t","key":"stub","state":"stub","fields":{"name":"kept"}}"#,
        r#"{"table":"t","key":{"$base64":"/wA="},"state":"live","fields":{"b":{"$base64":"AAE="}}}"#,
        r#"{"table":"tt","key":"a","state":"live","fields":{}}"#,
    ];
    assert_eq!(Vec::from_iter(shell.run("dump s").expect_ok().lines()), expected);
    assert_eq!(shell.run("get s t /wA= --base64").expect_ok().trim_end(), expected[3]);
    shell.run("get s t ? --base64").expect_error("must be standard, padded base64");
}

fn local_writes_outrank_what_is_stored(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(STATES, "apply s --node here ENGINE").expect_ok();
    let put = shell.run(r#"put s t deleted {"n":7} --json --sequence-versions"#).parse_json();
    assert!(put["origin"].as_str().unwrap().starts_with("here~"));
    assert_eq!(put["version"], 10);
    assert_eq!(shell.run("get s t deleted").parse_json()["fields"]["n"], 7);

    assert!(shell.run("delete s t deleted").expect_ok().starts_with("committed at version "));
    assert_eq!(shell.run("get s t deleted").parse_json()["state"], "deleted");
}
