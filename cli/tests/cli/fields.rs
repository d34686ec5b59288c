//! `field put` and `field get`.

use std::fs;

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::Shell;

on_each_engine!(a_field_is_streamed_in_and_out, a_damaged_value_fails_each_command_that_reads_it);

fn build_content() -> String {
    "line \u{1b}[0m\0\n".repeat(50_000)
}

fn a_field_is_streamed_in_and_out(engine: Engine) {
    let shell = &Shell::new(engine);
    let content = build_content();
    shell.write_file("content", &content);
    shell.run("field put missing t k body no-such-file").expect_error("no-such-file");
    assert!(!shell.path("missing").exists());

    shell.run(r#"put s t k {"name":"file"} ENGINE"#).expect_ok();
    shell.run("field put s t k body content").expect_ok();
    shell.run_with_stdin("short", "field put s t k note").expect_ok();
    assert_eq!(fs::read_dir(shell.path("s/values")).unwrap().count(), 1);
    shell.run_with_stdin(&shell.run("log s").expect_ok(), "apply copy").expect_ok();
    for store in ["s", "copy"] {
        assert!(shell.run(&format!("field get {store} t k body")).expect_ok() == content);
        assert_eq!(shell.run(&format!("field get {store} t k note")).expect_ok(), "short");
        assert_eq!(shell.run(&format!("field get {store} t k name")).expect_ok(), r#""file""#);
    }
    shell.run("field get s t k other").expect_error(r#"is live, and has no field "other""#);
    shell.run("field get s t other body").expect_error("is absent");
}

fn a_damaged_value_fails_each_command_that_reads_it(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_content(), "field put s t k body ENGINE").expect_ok();
    let file = fs::read_dir(shell.path("s/values")).unwrap().next().unwrap().unwrap().path();
    fs::write(file, build_content().to_uppercase()).unwrap();
    for command in ["field get s t k body", "get s t k", "dump s", "log s", "digest s"] {
        let output = shell.run(command);
        assert_eq!(output.code, Some(1), "{command}");
        assert!(output.stderr.contains("fails its checksum"), "{command}: {}", output.stderr);
    }
    let output = shell.run("verify s");
    assert!(output.code != Some(0) && output.stdout.contains("is missing or damaged"));
}
