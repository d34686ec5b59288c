//! The input files and the summary of `apply`.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{SAMPLE, Shell, build_puts};

on_each_engine!(
    the_summary_counts_duplicates_and_rejected_writes,
    a_byte_order_mark_crlf_and_blank_lines_change_nothing,
    files_and_standard_input_apply_in_the_order_given,
    an_unreadable_file_stops_everything_before_it_starts,
);

fn the_summary_counts_duplicates_and_rejected_writes(engine: Engine) {
    let shell = &Shell::new(engine);
    let first = shell.run_with_stdin(SAMPLE, "apply s --json ENGINE").parse_json();
    assert_eq!(
        first,
        json!({ "applied": 9, "duplicates": 3, "rejected_writes": 2, "superseded_writes": 0,
            "not_a_number_writes": 0, "merge_refused_writes": 0, "no_record_writes": 0,
            "pending_forgets": 1 })
    );
    let again = shell.run_with_stdin(SAMPLE, "apply s").expect_ok();
    assert!(again.starts_with("0 transactions applied, 12 duplicates skipped\n1 forget not yet"));
}

fn a_byte_order_mark_crlf_and_blank_lines_change_nothing(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(SAMPLE, "apply plain ENGINE").expect_ok();
    shell.write_file(
        "windows",
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n \t\r\n\n").trim_end()),
    );
    shell.write_file("empty", "");
    shell.run("apply s empty windows windows ENGINE").expect_ok();
    assert_eq!(shell.run("log s").expect_ok(), shell.run("log plain").expect_ok());
}

fn files_and_standard_input_apply_in_the_order_given(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.write_file("first", build_puts([3]).trim_end());
    shell.write_file("last", build_puts([2]));
    shell.run_with_stdin(&build_puts([1]), "apply s first - last ENGINE").expect_ok();
    assert_eq!(shell.list_log_keys("s"), [3, 1, 2]);
}

fn an_unreadable_file_stops_everything_before_it_starts(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.write_file("good", build_puts([1]));
    shell.run("apply s good missing ENGINE").expect_error("missing: No such file");
    shell.run("apply s good . ENGINE").expect_error(".: is a directory");
    assert!(!shell.path("s").exists());
}
