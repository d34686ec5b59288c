//! `verify` and `repair` on a corrupt log.

use std::fs;

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use crate::shell::{Shell, build_puts};

on_each_engine!(
    an_intact_store_verifies_and_needs_no_repair,
    verify_finds_lost_history_and_repair_drops_it_only_with_yes,
    repair_reports_what_must_be_delivered_again,
);

const SEGMENT: &str = "s/log/00000000000000000001.log";

fn apply_each(shell: &Shell, log_keys: impl IntoIterator<Item = u64>) {
    for log_key in log_keys {
        shell.run_with_stdin(&build_puts([log_key]), "apply s ENGINE").expect_ok();
    }
}

/// Corrupts the key of the transaction with this log key, and returns the segment's new bytes.
fn corrupt_key(shell: &Shell, log_key: u64) -> Vec<u8> {
    let mut bytes = fs::read(shell.path(SEGMENT)).unwrap();
    // A segment of format 2 would be repaired from the copies of its last sector.
    if bytes[8] == 2 {
        bytes[4096..20480].fill(0);
    }
    let offset = bytes.windows(3).position(|window| window == format!("\x02k{log_key}").as_bytes());
    bytes[offset.unwrap() + 1] = b'X';
    shell.write_file(SEGMENT, &bytes);
    bytes
}

fn an_intact_store_verifies_and_needs_no_repair(engine: Engine) {
    let shell = &Shell::new(engine);
    apply_each(shell, 1..=2);
    let report = shell.run("verify s").expect_ok();
    assert_eq!(report, "checked 1 log segment, 2 transactions and 4 rows: 0 problems\n");
    assert!(shell.run("repair s --yes").expect_ok().contains("nothing to repair"));
    shell.run("repair nowhere --yes").expect_error("not an applyonce store");
    assert!(!shell.path("nowhere").exists());
}

fn verify_finds_lost_history_and_repair_drops_it_only_with_yes(engine: Engine) {
    let shell = &Shell::new(engine);
    apply_each(shell, 1..=2);
    // A purge starts a new segment, and opening a store reads no older one.
    shell.run("forget s t other --requestor r --basis b").expect_ok();
    shell.run("purge s").expect_ok();
    let digest = shell.run("digest s").expect_ok();
    let damaged = corrupt_key(shell, 2);

    let problems = shell.run("verify s").expect_error("the store is damaged").stdout;
    assert!(
        problems.contains("0001.log, offset ") && problems.contains("lost: positions 1 to"),
        "{problems}"
    );
    let plan = shell.run("repair s").expect_error("--yes").stdout;
    assert!(plan.contains("log keys 1 to 2 of origin \"a\"") && plan.contains("No record changes"));
    assert_eq!(fs::read(shell.path(SEGMENT)).unwrap(), damaged);

    let repaired = shell.run("repair s --yes");
    assert_eq!((repaired.code, repaired.stdout, &*repaired.stderr), (Some(0), plan, "repaired\n"));
    assert_eq!(shell.run("verify s --json").parse_json()["problems"], json!([]));
    assert_eq!(shell.run("digest s").expect_ok(), digest);
}

fn repair_reports_what_must_be_delivered_again(engine: Engine) {
    let shell = &Shell::new(engine);
    // Combines an empty engine with a log of three transactions.
    shell.run("apply empty ENGINE").expect_ok();
    apply_each(shell, 1..=3);
    let digest = shell.run("digest s").expect_ok();
    fs::remove_dir_all(shell.path("s/engine-1")).unwrap();
    fs::rename(shell.path("empty/engine-1"), shell.path("s/engine-1")).unwrap();
    corrupt_key(shell, 2);

    shell.run("verify s").expect_error("applyonce repair");
    let plan = shell.run("repair s").expect_error("--yes").stdout;
    assert!(plan.contains("from position 2 on has no effect until it is delivered"), "{plan}");
    let repaired = shell.run("repair s --yes --json");
    let plan: serde_json::Value = serde_json::from_str(&repaired.stdout).unwrap();
    assert_eq!(plan["losses"][0]["transactions"], json!([["a", 2, 2]]));
    let log = shell.run("log s");
    assert!(log.stdout.lines().count() == 2 && log.stderr.contains("lacks changes"), "{log:?}");
    assert_eq!(
        shell.run_with_stdin(&build_puts(1..=3), "apply s --json").parse_json()["applied"],
        1
    );
    assert_eq!(shell.run("digest s").expect_ok(), digest);
}
