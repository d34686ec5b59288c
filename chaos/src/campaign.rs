//! The main loop, which runs each cycle of a plan.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::convergence::check_convergence;
use crate::cycle::Cycle;
use crate::error::{Error, Result};
use crate::history::History;
use crate::injection::FaultInjector;
use crate::plan::{Fault, Plan};
use crate::report::Report;
use crate::workload::Workload;

/// How long the workload runs before a fault is injected and after it is removed.
const FAULT_MARGIN: Duration = Duration::from_millis(100);

/// Runs `plan`, and calls `on_progress` with a description of each step as it starts.
///
/// This function blocks on its own async runtime, and installs handlers for SIGINT and SIGTERM.
/// No child process outlives it.
///
/// # Errors
///
/// Fails if `plan` is invalid, a cluster cannot be started, a fault cannot be injected, or one of
/// those signals arrives. A failed cycle is not an error: the [`Report`] records it.
pub fn run_campaign(plan: &Plan, on_progress: &dyn Fn(&str)) -> Result<Report> {
    plan.validate()?;
    let temporary_directory =
        tempfile::tempdir().map_err(Error::with_context("cannot create a temporary directory"))?;
    let directory = match &plan.output_directory {
        Some(directory) => {
            let context = format!("cannot create {}", directory.display());
            fs::create_dir(directory).map_err(Error::with_context(context))?;
            directory
        }
        None => temporary_directory.path(),
    };
    // The clients and the proxy run on the worker thread, so `run_cycles` may block.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .map_err(Error::with_context("cannot start the async runtime"))?;
    runtime.block_on(async {
        let listen =
            |kind| signal(kind).map_err(Error::with_context("cannot install a signal handler"));
        let mut interrupt = listen(SignalKind::interrupt())?;
        let mut terminate = listen(SignalKind::terminate())?;
        tokio::select! {
            report = run_cycles(plan, directory, on_progress) => report,
            _ = interrupt.recv() => Err(Error::Interrupted),
            _ = terminate.recv() => Err(Error::Interrupted),
        }
    })
}

async fn run_cycles(plan: &Plan, directory: &Path, on_progress: &dyn Fn(&str)) -> Result<Report> {
    let mut rng = Rng::with_seed(plan.seed.into());
    let start = Instant::now();
    let mut cycles = Vec::new();
    let mut reusable_cluster = None;
    on_progress("starting the nodes");
    for round in 0..plan.cycles_per_fault {
        for &fault in &plan.faults {
            let number = cycles.len() + 1;
            let (mut cluster, mut history) = match reusable_cluster.take() {
                Some(cluster_and_history) => cluster_and_history,
                None => {
                    let directory = directory.join(format!("from-cycle-{number}"));
                    (Cluster::start(plan, &directory).await?, History::default())
                }
            };
            on_progress(&format!("{fault}, cycle {} of {}", round + 1, plan.cycles_per_fault));
            let cycle =
                run_cycle(&mut cluster, &mut history, fault, number, round, rng.fork()).await?;
            // A cluster is replaced after a failed cycle, so that one failure counts once.
            if cycle.result.is_ok() {
                reusable_cluster = Some((cluster, history));
            }
            cycles.push(cycle);
        }
    }
    Ok(Report::new(plan, start, &cycles))
}

async fn run_cycle(
    cluster: &mut Cluster,
    history: &mut History,
    fault: Fault,
    number: usize,
    round: u32,
    mut rng: Rng,
) -> Result<Cycle> {
    let start = Instant::now();
    let mut fault_interval = start..start;
    let workload = Workload::start(cluster.create_clients(), number, &mut rng);
    let mut injector = FaultInjector::new(cluster, &workload, round, rng);
    let mut result = run_fault(&mut injector, fault, &mut fault_interval).await;
    let (target_names, evidence) = injector.finish();
    let attempts = workload.stop().await;

    let stopped_at = Instant::now();
    if result.is_ok() {
        result = check_convergence(cluster, history, &attempts).await;
    }
    let result = match result {
        Ok(()) => Ok(stopped_at.elapsed()),
        Err(Error::CheckFailed(message)) => Err(message),
        Err(error) => return Err(error),
    };
    Ok(Cycle { number, fault, target_names, fault_interval, evidence, attempts, result })
}

/// Injects `fault` into a healthy cluster. Sets `fault_interval` even if the injection fails.
async fn run_fault(
    injector: &mut FaultInjector<'_>,
    fault: Fault,
    fault_interval: &mut Range<Instant>,
) -> Result {
    injector.wait_for_quorums().await?;
    sleep(FAULT_MARGIN).await;
    let start = Instant::now();
    let result = injector.inject_and_heal(fault).await;
    *fault_interval = start..Instant::now();
    sleep(FAULT_MARGIN).await;
    result
}
