//! Closed, slow and unfinished pipes.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use applyonce_tests::{Engine, on_each_engine, wait_until};

use crate::shell::{CommandOutput, Shell, build_puts};

on_each_engine!(
    a_closed_pipe_ends_a_listing_quietly,
    a_closed_pipe_does_not_hide_an_invalid_line,
    a_line_is_committed_while_the_next_is_incomplete,
    a_refused_line_ends_the_command_while_input_stays_open,
);

fn a_closed_pipe_ends_a_listing_quietly(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts(1..=5000), "apply s ENGINE").expect_ok();
    for command in ["dump s", "log s"] {
        let mut child = shell.spawn(command);
        let first = BufReader::new(child.stdout.take().unwrap()).lines().next();
        assert!(first.unwrap().unwrap().contains(r#""k1""#));
        CommandOutput::from(child).expect_ok();
    }
}

fn a_closed_pipe_does_not_hide_an_invalid_line(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut child = shell.spawn("apply s ENGINE");
    drop(child.stdout.take());
    child.stdin.take().unwrap().write_all(b"?").unwrap();
    CommandOutput::from(child).expect_error("standard input: line 1");
}

fn a_line_is_committed_while_the_next_is_incomplete(engine: Engine) {
    let shell = &Shell::new(engine);
    let child = shell.spawn("apply s ENGINE");
    write!(child.stdin.as_ref().unwrap(), "{}{{\"origin\":", build_puts([12345])).unwrap();
    let is_logged = || {
        let files = fs::read_dir(shell.path("s/log")).into_iter().flatten();
        let mut contents = files.filter_map(|file| fs::read(file.ok()?.path()).ok());
        contents.any(|bytes| memchr::memmem::find(&bytes, b"k12345").is_some())
    };
    wait_until("the first line is in the log", is_logged);

    for command in ["dump s", "apply s", "delete s t k"] {
        shell.run(command).expect_error("in use by another process");
    }
    drop(child);
    assert_eq!(shell.list_log_keys("s"), [12345]);
}

fn a_refused_line_ends_the_command_while_input_stays_open(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut child = shell.spawn("apply s ENGINE");
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(build_puts([1, 0]).as_bytes()).unwrap();
    CommandOutput::from(child).expect_error("standard input: line 2: the log key is 0");
}
