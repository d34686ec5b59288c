//! Runs a case, alternating between its handlers.

use std::collections::hash_map::Entry;
use std::time::Duration;

use foldhash::HashMap;

use super::benchmark_store::BenchmarkStore;
use super::cases::{Case, Job, LATENCY_TARGET, Method};
use super::table::Comparison;
use super::trial::{self, Measurement};
use crate::handlers::HandlerKind;
use crate::workload::Series;
use crate::{Engine, Result};

pub struct Runner {
    pub seed: u64,
    pub engines: Vec<Engine>,
    pub rounds: u32,
    pub trial_duration: Duration,
    /// Whether to skip the baselines.
    pub skips_baselines: bool,
    /// The stores of the previous case, which the next reuses if its size and shape are equal.
    pub stores: HashMap<HandlerKind, BenchmarkStore>,
}

impl Runner {
    pub fn run(&mut self, case: &Case) -> Result<Vec<Comparison>> {
        self.stores.retain(|_, store| {
            (store.series.records, store.series.shape) == (case.records, case.shape)
        });
        let mut measurements: Vec<_> = self
            .list_contenders(case)
            .into_iter()
            .map(|contender| (contender, Measurement::default()))
            .collect();
        for _ in 0..self.rounds {
            for ((method, kind), total) in &mut measurements {
                let time = self.trial_duration;
                let measurement = (self.get_or_fill_store(case, *kind))
                    .and_then(|store| trial::run_trial(store, case.job, *method, time))
                    .map_err(|cause| format!("{}, {method:?} on {kind:?}: {cause}", case.name))?;
                *total = Measurement {
                    count: total.count + measurement.count,
                    time: total.time + measurement.time,
                };
            }
        }
        let find_best_rate = |method: Method, engine| {
            let handler_kinds = method.list_handler_kinds(engine);
            let matching = measurements.iter().filter(|((trial_method, kind), _)| {
                *trial_method == method && handler_kinds.contains(kind)
            });
            matching.map(|(_, measurement)| measurement.rate()).reduce(f64::max)
        };
        let mut comparisons = Vec::new();
        for engine in self.engines.clone() {
            let value =
                find_best_rate(Method::Applyonce, engine).ok_or("applyonce ran no trial")?;
            let base = Comparison::new(case, engine, self.seed, value);
            comparisons.extend(case.baselines.iter().map(|&baseline| Comparison {
                baseline: baseline.0.name().into(),
                baseline_value: find_best_rate(baseline.0, engine),
                target: case.target(baseline, engine),
                ..base.clone()
            }));
            if case.job == Job::Latency {
                let time = self.trial_duration;
                let store = self.get_or_fill_store(case, HandlerKind::Applyonce(engine))?;
                let [median, tail] = trial::measure_latency(store, value / 2.0, time)?;
                comparisons.push(Comparison {
                    value: tail.as_secs_f64(),
                    baseline: "its median".into(),
                    baseline_value: Some(median.as_secs_f64()),
                    target: Some(LATENCY_TARGET),
                    is_latency: true,
                    ..base
                });
            }
        }
        Ok(comparisons)
    }

    fn list_contenders(&self, case: &Case) -> Vec<(Method, HandlerKind)> {
        let mut methods = vec![Method::Applyonce];
        if !self.skips_baselines {
            methods.extend(case.baselines.iter().map(|&(method, _)| method));
        }
        let mut contenders = Vec::new();
        for &engine in &self.engines {
            for &method in &methods {
                for kind in method.list_handler_kinds(engine) {
                    if !contenders.contains(&(method, kind)) {
                        contenders.push((method, kind));
                    }
                }
            }
        }
        contenders
    }

    fn get_or_fill_store(&mut self, case: &Case, kind: HandlerKind) -> Result<&mut BenchmarkStore> {
        let series = Series { seed: self.seed, records: case.records, shape: case.shape };
        Ok(match self.stores.entry(kind) {
            Entry::Occupied(store) => store.into_mut(),
            Entry::Vacant(entry) => entry.insert(BenchmarkStore::fill(kind, series)?),
        })
    }
}
