//! Tests of the handlers, the model, filters and targets.

use super::benchmark_store::BenchmarkStore;
use super::cases::{Job, Method};
use super::table::Comparison;
use super::*;
use crate::handlers::HandlerKind;
use crate::workload::{Series, Shape, Writes};

const SERIES: Series = Series { seed: 1, records: 500, shape: Shape::Indexed };

fn list_handler_kinds() -> impl Iterator<Item = HandlerKind> {
    Engine::ALL
        .iter()
        .flat_map(|&engine| [HandlerKind::Applyonce(engine), HandlerKind::Baseline(engine)])
}

#[test]
fn every_handler_agrees_with_the_model_on_every_kind_of_write() {
    use Writes::*;
    let run_trial = |store: &mut BenchmarkStore, job, method| {
        trial::run_trial(store, job, method, Duration::ZERO).unwrap().count
    };
    for kind in list_handler_kinds() {
        let store = &mut BenchmarkStore::fill(kind, SERIES).unwrap();
        let redelivery = Job::Redeliver { is_old: true, is_shuffled: true };
        assert_eq!(run_trial(store, redelivery, Method::Batched), 250);
        for writes in [Puts, ManyPuts(3), LatePuts, Patches, ZipfianAdds, PutsAndDeletes] {
            let commit_twice = |store: &mut BenchmarkStore, stream: &crate::Stream| {
                let transactions = stream.transactions();
                let applied = store.handler().commit(&transactions)?;
                Ok((applied, (applied, store.handler().commit(&transactions)?)))
            };
            assert_eq!(
                store.advance(writes, 1000, commit_twice).unwrap(),
                (1000, 0),
                "{kind:?} {writes:?}"
            );
        }
    }
    let store = &mut BenchmarkStore::fill(
        HandlerKind::Sqlite,
        Series { shape: Shape::Opaque(100), ..SERIES },
    )
    .unwrap();
    assert_eq!(run_trial(store, Job::Command, Method::Sqlite), 500);
}

#[test]
fn a_handler_that_drops_transactions_fails_the_run() {
    let mut store = BenchmarkStore::fill(HandlerKind::Baseline(Engine::Lmdb), SERIES).unwrap();
    let error = store.advance(Writes::Puts, 10, |_, _| Ok((10, ()))).unwrap_err();
    assert_eq!(error.to_string(), "a record differs from the model's");
}

#[test]
fn filters_are_a_union_within_a_kind_and_an_intersection_across_kinds() {
    let filters = ["headline", "late", "10M", "lmdb"].map(String::from);
    let (cases, engines) = select_cases(cases::list_all(), &filters).unwrap();
    let cases: Vec<_> = cases.iter().map(|case| (case.name, case.records)).collect();
    assert_eq!(cases, [("headline", 10_000_000), ("late", 10_000_000)]);
    assert_eq!(engines, [Engine::Lmdb]);
    assert!(select_cases(cases::list_all(), &["typo".into()]).is_err());
}

#[test]
fn a_rate_must_reach_its_target_and_a_latency_stay_under_it() {
    let rate = Comparison {
        value: 30.0,
        baseline_value: Some(10.0),
        target: Some(4.0),
        ..Default::default()
    };
    assert_eq!(rate.is_met(), Some(false));
    assert_eq!(Comparison { is_latency: true, ..rate.clone() }.is_met(), Some(true));
    assert_eq!(Comparison { baseline_value: None, ..rate }.is_met(), None);
}
