//! `import --table --key`, which loads a database's plain export.

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::Shell;

on_each_engine!(a_plain_export_imports_whole, a_plain_import_resumes_after_an_invalid_line);

fn a_plain_export_imports_whole(engine: Engine) {
    let shell = &Shell::new(engine);
    let rows = [
        ("-7", r#"{"_id":-7,"price":19.990,"state":"CA"}"#),
        ("18446744073709551616", r#"{"_id":18446744073709551616,"tags":["a",{"b":null}]}"#),
        ("42", r#"{"_id":{"$numberLong":"42"},"origin":"FR","writes":3}"#),
        ("5f1d7f3e9c2b4a0001a1b2c3", r#"{"_id":{"$oid":"5f1d7f3e9c2b4a0001a1b2c3"},"n":1}"#),
        ("é x", r#"{"_id":"é x","at":{"$date":"2026-01-01T00:00:00Z"}}"#),
    ];
    shell.write_file("export", format!("\u{feff}{}", rows.map(|(_, row)| row).join("\r\n\r\n")));
    let expected = rows.map(|(key, row)| {
        format!(r#"{{"table":"users","key":"{key}","state":"live","fields":{row}}}"#) + "\n"
    });
    for _ in 0..2 {
        let output = shell.run("import s export --table users --key _id ENGINE").expect_ok();
        assert_eq!(output, "5 lines imported\n");
        assert_eq!(shell.run("dump s").expect_ok(), expected.concat());
    }
    shell.run("put s users 42 {}").expect_ok();
    assert_eq!(shell.run("get s users 42").parse_json()["fields"], serde_json::json!({}));
}

fn a_plain_import_resumes_after_an_invalid_line(engine: Engine) {
    let shell = &Shell::new(engine);
    let command = "import s --table t --key id ENGINE";
    for (invalid_line, cause) in [
        (r#"{"ID":"SECRET"}"#, r#"line 2: the object has no member "id", which --key names"#),
        (r#"{"id":null}"#, r#"line 2: the key, "id", must be a string, a number or"#),
        (r#"{"id":{"$oid":"SECRET","x":1}}"#, "must be a string, a number or"),
        (r#"{"id":""}"#, "line 2: the key is empty"),
        (r#"[{"id":"SECRET"}]"#, "line 2: not a JSON object (each line must be one whole object"),
        (r#"{"id":"SECRET","#, "each line must be one whole object"),
    ] {
        let output = shell.run_with_stdin(&format!("{{\"id\":1}}\n{invalid_line}\n"), command);
        assert!(!output.expect_error(cause).stderr.contains("SECRET"));
    }
    let input = "{\"id\":1}\n{\"id\":2}\n";
    shell.run_with_stdin(input, "import s --table other --key id").expect_error("differs");
    let output = shell.run_with_stdin(input, command).expect_ok();
    assert_eq!(output, "1 line imported, after 1 from an earlier run\n");
    assert_eq!(shell.run("dump s").parse_json_lines().len(), 2);
}

#[test]
fn a_plain_export_without_the_options_is_explained() {
    let shell = Shell::new(Engine::Lmdb);
    for row in [
        r#"{"_id":{"$oid":"SECRET"},"name":"SECRET"}"#,
        r#"{"state":"SECRET","id":1}"#,
        r#"{"version":"SECRET","id":1}"#,
        r#"{"key":"SECRET","value":1}"#,
    ] {
        for command in ["import s", "import s --version 1"] {
            let output =
                shell.run_with_stdin(row, command).expect_error("--table TABLE --key FIELD");
            assert!(output.stderr.contains(r#""table", "key", "state" and "fields""#));
            assert!(!output.stderr.contains("SECRET"));
        }
    }
    shell.run("import s --table t").expect_exit_code_2("--key");
    shell.run("import s --key id").expect_exit_code_2("--table");
}

#[test]
fn lines_that_the_table_does_not_hold_are_reported() {
    let shell = Shell::new(Engine::Lmdb);
    let command = "import s --table t --key id";
    let get_value = || shell.run("get s t 1").parse_json()["fields"]["v"].clone();
    let repeated = "{\"id\":1,\"v\":1}\n{\"id\":\"1\",\"v\":2}\n";
    shell.run_with_stdin(repeated, command).expect_warning("lacks at least 1 line");
    assert_eq!(get_value(), 2);

    for newer in ["{\"id\":1,\"v\":3}\n", "\n{\"id\":1,\"v\":3}\n"] {
        shell.run_with_stdin(newer, command).expect_warning("a higher --version");
        assert_eq!(get_value(), 2);
    }
    shell.run_with_stdin("{\"id\":1,\"v\":3}", &format!("{command} --version 2")).expect_ok();
    assert_eq!(get_value(), 3);
}
