//! Backups, snapshots and lists of markers.

use std::os::unix::fs::PermissionsExt;
use std::{fs, io};

use applyonce_tests::{Engine, on_each_engine};

use crate::shell::{CommandOutput, FORGET_OPTIONS, Shell, build_puts};

on_each_engine!(
    a_restore_keeps_records_and_log_on_another_engine,
    a_restore_needs_markers_or_a_waiver,
    a_snapshot_merges_or_replaces,
    a_damaged_or_wrong_file_changes_nothing,
    an_output_file_is_private_and_replaces_nothing_by_accident,
    a_backup_goes_through_a_pipe_and_fails_if_that_closes,
);

fn a_restore_keeps_records_and_log_on_another_engine(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1, 2]), "apply s --node paris ENGINE").expect_ok();
    shell.run("backup s b").expect_ok();
    let same = shell.run("restore same b --markers s --json").parse_json();
    assert!(same["node"] == "paris" && same["engine"] == engine.name());
    let other = shell.get_other_engine();
    assert_eq!(
        shell.run(&format!("restore r b --markers s --engine {other} --json")).parse_json()["engine"],
        other
    );
    shell.run("diff s r").expect_ok();
    assert_eq!(shell.list_log_keys("r"), [1, 2]);
    shell.run("restore r b --markers s").expect_error("already holds a store");
}

fn a_restore_needs_markers_or_a_waiver(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run(r#"put s t k {"v":"SECRET"} ENGINE"#).expect_ok();
    shell.run("backup s b").expect_ok();
    shell.run(&format!("forget s t k {FORGET_OPTIONS}")).expect_ok();
    shell.run("markers s m").expect_ok();
    shell.run("restore r b").expect_exit_code_2("--without-markers");
    shell
        .run("restore r b --markers m --without-markers")
        .expect_exit_code_2("cannot be used with");
    shell.run("restore r b --markers ./b").expect_error("the backup itself");
    shell.run("restore r b --markers typo").expect_error("typo: No such file");
    assert!(!shell.path("r").exists());

    for (store, markers) in [("by-file", "m"), ("by-store", "s")] {
        shell.run(&format!("restore {store} b --markers {markers}")).expect_ok();
        assert_eq!(shell.get_state(store, "k"), "forgotten");
        assert!(!shell.contains_text(store, "SECRET"));
    }
    assert!(shell.run("restore r b --without-markers").expect_ok().contains("is restored too"));
    assert!(shell.contains_text("r", "SECRET"));
}

fn a_snapshot_merges_or_replaces(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1]), "apply s ENGINE").expect_ok();
    shell.run("snapshot create s snap").expect_ok();
    shell
        .run_with_stdin(&build_puts([2]), &format!("apply r --engine {}", shell.get_other_engine()))
        .expect_ok();
    shell.run("snapshot install r snap").expect_ok();
    assert_eq!([shell.get_state("r", "k1"), shell.get_state("r", "k2")], ["live", "live"]);
    assert_eq!(shell.run("log r").expect_warning("the log lacks changes"), build_puts([2]));
    shell.run("backup r b").expect_ok();
    shell.run("restore restored b --markers r").expect_ok();
    shell.run("log restored").expect_warning("the log lacks changes");

    shell.run("snapshot install r snap --replace").expect_ok();
    shell.run("diff s r").expect_ok();
}

fn a_damaged_or_wrong_file_changes_nothing(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1]), "apply s ENGINE").expect_ok();
    shell.run("backup s b").expect_ok();
    shell.run("markers s m").expect_ok();
    let backup_bytes = fs::read(shell.path("b")).unwrap();
    shell.write_file("short", &backup_bytes[..backup_bytes.len() - 1]);
    shell.write_file("text", build_puts([1]));
    for (file, cause) in [("short", "truncated"), ("text", "magic number"), ("m", "markers")] {
        shell.run(&format!("snapshot install s {file} --replace")).expect_error(cause);
        shell.run(&format!("restore r {file} --markers s")).expect_error(cause);
    }
    shell.run("restore r b --markers text").expect_error("magic number");
    assert_eq!(shell.list_log_keys("s"), [1]);
    shell.run("restore r b --markers m").expect_ok();
}

fn an_output_file_is_private_and_replaces_nothing_by_accident(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts([1]), "apply s ENGINE").expect_ok();
    for command in ["backup", "snapshot create", "markers"] {
        shell.write_file("out", "existing contents");
        shell.run(&format!("{command} s out")).expect_error("already exists");
        shell.run(&format!("{command} missing out --force")).expect_error("no such directory");
        assert!(shell.contains_text("out", "existing contents"));
        let report = shell.run(&format!("{command} s out --force --json")).parse_json();
        let written = fs::metadata(shell.path("out")).unwrap();
        assert_eq!(report["bytes"], written.len());
        assert_eq!(written.permissions().mode() & 0o777, 0o600);
    }
    shell.run("backup s s/store.json --force").expect_error("inside the store's directory");
    shell.run("backup s s --force").expect_error("not a regular file");
    shell.run("backup s nowhere/b").expect_error("nowhere/b: No such file");
    assert_eq!(fs::read_dir(shell.path(".")).unwrap().count(), 2);
}

fn a_backup_goes_through_a_pipe_and_fails_if_that_closes(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run_with_stdin(&build_puts(1..=5000), "apply s ENGINE").expect_ok();
    let mut backup = shell.spawn("backup s -");
    let mut restore = shell.spawn("restore r - --without-markers");
    io::copy(backup.stdout.as_mut().unwrap(), restore.stdin.as_mut().unwrap()).unwrap();
    CommandOutput::from(backup).expect_ok();
    CommandOutput::from(restore).expect_ok();
    shell.run("diff s r").expect_ok();

    let mut backup = shell.spawn("backup s -");
    drop(backup.stdout.take());
    CommandOutput::from(backup).expect_error("standard output: Broken pipe");
}
