//! Formats results as Markdown tables.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::cases::{self, Case, MIXED_MEAN_TARGET, format_size};
use crate::Engine;

pub const HEADER: &str = "\
| workload | records | engine | applyonce | baseline | its result | ratio | target | |
|---|--:|---|--:|---|--:|--:|--:|---|";

/// The results of applyonce and one baseline: operations per second, or a latency in seconds.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Comparison {
    pub workload: String,
    pub records: usize,
    pub engine: String,
    pub seed: u64,
    #[serde(rename = "ours")]
    pub value: f64,
    #[serde(rename = "rival")]
    pub baseline: String,
    /// `None` if the baseline was skipped.
    #[serde(rename = "theirs")]
    pub baseline_value: Option<f64>,
    pub target: Option<f64>,
    /// If true, `target` is a maximum.
    pub is_latency: bool,
}

impl Comparison {
    pub fn new(case: &Case, engine: Engine, seed: u64, value: f64) -> Self {
        let workload = case.name.into();
        let engine = engine.name().into();
        Self { workload, records: case.records, engine, seed, value, ..Self::default() }
    }

    pub fn matches(&self, case: &Case, engine: Engine) -> bool {
        (&*self.workload, self.records, &*self.engine) == (case.name, case.records, engine.name())
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.value / self.baseline_value?)
    }

    pub fn is_met(&self) -> Option<bool> {
        Some((self.ratio()? >= self.target?) != self.is_latency)
    }

    fn format_value(&self, value: f64) -> String {
        match value {
            _ if self.is_latency => format!("{} ms", format_rounded(value * 1e3)),
            1e6.. => format!("{}M", format_rounded(value / 1e6)),
            1e3.. => format!("{}k", format_rounded(value / 1e3)),
            _ => format_rounded(value),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { workload, engine, baseline, .. } = self;
        let records = format_size(self.records);
        let value = self.format_value(self.value);
        let baseline_value = self
            .baseline_value
            .map_or("skipped".into(), |baseline_value| self.format_value(baseline_value));
        let ratio = self.ratio().map_or(String::new(), |ratio| format_rounded(ratio) + "x");
        let sign = if self.is_latency { "< " } else { "" };
        let target = self.target.map_or(String::new(), |target| format!("{sign}{target}x"));
        let verdict = self.is_met().map_or("", format_verdict);
        write!(
            f,
            "| {workload:<21} | {records:>4} | {engine:<7} | {value:>7} | {baseline:<14} | {baseline_value:>7} \
             | {ratio:>6} | {target:>5} | {verdict} |"
        )
    }
}

/// Formats `value` with three significant digits.
pub fn format_rounded(value: f64) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}")
}

fn format_verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

/// Formats the geometric mean for each store that ran all mixed workloads, and counts met targets.
pub fn format_summary(comparisons: &[Comparison]) -> String {
    let mixed: Vec<_> = cases::list_reduced(1).into_iter().filter(|case| case.is_mixed).collect();
    let mut verdicts: Vec<_> = comparisons.iter().filter_map(Comparison::is_met).collect();
    let mut means = String::new();
    for Comparison { records, engine, .. } in
        comparisons.iter().filter(|comparison| comparison.workload == mixed[0].name)
    {
        let logarithm = |case: &Case| {
            let expected = (case.name, *records, engine);
            let found = comparisons.iter().find(|comparison| {
                (&*comparison.workload, comparison.records, &comparison.engine) == expected
            });
            Some(found?.ratio()?.ln())
        };
        if let Some(sum) = mixed.iter().map(logarithm).sum::<Option<f64>>() {
            let mean = (sum / mixed.len() as f64).exp();
            let size = format_size(*records);
            let is_met = mean >= MIXED_MEAN_TARGET;
            let mean = format_rounded(mean);
            let verdict = format_verdict(is_met);
            means +=
                &format!("| {size} | {engine} | {mean}x | {MIXED_MEAN_TARGET}x | {verdict} |\n");
            verdicts.push(is_met);
        }
    }
    if !means.is_empty() {
        let names = mixed.iter().map(|case| case.name).collect::<Vec<_>>().join(", ");
        means = format!(
            "Against the batched handler, over {names}:\n\n\
             | records | engine | geometric mean | target | |\n|--:|---|--:|--:|---|\n{means}\n"
        );
    }
    let met = verdicts.iter().filter(|&&is_met| is_met).count();
    format!("{means}{met} of {} targets are met.\n", verdicts.len())
}
