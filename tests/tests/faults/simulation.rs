//! A sweep that fails each call, and random faults. A seed determines the steps and the faults, but
//! not the thread interleaving, so a failure prints the event history.

use std::collections::BTreeMap;
use std::io::{self, Write};

use applyonce::fs::FileSystem;
use applyonce_tests::{Engine, get_seeds, on_each_engine};

use crate::fault_simulation::{FaultSimulation, Shutdown};
use crate::plan::{Call, FAULTS};
use crate::read_env;
use crate::workload::{ACTIONS, Action, Step};

on_each_engine!(each_call_fails_in_turn, random_faults_lose_nothing);

const STEPS_PER_SEED: u64 = 10;

/// Leaves bytes after the log's end, so that the next open has to truncate it.
fn append_torn_bytes(simulation: &FaultSimulation) {
    let mut paths = simulation.disk.list(&simulation.get_log_directory()).unwrap();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    let segment = simulation.disk.open(paths.iter().max().unwrap()).unwrap();
    segment.write_at(&[0xa5; 40], segment.size().unwrap()).unwrap();
}

/// Runs every action, with a restart midway, and returns how often each call was made.
fn run_every_action(simulation: &mut FaultSimulation) -> BTreeMap<Call, usize> {
    simulation.open();
    for step in Step::series(&ACTIONS) {
        simulation.run(&step);
        if step.number == 6 {
            simulation.shut_down(Shutdown::Kill);
            append_torn_bytes(simulation);
            simulation.open();
        }
    }
    let calls = simulation.plan.state().calls.clone();
    simulation.finish();
    calls
}

fn each_call_fails_in_turn(engine: Engine) {
    let default_stride = if engine == Engine::Lmdb { 23 } else { 197 };
    let stride = read_env("APPLYONCE_SWEEP_STRIDE").unwrap_or(default_stride);
    let sweep_seed: u64 = read_env("APPLYONCE_SWEEP_SEED").unwrap_or_else(|| fastrand::u64(..));
    let slice = sweep_seed % stride;
    // Unlike `eprintln!`, this is not captured, so a run that passes or hangs shows it too.
    let settings = format!("APPLYONCE_SWEEP_SEED={sweep_seed} APPLYONCE_SWEEP_STRIDE={stride}");
    writeln!(io::stderr(), "fault sweep on {engine:?}: {settings}").unwrap();
    let calls = run_every_action(&mut FaultSimulation::new(engine, 0));
    assert_eq!(calls.len(), Call::EngineErase as usize + 1, "some call is never made: {calls:?}");

    let mut run_count = 0;
    let mut fired = 0;
    for (&call, &count) in &calls {
        // A case keeps its seed even if thread timing changes the call counts.
        let cases = (0..count).flat_map(|skipped| FAULTS.map(|fault| (skipped, fault)));
        let cases = (10_000 * call as u64..).zip(cases);
        for (seed, (skipped, fault)) in cases.filter(|(seed, _)| seed % stride == slice) {
            let mut simulation = FaultSimulation::new(engine, seed);
            simulation.plan.arm(call, skipped, fault);
            run_every_action(&mut simulation);
            run_count += 1;
            fired += simulation.plan.state().fired.len();
        }
    }
    println!("{calls:?}: {fired} faults were injected in {run_count} runs");
    assert!(fired > run_count * 3 / 4, "only {fired} faults were injected in {run_count} runs");
}

fn run_seed(simulation: &mut FaultSimulation, seed: u64) {
    let arm = |simulation: &mut FaultSimulation| {
        use Call::*;
        let calls = [
            Create,
            Open,
            Read,
            Size,
            List,
            Write,
            Truncate,
            Sync,
            Sync,
            Rename,
            Remove,
            SyncDirectory,
            SyncDirectory,
            EngineOpen,
            EngineWrite,
            EngineWrite,
            EngineSnapshot,
            EngineErase,
        ];
        let FaultSimulation { plan, rng, .. } = simulation;
        for _ in 0..rng.choice([0, 0, 1, 1, 2]).unwrap() {
            let (call, skipped) = if rng.bool() {
                (rng.choice(calls), rng.usize(..4))
            } else {
                (None, rng.usize(..40))
            };
            plan.arm(call, skipped, rng.choice(FAULTS).unwrap());
        }
    };
    if simulation.rng.u8(..8) == 0 {
        arm(simulation);
    }
    simulation.open();
    for number in 1..=STEPS_PER_SEED {
        arm(simulation);
        simulation.run(&Step::random(seed, number));
        if simulation.rng.u8(..10) == 0 {
            simulation.restart(Shutdown::PowerLoss);
        }
    }
    simulation.finish();
}

fn random_faults_lose_nothing(engine: Engine) {
    let seeds = get_seeds(engine, 100, 10);
    let mut fired = 0;
    for seed in seeds.clone() {
        let mut simulation = FaultSimulation::new(engine, seed);
        run_seed(&mut simulation, seed);
        fired += simulation.plan.state().fired.len();
    }
    println!("{fired} faults were injected in seeds {seeds:?}");
    assert!(fired > 0);
}

#[test]
#[should_panic(expected = "is lost")]
fn the_oracle_detects_a_sync_that_does_nothing() {
    let mut simulation = FaultSimulation::new(Engine::Lmdb, 0);
    simulation.open();
    simulation.disk.ignore_syncs();
    simulation.run(&Step::series(&[Action::Local])[0]);
    simulation.shut_down(Shutdown::Kill);
    simulation.disk.lose_power(|| false);
    simulation.open();
}
