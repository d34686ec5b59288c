//! `import`, and resuming it.

use std::io::Write;

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::{Shell, build_puts};

on_each_engine!(
    a_dump_imports_to_the_same_records,
    imported_data_keeps_its_stamps_and_starting_receipts,
    an_import_resumes_after_an_invalid_line,
    an_import_resumes_after_a_kill,
    other_input_is_refused_during_an_unfinished_import,
);

fn build_record(key: &str, value: &str) -> String {
    format!(r#"{{"table":"t","key":"{key}","state":"live","fields":{{"v":"{value}"}}}}"#) + "\n"
}

fn a_dump_imports_to_the_same_records(engine: Engine) {
    let shell = &Shell::new(engine);
    let dump = [
        r#"{"table":"t","key":"a","state":"live","fields":{"b":{"$base64":"AAE="},"n":1.0}}"#,
        r#"{"table":"t","key":"b","state":"stub","fields":{},"residency":["local","x"]}"#,
        r#"{"table":"t","key":{"$base64":"/w=="},"state":"live","fields":{}}"#,
    ];
    shell.write_file(
        "dump",
        format!("\u{feff}{}{}", build_record("a", "earlier"), dump.join("\r\n\r\n")),
    );
    shell.run("import s dump ENGINE").expect_error("line 1: a record has no stamp");
    assert_eq!(shell.run("import s dump --version 1").expect_ok(), "4 lines imported\n");
    assert_eq!(shell.run("dump s").expect_ok(), dump.join("\n") + "\n");
    assert_eq!(shell.run("log s").expect_warning("the log lacks changes"), "");
    shell.run("history s t a").expect_warning("the log lacks changes");
}

fn imported_data_keeps_its_stamps_and_starting_receipts(engine: Engine) {
    let shell = &Shell::new(engine);
    let input = build_record("k3", "new") + &build_record("k7", "old") + &build_puts([20]);
    shell
        .run_with_stdin(&input, "import s --version 5 --received a=2 --received a=20-21 ENGINE")
        .expect_ok();
    let applied =
        shell.run_with_stdin(&build_puts([1, 2, 3, 7, 21]), "apply s --json").parse_json();
    assert!(applied["applied"] == 2 && applied["duplicates"] == 3);
    assert_eq!(shell.run("get s t k3").parse_json()["fields"]["v"], "new");
    assert_eq!(shell.run("get s t k7").parse_json()["fields"]["n"], 7);
    assert_eq!(shell.get_state("s", "k20"), "live");
    for received in ["a", "a=0", "a=5-4", "a=x", "=1"] {
        shell.run(&format!("import s --received {received}")).expect_exit_code_2("--received");
    }
}

fn an_import_resumes_after_an_invalid_line(engine: Engine) {
    let shell = &Shell::new(engine);
    let command = "import s --version 1 --received a=9 ENGINE";
    for (invalid_line, cause) in [
        (r#"{"table":"t","key":"SECRET","state":"relocated"}"#, "a relocated record has no body"),
        (r#"{"table":"t","key":"k","state":"SECRET"}"#, r#""state" must be"#),
        (r#"{"table":"t","key":"k","state":"live","fields":"SECRET"}"#, "must be an object"),
        (r#"{"table":"t","key":"k","state":"live"}"#, r#""fields" is missing"#),
        (r#"{"table":"t","key":"k","state":"live","feilds":{}}"#, "unknown field `feilds`"),
        (
            r#"{"origin":"a","log_key":2,"writes":[{"op":"patch","table":"t","key":"k"}]}"#,
            "a patch",
        ),
        (r#"{"table":"t",}"#, "trailing comma at byte 14"),
        (r#""SECRET""#, "must be an object"),
    ] {
        let output = shell
            .run_with_stdin(
                &format!("{}{invalid_line}\n{}", build_puts([1]), build_puts([3])),
                command,
            )
            .expect_error(cause);
        assert!(
            output.stderr.contains("line 2: ") && !output.stderr.contains("SECRET"),
            "{output:?}"
        );
    }
    assert_eq!(shell.run("dump s").parse_json()["key"], "k1");
    assert_eq!(shell.run("status s --json").parse_json()["receipts"], serde_json::json!([]));
    assert_eq!(
        shell.run_with_stdin(&build_puts(1..=3), command).expect_ok(),
        "2 lines imported, after 1 from an earlier run\n"
    );
    assert_eq!(shell.run("dump s").parse_json_lines().len(), 3);
    assert_eq!(shell.run_with_stdin(&build_puts([4]), command).expect_ok(), "1 line imported\n");
}

fn an_import_resumes_after_a_kill(engine: Engine) {
    let shell = &Shell::new(engine);
    // 28 MiB exceeds the size at which an import saves its progress.
    let value = "v".repeat(1 << 20);
    let input: String = (0..28).map(|key| build_record(&key.to_string(), &value)).collect();
    let child = shell.spawn("import s --version 1 ENGINE");
    child.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
    drop(child);

    let report = shell.run_with_stdin(&input, "import s --version 1 --json").parse_json();
    let [resumed_after, imported] =
        ["resumed_after", "imported"].map(|name| report[name].as_u64().unwrap());
    assert!(resumed_after > 0 && resumed_after + imported == 28, "{report}");
    assert_eq!(shell.run("dump s").expect_ok().len(), input.len());
}

fn other_input_is_refused_during_an_unfinished_import(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&(build_puts([1, 2]) + "?"), "import s ENGINE").expect_error("line 3");
    for other in [build_puts([5, 2, 6]), build_puts([5])] {
        shell.run_with_stdin(&other, "import s").expect_error("--restart");
    }
    assert_eq!(shell.run("dump s").parse_json_lines().len(), 2);
    shell.run_with_stdin(&build_puts([5]), "import s --restart").expect_ok();
    assert_eq!(shell.get_state("s", "k5"), "live");
}
