//! The limits on names, numbers, nesting and sizes.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::{
    CommandOutput, Shell, build_line_with_header, build_line_with_op, build_line_with_value,
    build_line_with_write, build_puts,
};

on_each_engine!(
    names_and_keys_are_bounded_and_never_empty,
    sequences_are_below_2_to_the_63,
    nesting_is_bounded,
    a_version_far_ahead_is_refused_and_one_a_little_ahead_warns,
    what_is_just_within_every_limit_applies,
    a_value_past_64_mib_is_refused,
    a_transaction_past_256_mib_is_refused,
    an_endless_line_is_refused,
);

fn names_and_keys_are_bounded_and_never_empty(engine: Engine) {
    let shell = &Shell::new(engine);
    let build_header =
        |name: &str| build_line_with_header(&format!(r#""origin":"{name}","log_key":1"#));
    let build_delete = |table: &str, key: &str| {
        build_line_with_write(&format!(r#""op":"delete","table":"{table}","key":"{key}""#))
    };
    let build_relocate =
        |name: &str| build_line_with_op("relocate", &format!(r#","residency":["{name}"]"#));
    let long_name = "é".repeat(128);
    for (line, what) in [
        (build_header(&long_name), "origin"),
        (build_delete(&long_name, "k"), "table name"),
        (build_relocate(&long_name), "node name"),
        (build_line_with_op("put", &format!(r#","fields":{{"{long_name}":1}}"#)), "field name"),
        (build_line_with_op("patch", &format!(r#","unset":["{long_name}"]"#)), "field name"),
    ] {
        shell.assert_refuses_line(line, &format!("the {what} is 256 bytes long; the limit is 255"));
    }
    shell.assert_refuses_line(
        build_delete("t", &"k".repeat(1025)),
        "the key is 1025 bytes long; the limit is 1024",
    );
    shell.assert_refuses_line(build_header(""), "the origin is empty");
    shell.assert_refuses_line(build_delete("", "k"), "the table name is empty");
    shell.assert_refuses_line(build_delete("t", ""), "the key is empty");
    shell.assert_refuses_line(build_relocate(""), "the node name is empty");
}

fn sequences_are_below_2_to_the_63(engine: Engine) {
    let shell = &Shell::new(engine);
    for too_high in ["9223372036854775808", "100000000000000000000000"] {
        for (line, what) in [
            (build_line_with_header(&format!(r#""log_key":{too_high}"#)), "log key"),
            (build_line_with_header(&format!(r#""prev":{too_high}"#)), "prev"),
            (build_line_with_header(&format!(r#""version":{too_high}"#)), "version"),
            (build_line_with_op("delete", &format!(r#","version":{too_high}"#)), "version"),
            (
                build_line_with_op("erased", &format!(r#","forgotten_at":{too_high}"#)),
                "forgotten_at version",
            ),
        ] {
            shell.assert_refuses_line(
                line,
                &format!("the {what} is past the limit; it must be below 2^63"),
            );
        }
    }
}

fn build_nested_arrays(levels: usize) -> String {
    "[".repeat(levels) + &"]".repeat(levels)
}

fn nesting_is_bounded(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.assert_refuses_line(
        build_line_with_value(&build_nested_arrays(101)),
        "limit of 100 levels",
    );
    shell.assert_refuses_line(
        build_line_with_value(&build_nested_arrays(200_000)),
        "limit of 100 levels",
    );
}

fn a_version_far_ahead_is_refused_and_one_a_little_ahead_warns(engine: Engine) {
    let shell = &Shell::new(engine);
    let build_line_ahead = |hours| {
        let time = SystemTime::now() + Duration::from_hours(hours);
        let version = time.duration_since(UNIX_EPOCH).unwrap().as_micros();
        build_line_with_op("delete", &format!(r#","version":{version}"#))
    };
    shell.assert_refuses_line(build_line_ahead(25), "limit of 24 hours");
    shell
        .run_with_stdin(&build_line_ahead(25), "apply sequenced --sequence-versions ENGINE")
        .expect_ok();

    let output = shell.run_with_stdin(&build_line_ahead(23), "apply s");
    assert_eq!(output.code, Some(0));
    assert!(output.stderr.contains("ahead of the clock"), "{output:?}");
}

fn what_is_just_within_every_limit_applies(engine: Engine) {
    let shell = &Shell::new(engine);
    let name = "n".repeat(255);
    let key = "k".repeat(1024);
    let value = build_nested_arrays(100);
    let write =
        format!(r#"{{"op":"put","table":"{name}","key":"{key}","fields":{{"{name}":{value}}}}}"#);
    let line =
        format!(r#"{{"origin":"{name}","log_key":{},"version":1,"writes":[{write}]}}"#, i64::MAX);
    shell
        .run_with_stdin(&line, &format!("apply s ENGINE --max-line-bytes {}", line.len()))
        .expect_ok();
    assert_eq!(shell.run("log s").expect_ok(), line + "\n");
}

fn a_value_past_64_mib_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    let line = build_line_with_value(&format!("\"{}\"", "v".repeat((64 << 20) - 1)));
    shell.assert_refuses_line(line, "the value is 67108865 bytes long; the limit is 67108864");
}

fn a_transaction_past_256_mib_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut child = shell.spawn("apply s ENGINE");
    let mut stdin = child.stdin.take().unwrap();
    write!(stdin, r#"{}{{"origin":"z","log_key":1,"provenance":{{"actor":""#, build_puts([1]))
        .unwrap();
    let chunk = vec![b'a'; 1 << 20];
    (0..256).for_each(|_| stdin.write_all(&chunk).unwrap());
    writeln!(stdin, r#""}},"writes":[]}}"#).unwrap();
    CommandOutput::from(child)
        .expect_error("line 2: the transaction is")
        .expect_error("limit is 268435456");
    assert_eq!(shell.list_log_keys("s"), [1]);
}

fn an_endless_line_is_refused(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut child = shell.spawn("apply s ENGINE --max-line-bytes 1000000");
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(build_puts([1]).as_bytes()).unwrap();
    assert!((0..10_000).any(|_| stdin.write_all(&[b' '; 4096]).is_err()));
    CommandOutput::from(child)
        .expect_error("line 2: the line is longer than the limit of 1000000 bytes");
    assert_eq!(shell.list_log_keys("s"), [1]);
}
