//! No command prints a control or bidirectional character raw, even into a pipe.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{Shell, build_line_with_value};

const CONTROLS: &str = "\u{1b}\u{7f}\u{85}\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}";

on_each_engine!(
    control_characters_are_escaped_and_json_keeps_its_value,
    a_string_with_a_lone_surrogate_replicates_exactly
);

fn control_characters_are_escaped_and_json_keeps_its_value(engine: Engine) {
    let shell = &Shell::new(engine);
    let text = format!("é€\\{CONTROLS}");
    let fields = json!({&text: &text, "nested": [{&text: &text}]});
    let line = json!({"origin": text, "log_key": 1, "provenance": {"actor": text}, "writes": [
        {"op": "put", "table": text, "key": text, "fields": fields},
        {"op": "forget", "table": "t", "key": text, "requestor": text, "basis": text},
    ]});
    shell.run_with_stdin(&line.to_string(), &format!("apply s ENGINE --node {text}")).expect_ok();
    shell.run("apply empty ENGINE").expect_ok();

    for command in [
        "dump s",
        "log s",
        "get s @ @",
        "history s @ @",
        "status s",
        "diff s empty",
        "forgets s",
        "certificate s t @",
        "cursor set s @ 1",
        "backup s @ --force",
        "delete s t other",
        "dump missing@",
        "dump s --@",
    ] {
        for format in ["", " --json"] {
            let output = shell.run(&(command.replace('@', &text) + format));
            let printed = output.stdout + &output.stderr;
            assert!(printed.contains("é€"), "{command}: {printed:?}");
            let raw = printed.chars().find(|character| CONTROLS.contains(*character));
            assert_eq!(raw, None, "{command}{format}: {printed:?}");
        }
    }
    assert_eq!(shell.run("dump s").parse_json()["fields"], fields);
    assert_eq!(shell.run("forgets s --json").parse_json()["key"], text);
    shell.run_with_stdin(&shell.run("log s").expect_ok(), "apply copy ENGINE").expect_ok();
    assert_eq!(shell.run("digest copy").expect_ok(), shell.run("digest s").expect_ok());
    assert_eq!(shell.run("dump no\nstore").stderr.lines().count(), 1);
}

fn a_string_with_a_lone_surrogate_replicates_exactly(engine: Engine) {
    let shell = &Shell::new(engine);
    // JSON forbids the first, a C0 control, unless it is escaped.
    let text = format!(r#""\ud800é\u00E9\u202E{}""#, &CONTROLS[1..]);
    let line = build_line_with_value(&format!("{{{text}:{text}}}"));
    shell.run_with_stdin(&line, "apply s ENGINE").expect_ok();
    let log = shell.run("log s").expect_ok();
    shell.run_with_stdin(&log, "apply copy ENGINE").expect_ok();
    assert_eq!(shell.run("digest copy").expect_ok(), shell.run("digest s").expect_ok());
    assert_eq!(shell.run_with_stdin(&log, "apply s --json").parse_json()["duplicates"], 1);
}
