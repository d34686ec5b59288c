//! `chaos`: every fault takes effect, and a faulty node fails the campaign.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use applyonce_tests::{Engine, on_each_engine, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::shell::{CommandOutput, Shell};

on_each_engine!(every_fault_takes_effect_and_heals);

fn every_fault_takes_effect_and_heals(engine: Engine) {
    let shell = &Shell::new(engine);
    let report = shell.run("chaos --cycles 2 --html page.html --json ENGINE").parse_json();
    assert_passed(&report, "loopback proxy");
    let page = shell.read_file("page.html");
    assert_eq!(page.matches(": converged</title>").count(), 8);
    assert_eq!(fs::read_dir(shell.path(".")).unwrap().count(), 1, "only the page is left");
}

/// Needs root, nftables and libfaketime.
#[test]
fn every_fault_takes_effect_in_namespaces() {
    let report = Shell::new(Engine::Lmdb).run("chaos --cycles 2 --privileged --json").parse_json();
    assert_passed(&report, "nftables");
}

fn assert_passed(report: &Value, injector: &str) {
    let classes = report["classes"].as_array().unwrap();
    let evidence_names: [&[&str]; 4] = [
        &["kills_between_commit_and_quorum"],
        &["minority_writes_answered_202", "majority_writes_answered_200", "bytes_discarded"],
        &["writes_on_a_quorum_yet_answered_202", "bytes_discarded"],
        &["clocks_read_behind", "clocks_read_ahead", "skewed_writes_answered_200"],
    ];
    assert_eq!(classes.len(), evidence_names.len());
    for (class, evidence_names) in classes.iter().zip(evidence_names) {
        assert_eq!((&class["converged"], &class["convergence"]), (&2.into(), &1.0.into()));
        assert!(
            evidence_names.iter().all(|name| class["evidence"][name].as_u64() > Some(0)),
            "{class}"
        );
    }
    assert!(classes[1]["injected_by"].as_str().unwrap().contains(injector));
}

/// Writes a `--node-program` that runs `script` in the node's directory before it starts the node.
fn write_node_wrapper(shell: &Shell, script: &str) {
    let binary = env!("CARGO_BIN_EXE_applyonce");
    let lines = format!("#!/bin/sh\napplyonce='{binary}'\ncd \"${{2%/*}}\"\n{script}\n");
    shell.write_file("wrapper", lines + "exec \"$applyonce\" \"$@\"\n");
    fs::set_permissions(shell.path("wrapper"), PermissionsExt::from_mode(0o755)).unwrap();
}

/// Runs `script` on the killed node before it restarts, and returns the cycle's failure message.
fn run_failing_cycle(script: &str) -> String {
    let shell = Shell::new(Engine::Lmdb);
    write_node_wrapper(&shell, &format!("if [ -d store ]; then {script}; fi"));
    let command = "chaos --fault kill_primary_mid_write --cycles 1 --node-program ./wrapper";
    let output =
        shell.run(&format!("{command} --html page.html --json")).expect_error("campaign failed");
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(report["classes"][0]["convergence"], 0.0);
    let page = shell.read_file("page.html");
    assert!(page.contains("FAILED") && !page.contains("<script"));
    report["cycles"][0]["failure"].as_str().unwrap().into()
}

#[test]
fn a_node_that_loses_its_store_fails_although_the_digests_agree() {
    let failure = run_failing_cycle("rm -r store");
    assert!(failure.contains("but the clients' history gives"), "{failure}");
}

#[test]
fn a_counter_that_is_off_by_one_fails() {
    let write = r#"{"op":"patch","table":"chaos","key":"counter-0","add":{"n":1}}"#;
    let line = format!(r#"{{"origin":"forged","log_key":1,"version":VERSION,"writes":[{write}]}}"#)
        .replace("VERSION", "'$(date +%s)000000'");
    let failure = run_failing_cycle(&format!("echo '{line}' | \"$applyonce\" apply store"));
    assert!(failure.contains("under counter-0, but the clients' history gives"), "{failure}");
}

#[test]
fn a_node_that_does_not_restart_fails_and_is_quoted_as_text() {
    let failure = run_failing_cycle("echo '<script>' >&2; exit 3");
    assert!(failure.ends_with("exited (exit status: 3); last log line: <script>"), "{failure}");
}

#[cfg(target_os = "linux")]
#[test]
fn no_node_outlives_a_campaign_that_is_interrupted_or_killed() {
    for signal in [Signal::INT, Signal::KILL] {
        let shell = Shell::new(Engine::Lmdb);
        write_node_wrapper(&shell, "echo $$ >>\"$TMPDIR/pids\"");
        let campaign = shell.spawn("chaos --cycles 3 --node-program ./wrapper");
        let read_pids = || fs::read_to_string(shell.path("pids")).unwrap_or_default();
        wait_until("the nodes have started", || read_pids().lines().count() >= 3);
        kill_process(Pid::from_child(&campaign), signal).unwrap();
        let output = CommandOutput::from(campaign);
        // A zombie process has an empty command line.
        let is_running =
            |pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|text| !text.is_empty());
        wait_until("the nodes have exited", || {
            !read_pids().lines().map(String::from).any(is_running)
        });
        if signal == Signal::INT {
            output.expect_error("interrupted");
            assert_eq!(fs::read_dir(shell.path(".")).unwrap().count(), 2, "`wrapper` and `pids`");
        }
    }
}
