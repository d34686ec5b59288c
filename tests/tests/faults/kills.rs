//! Real processes on real files, killed with SIGKILL.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{iter, thread};

use applyonce::fs::Disk;
use applyonce::{Builder, Store};
use applyonce_tests::{ChildGuard, Engine, create_temp_directory, on_each_engine, spawn_child};
use fastrand::Rng;

use crate::oracle::{Oracle, assert_purge_completes, find_leaks, read_files};
use crate::plan::{Fault, FaultPlan, HANGING};
use crate::workload::{self, Action, ReportedOutcome, Step};
use crate::{children, read_env};

on_each_engine!(
    kills_under_load_lose_nothing,
    a_purge_killed_at_any_call_completes_later,
    a_merging_install_killed_at_any_call_is_all_or_nothing,
    a_replacing_install_killed_at_any_call_is_all_or_nothing,
);

const SIGKILL: i32 = 9;
const SEED: u64 = 7;
/// Passes a child its first step number, or the call at which to hang.
const NUMBER_VARIABLE: &str = "APPLYONCE_CHILD_NUMBER";
const OPENING: &str = "opening";
const DONE: &str = "done";

/// The calling test in a child process.
struct Child {
    process: ChildGuard,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Child {
    fn start(directory: &Path, number: u64) -> Self {
        let mut command = Command::new(children::get_test_binary());
        children::run_this_test(&mut command, directory).env(NUMBER_VARIABLE, number.to_string());
        let mut process = spawn_child(command.stdout(Stdio::piped()));
        Self { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    /// Whether the child prints `expected_line` before it ends.
    fn wait_for_line(&mut self, expected_line: &str) -> bool {
        self.lines.any(|line| line.unwrap() == expected_line)
    }

    fn kill(&mut self) {
        self.process.kill().unwrap();
        assert_eq!(self.process.wait().unwrap().signal(), Some(SIGKILL));
    }
}

fn builder(engine: Engine, directory: &Path) -> Builder {
    workload::builder(engine, directory, Disk, &FaultPlan::default())
}

/// Runs steps until killed, while another thread prunes, collects and purges continuously.
fn run_load(engine: Engine, directory: &Path) {
    println!("{OPENING}");
    let store = builder(engine, directory).purge_delay(Duration::ZERO).open().unwrap();
    let maintained = store.clone();
    thread::spawn(move || {
        while maintained.maintain().inspect_err(|error| eprintln!("{error}")).is_ok() {
            thread::sleep(Duration::from_millis(2));
        }
        process::abort();
    });
    for number in read_env(NUMBER_VARIABLE).unwrap()..=u64::MAX {
        Step::random(SEED, number).run(&store).1.unwrap();
        println!("{DONE}");
    }
}

fn kills_under_load_lose_nothing(engine: Engine) {
    if let Some(directory) = children::get_directory() {
        return run_load(engine, &directory);
    }
    let directory = create_temp_directory();
    let mut rng = Rng::with_seed(SEED);
    let mut oracle = Oracle::default();
    let mut next = 1;
    let mut interrupted_counts = BTreeMap::<Action, usize>::new();
    let kill_count = read_env("APPLYONCE_KILLS").unwrap_or(12);
    for kill in 1..=kill_count {
        let mut child = Child::start(directory.path(), next);
        assert!(child.wait_for_line(OPENING));
        // With 0 steps, the kill interrupts the recovery from the previous kill.
        let awaited_step_count = rng.usize(..8);
        (0..awaited_step_count)
            .for_each(|_| assert!(child.wait_for_line(DONE), "the child has failed"));
        thread::sleep(Duration::from_micros(rng.u64(..4000)));
        child.kill();
        for _ in 0..awaited_step_count
            + iter::from_fn(|| child.wait_for_line(DONE).then_some(())).count()
        {
            oracle.record(&Step::random(SEED, next), iter::repeat(ReportedOutcome::Acknowledged));
            next += 1;
        }
        oracle.record(&Step::random(SEED, next), iter::repeat(ReportedOutcome::Unknown));
        *interrupted_counts.entry(Step::random(SEED, next).action).or_default() += 1;

        // The check closes the store cleanly, so it uses a copy, and the next child recovers the
        // original.
        let copy = copy_directory(directory.path());
        let store = builder(engine, copy.path()).open().unwrap();
        oracle.check_with_log(&store);
        if kill == kill_count || rng.bool() {
            assert_purge_completes(&store, || read_files(copy.path()));
        }
    }
    println!("{kill_count} kills in {next} steps: {interrupted_counts:?}");
}

fn copy_directory(directory: &Path) -> tempfile::TempDir {
    let copy = create_temp_directory();
    let status = Command::new("cp").arg("-R").arg(directory.join(".")).arg(copy.path()).status();
    assert!(status.unwrap().success());
    copy
}

/// Kills a child at each call that changes a file during `action`. After the common checks,
/// `has_taken_effect` must return false for some kill and true for another.
fn kill_at_each_call(
    engine: Engine,
    action: Action,
    has_taken_effect: impl Fn(&Store, &Path, &Step) -> bool,
) {
    let steps =
        Step::series(&[Action::Apply, Action::Import, Action::Source, Action::Maintain, action]);
    let (last, before) = steps.split_last().unwrap();
    if let Some(directory) = children::get_directory() {
        let plan = FaultPlan::default();
        let store = workload::builder(engine, &directory, Disk, &plan).open().unwrap();
        plan.arm(None, read_env(NUMBER_VARIABLE).unwrap(), Fault::Hang);
        last.run(&store).1.unwrap();
        return plan.state().triggers.clear();
    }

    let prepared = create_temp_directory();
    let store = builder(engine, prepared.path()).open().unwrap();
    before.iter().for_each(|step| step.run(&store).1.unwrap());
    store.close().unwrap();
    let mut effects = Vec::new();
    for skipped in 0.. {
        let directory = copy_directory(prepared.path());
        let mut child = Child::start(directory.path(), skipped);
        if !child.wait_for_line(HANGING) {
            assert!(child.process.wait().unwrap().success());
            break;
        }
        child.kill();

        let mut oracle = Oracle::default();
        before
            .iter()
            .for_each(|step| oracle.record(step, iter::repeat(ReportedOutcome::Acknowledged)));
        oracle.record(last, iter::repeat(ReportedOutcome::Unknown));
        let store = builder(engine, directory.path()).open().unwrap();
        oracle.check_with_log(&store);
        effects.push(has_taken_effect(&store, directory.path(), last));
        assert_purge_completes(&store, || read_files(directory.path()));
        oracle.check(&store);
    }
    println!("{} kills during {action:?}", effects.len());
    assert!(effects.contains(&true) && effects.contains(&false), "{effects:?}");
}

fn is_installed(store: &Store, _: &Path, step: &Step) -> bool {
    let header = step.transactions[0].header();
    store.view().receipts().unwrap().contains(header.origin, header.log_key)
}

fn a_purge_killed_at_any_call_completes_later(engine: Engine) {
    kill_at_each_call(engine, Action::Purge, |store, directory, _| {
        let is_erased = find_leaks(store, read_files(directory)).is_empty();
        assert!(is_erased || store.status().unwrap().pending_forgets > 0);
        is_erased
    });
}

fn a_merging_install_killed_at_any_call_is_all_or_nothing(engine: Engine) {
    kill_at_each_call(engine, Action::Merge, is_installed);
}

fn a_replacing_install_killed_at_any_call_is_all_or_nothing(engine: Engine) {
    kill_at_each_call(engine, Action::Replace, is_installed);
}
