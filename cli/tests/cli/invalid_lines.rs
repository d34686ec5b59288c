//! An invalid line stops `apply` with its cause, and without quoting its payload.

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::{
    Shell, build_line_with_header, build_line_with_op, build_line_with_value,
    build_line_with_write, build_puts,
};

on_each_engine!(
    text_that_is_not_json_is_refused,
    a_malformed_header_is_refused,
    a_malformed_write_is_refused,
    a_member_of_another_op_is_unknown,
    a_malformed_value_is_refused,
    a_reused_identity_is_refused,
    an_invalid_line_deep_in_a_stream_divides_it_exactly,
);

fn text_that_is_not_json_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.assert_refuses_line("SECRET", "not valid JSON at byte 1");
    shell.assert_refuses_line(r#"{"origin":"SECRET"#, "ends too soon");
    shell.assert_refuses_line(r#"{"origin":"a""#, "but the text ends");
    shell.assert_refuses_line(r#"{"origin":"a",}"#, "at byte 15: expected a member's name");
    shell.assert_refuses_line(r#"{"origin" "a"}"#, "expected `:`");
    shell.assert_refuses_line(build_puts([90, 91]).replace('\n', "\r"), "end in LF or CRLF");
    shell.assert_refuses_line("[", "a transaction must be an object");
    shell.assert_refuses_line(b"{\"origin\":\"\xff\"}", "not UTF-8 text at byte 12");
    shell.assert_refuses_line(r#"["SECRET"]"#, "a transaction must be an object");
}

fn a_malformed_header_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    for (members, cause) in [
        (r#""log_key":1"#, r#""origin" is missing"#),
        (r#""origin":"z","log_key":null"#, r#""log_key" is missing"#),
        (r#""origin":["SECRET"]"#, r#""origin" must be a string"#),
        (r#""origin":"\ud800""#, "lone surrogate"),
        (r#""log_key":"SECRET""#, r#""log_key" must be a whole number"#),
        (r#""version":-1"#, r#""version" must be a whole number"#),
        (r#""prev":1.0"#, r#""prev" must be a whole number"#),
        (r#""origin":"z","log_key":0"#, "must be 1 or more"),
        (r#""origin":"z","log_key":2,"prev":2"#, "must be below the log key"),
        (r#""logkey":1"#, r#"unknown member "logkey""#),
        (r#""\u001b[2J":1"#, r#"unknown member "\u{1b}[2J""#),
        (r#""prev":null,"prev":1"#, r#""prev" is repeated"#),
        (r#""writes":[]"#, r#""writes" is repeated"#),
        (r#""provenance":"SECRET""#, r#""provenance" must be an object"#),
        (r#""provenance":{"user":"SECRET"}"#, r#"unknown member "user""#),
        (r#""provenance":{"client_time":"SECRET"}"#, r#""client_time" must be a whole number"#),
    ] {
        shell.assert_refuses_line(build_line_with_header(members), cause);
    }
    shell.assert_refuses_line(r#"{"origin":"z","log_key":1}"#, r#""writes" is missing"#);
    shell.assert_refuses_line(r#"{"writes":"SECRET"}"#, r#""writes" must be an array"#);
}

fn a_malformed_write_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    for (line, cause) in [
        (
            build_line_with_write(r#""table":"t","key":"k""#),
            r#"write 2: the member "op" is missing"#,
        ),
        (build_line_with_write(r#""op":"delete","key":"k""#), r#""table" is missing"#),
        (build_line_with_write(r#""op":"delete","table":"t""#), r#""key" is missing"#),
        (build_line_with_write(r#""key":7"#), r#""key" must be a string, or bytes"#),
        (build_line_with_write(r#""key":{"SECRET":1}"#), r#""key" must be a string, or bytes"#),
        (
            build_line_with_write(r#""op":"truncate","table":"t","key":"k""#),
            r#"unknown member "key""#,
        ),
        (build_line_with_op("upsert", ""), r#"unknown op "upsert""#),
        (build_line_with_op("delete", r#","key":"k""#), r#""key" is repeated"#),
        (build_line_with_op("put", r#","value":"SECRET""#), r#"unknown member "value""#),
        (build_line_with_op("put", ""), r#""fields" is missing"#),
        (build_line_with_op("put", r#","fields":"SECRET""#), r#""fields" must be an object"#),
        (build_line_with_op("put", r#","fields":{"a":1,"b":2,"a":3}"#), r#""a" is repeated"#),
        (build_line_with_op("relocate", ""), r#""residency" is missing"#),
        (build_line_with_op("relocate", r#","residency":[1]"#), r#""residency" must be a string"#),
        (build_line_with_op("forget", r#","basis":"b""#), r#""requestor" is missing"#),
        (build_line_with_op("forget", r#","requestor":"SECRET""#), r#""basis" is missing"#),
        (build_line_with_op("erased", ""), r#""forgotten_at" is missing"#),
        (
            build_line_with_op("patch", r#","add":{"n":"SECRET"}"#),
            "an add, max or min must be a number",
        ),
        (build_line_with_op("patch", r#","add":{"n":1e39}"#), "at most 38 digits"),
        (build_line_with_op("patch", r#","unset":["n"],"set":{"n":1}"#), r#""n" is repeated"#),
    ] {
        shell.assert_refuses_line(line, cause);
    }
}

fn a_member_of_another_op_is_unknown(engine: Engine) {
    let shell = &Shell::new(engine);
    for (op, member, value) in [
        ("delete", "fields", "{}"),
        ("patch", "residency", "[]"),
        ("put", "set", "{}"),
        ("invalidate", "unset", "[]"),
        ("publish", "add", "null"),
        ("relocate", "requestor", r#""r""#),
        ("delete", "basis", r#""b""#),
        ("delete", "forgotten_at", "1"),
    ] {
        let line = build_line_with_op(op, &format!(",{member:?}:{value}"));
        shell.assert_refuses_line(line, &format!("unknown member {member:?} in the op {op:?}"));
    }
}

fn a_malformed_value_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.assert_refuses_line(build_line_with_value("[1,]"), "not valid JSON");
    shell.assert_refuses_line(build_line_with_value("NaN"), "not valid JSON");
    shell.assert_refuses_line(
        build_line_with_value(r#"[{"x":1,"x":"SECRET"}]"#),
        r#""x" is repeated"#,
    );
    shell.assert_refuses_line(build_line_with_value(r#"{"$base64":"SECRET!"}"#), "padded base64");
    shell.assert_refuses_line(build_line_with_value(r#"{"$base64":1}"#), "padded base64");
}

fn a_reused_identity_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.assert_refuses_line(
        build_puts([1]).trim_end().replace("k1", "SECRET"),
        "identity conflict",
    );
}

fn an_invalid_line_deep_in_a_stream_divides_it_exactly(engine: Engine) {
    let shell = &Shell::new(engine);
    // The parser finds the first error and the store the second, with many batches in flight.
    for (store, invalid_line) in [("p", "{\n".into()), ("q", build_puts([0]))] {
        shell.write_file("first", build_puts(1..=10));
        shell.write_file(
            "second",
            build_puts(11..=7000) + "\n" + &invalid_line + &build_puts(7001..=14_000),
        );
        shell.write_file("third", build_puts([20_000]));
        let output = shell.run(&format!("apply {store} first second third --json ENGINE"));
        assert!(output.expect_error("second: line 6992: ").stdout.contains(r#""applied":7000,"#));
        assert_eq!(shell.list_log_keys(store), Vec::from_iter(1..=7000));
    }
}
