//! `applyonce chaos`, which runs a fault-injection campaign.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use applyonce_chaos::{Fault, Plan};
use applyonce_server::config::Engine;
use clap::ValueEnum;

use crate::error::{Error, Result};
use crate::output::Output;
use crate::progress;

/// Inject faults into a temporary cluster, and check that it converges
///
/// Real nodes receive puts, deletes and counter adds. Each cycle injects one fault, removes it, and
/// compares every node with what the clients wrote. Exits with 1 if less than 0.995 of any
/// fault's cycles converge.
#[derive(clap::Args)]
pub struct Args {
    /// The faults to inject [default: all]
    #[arg(long = "fault", value_name = "FAULT", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// The number of cycles per fault
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u32).range(1..))]
    cycles: u32,
    /// The number of nodes
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u8).range(3..=7))]
    nodes: u8,
    /// The nodes' engine
    #[arg(long, default_value = "lmdb")]
    engine: Engine,
    /// Use nftables in network namespaces, and libfaketime; needs Linux and root
    #[arg(long)]
    privileged: bool,
    /// Write the report, with a timeline, to this HTML file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Keep the nodes' stores and logs in this new directory
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// The timeout for the nodes to start, for a fault to take effect, and for convergence
    #[arg(long = "patience", value_name = "SECONDS", default_value = "30")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout_seconds: u32,
    /// Start each node as `PROGRAM serve CONFIG`: another build, or a wrapper that execs this one
    #[arg(long, value_name = "PROGRAM")]
    node_program: Option<PathBuf>,
    /// Repeats the choice of targets, durations and writes, but not their timing [default: random]
    #[arg(long)]
    seed: Option<u32>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let is_chosen = |fault: &Fault| self.faults.is_empty() || self.faults.contains(fault);
        let plan = Plan {
            faults: Fault::value_variants().iter().copied().filter(is_chosen).collect(),
            cycles_per_fault: self.cycles,
            node_count: self.nodes.into(),
            engine: self.engine,
            is_privileged: self.privileged,
            output_directory: self.keep,
            timeout: Duration::from_secs(self.timeout_seconds.into()),
            program: std::env::current_exe().map_err(Error::in_file("the applyonce executable"))?,
            node_program: self.node_program,
            seed: self.seed.unwrap_or_else(|| fastrand::u32(..)),
        };
        if let Some(path) = &self.html {
            // Fail before the campaign if the file cannot be written.
            let file = fs::File::options().create(true).append(true).open(path);
            file.map_err(Error::in_file(path.display()))?;
        }

        let spinner = progress::start_spinner("starting the nodes");
        let report =
            applyonce_chaos::run_campaign(&plan, &|step| spinner.set_message(step.to_owned()))?;
        drop(spinner);
        if let Some(path) = &self.html {
            fs::write(path, report.to_html()).map_err(Error::in_file(path.display()))?;
        }
        let printed = output.write_report(&report);
        if report.passed { printed } else { Err(Error::Message("the campaign failed")) }
    }
}
