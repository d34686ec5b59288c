//! Compares applyonce's throughput with other handlers'. docs/performance.md has the method.

mod benchmark_store;
mod cases;
mod chart;
mod model;
mod publish;
mod runner;
mod table;
#[cfg(test)]
mod tests;
mod trial;

use std::time::{Duration, Instant};

use self::cases::{Case, format_size};
use self::runner::Runner;
use crate::{Engine, Result, announce_seed, require};

/// Long enough that checkpoints overlap commits, as they do in a long-running store.
const FULL_TRIAL_DURATION: Duration = Duration::from_secs(4);
const QUICK_TRIAL_DURATION: Duration = Duration::from_millis(300);
const QUICK_DIVISOR: usize = 10;

/// Compares applyonce with other handlers. Without arguments it runs every case, and writes the
/// results into docs/performance.md.
#[derive(Debug, clap::Parser)]
#[command(bin_name = "scripts/bench")]
pub struct Options {
    /// Workloads or their first words (`again`), engines (`lmdb`) and sizes (`1M`). A kind without
    /// a filter is not restricted
    filters: Vec<String>,
    /// Each workload once, briefly, on a store a tenth of the size
    #[arg(long)]
    quick: bool,
    /// Skip the baselines, for example to profile applyonce
    #[arg(long)]
    alone: bool,
    /// The number of trials of each handler
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Save the results for --publish
    #[arg(long, conflicts_with_all = ["quick", "alone"])]
    save: bool,
    /// Run nothing, and write the saved results into the manual
    #[arg(long, conflicts_with_all = ["filters", "quick", "alone", "rounds", "save"])]
    publish: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    /// Runs the chosen cases, and prints each as it ends.
    pub fn run(self) -> Result<()> {
        if self.publish {
            return publish::publish();
        }
        let is_full = self.filters.is_empty() && !self.quick && !self.alone;
        let cases = if self.quick { cases::list_reduced(QUICK_DIVISOR) } else { cases::list_all() };
        let (cases, engines) = select_cases(cases, &self.filters)?;
        let trial_duration = if self.quick { QUICK_TRIAL_DURATION } else { FULL_TRIAL_DURATION };
        let seed = announce_seed()?;
        let rounds = self.rounds;
        let skips_baselines = self.alone;
        let mut runner = Runner {
            seed,
            engines,
            rounds,
            trial_duration,
            skips_baselines,
            stores: Default::default(),
        };
        let started = Instant::now();
        let mut results = Vec::new();
        println!("\n{}", table::HEADER);
        for case in cases {
            let comparisons = runner.run(&case)?;
            for comparison in &comparisons {
                println!("{comparison}");
            }
            if self.save || is_full {
                publish::save(&case, &runner.engines, &comparisons)?;
            }
            results.extend(comparisons);
        }
        println!("\n{}Elapsed: {:.0?}.", table::format_summary(&results), started.elapsed());
        if is_full && Engine::ALL.len() > 1 { publish::publish() } else { Ok(()) }
    }
}

fn select_cases(mut cases: Vec<Case>, filters: &[String]) -> Result<(Vec<Case>, Vec<Engine>)> {
    let mut engines = Vec::new();
    let mut sizes = Vec::new();
    let mut names = Vec::new();
    for filter in filters {
        if let Some(&engine) = Engine::ALL.iter().find(|engine| engine.name() == filter) {
            engines.push(engine);
        } else if let Some(case) = cases.iter().find(|case| format_size(case.records) == *filter) {
            sizes.push(case.records);
        } else if cases.iter().any(|case| matches_filter(case, filter)) {
            names.push(filter);
        } else {
            let known: Vec<_> = cases::list_reduced(1).iter().map(|case| case.name).collect();
            return Err(format!(
                "{filter} is not an engine, size or workload ({})",
                known.join(", ")
            )
            .into());
        }
    }
    cases.retain(|case| {
        (sizes.is_empty() || sizes.contains(&case.records))
            && (names.is_empty() || names.iter().any(|name| matches_filter(case, name)))
    });
    require(!cases.is_empty(), "no selected workload runs at a selected size")?;
    let is_selected = |engine: &Engine| engines.is_empty() || engines.contains(engine);
    Ok((cases, Engine::ALL.iter().copied().filter(is_selected).collect()))
}

/// Whether `filter` is the case's name, or a prefix of it that ends at a hyphen.
fn matches_filter(case: &Case, filter: &str) -> bool {
    case.name.strip_prefix(filter).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}
