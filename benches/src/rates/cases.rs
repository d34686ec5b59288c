//! The benchmark cases, with their baselines and target ratios.

use crate::handlers::HandlerKind;
use crate::workload::{SMALL_VALUE_BYTES, Shape, Writes};
use crate::{BATCH_SIZE, Engine};

const SMALL: usize = 10_000;
pub const MEDIUM: usize = 1_000_000;
const LARGE: usize = 10_000_000;

/// The operation that a case times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Apply {
        writes: Writes,
        batch_size: usize,
        threads: usize,
    },
    ReadModifyWrite,
    Redeliver {
        is_old: bool,
        is_shuffled: bool,
    },
    Read {
        is_scan: bool,
        is_loaded: bool,
    },
    /// The tail of commit latency, at half of the peak rate.
    Latency,
    /// `applyonce apply` on JSON lines.
    Command,
}

/// An implementation of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Method {
    Applyonce,
    Plain,
    Batched,
    /// The batched handler on whichever engine is faster.
    FasterBatched,
    Blind,
    /// Blind writes to RocksDB, whatever engine applyonce has.
    GroupCommit,
    Bare,
    Sqlite,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Applyonce => "applyonce",
            Self::Plain => "plain",
            Self::Batched => "batched",
            Self::FasterBatched => "faster batched",
            Self::Blind => "blind",
            Self::GroupCommit => "group commit",
            Self::Bare => "bare engine",
            Self::Sqlite => "SQLite",
        }
    }

    /// The handlers that run it in a comparison on `engine`. The highest rate is reported.
    pub fn list_handler_kinds(self, engine: Engine) -> Vec<HandlerKind> {
        let engines = Engine::ALL.iter().copied();
        match self {
            Self::Applyonce => vec![HandlerKind::Applyonce(engine)],
            Self::Plain | Self::Batched | Self::Blind | Self::Bare => {
                vec![HandlerKind::Baseline(engine)]
            }
            Self::FasterBatched => engines.map(HandlerKind::Baseline).collect(),
            Self::GroupCommit => {
                engines.filter(|&other| other != Engine::Lmdb).map(HandlerKind::Baseline).collect()
            }
            Self::Sqlite => vec![HandlerKind::Sqlite],
        }
    }
}

/// A method, and the target ratio of applyonce's rate to its rate.
pub type Baseline = (Method, Option<f64>);

/// One workload on one size of store.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub name: &'static str,
    pub records: usize,
    pub shape: Shape,
    pub job: Job,
    pub baselines: &'static [Baseline],
    /// Whether it counts in the geometric mean.
    pub is_mixed: bool,
}

pub const MIXED_MEAN_TARGET: f64 = 2.0;
/// The maximum ratio of p99.9 latency to the median.
pub const LATENCY_TARGET: f64 = 10.0;

impl Case {
    pub fn target(&self, (method, target): Baseline, engine: Engine) -> Option<f64> {
        match (self.name, method, engine) {
            ("headline", Method::Batched, Engine::Lmdb) => Some(8.0),
            _ => target,
        }
    }
}

const HEADLINE: &[Baseline] =
    &[(Method::Batched, Some(4.0)), (Method::Blind, Some(1.0)), (Method::Plain, None)];
const BATCHED: &[Baseline] = &[(Method::Batched, Some(1.3))];

/// Cases of one size and shape share their stores, in this order. So those that need every record
/// come before deletes, and local writes, whose versions exceed the series', are last.
pub fn list_all() -> Vec<Case> {
    use Writes::*;
    let small = Shape::Opaque(SMALL_VALUE_BYTES);
    let case = |name, job, baselines| Case {
        name,
        records: 0,
        shape: small,
        job,
        baselines,
        is_mixed: false,
    };
    let mixed = |name, shape, job| Case { shape, is_mixed: true, ..case(name, job, BATCHED) };
    let apply = |writes, batch_size| Job::Apply { writes, batch_size, threads: 1 };
    let large = |name, bytes, batch_size, baselines| Case {
        shape: Shape::Opaque(bytes),
        ..case(name, apply(Puts, batch_size), baselines)
    };
    let read = |name, is_scan, is_loaded| {
        case(name, Job::Read { is_scan, is_loaded }, &[(Method::Bare, Some(0.8))])
    };
    let redeliver = |name, is_old, is_shuffled| {
        case(name, Job::Redeliver { is_old, is_shuffled }, &[(Method::FasterBatched, Some(10.0))])
    };
    let threads = Job::Apply { writes: PutsInRotation, batch_size: 1, threads: 64 };
    let cases: [(Case, &[usize]); _] = [
        (read("get-idle", false, false), &[SMALL, MEDIUM, LARGE]),
        (read("scan-idle", true, false), &[SMALL, MEDIUM, LARGE]),
        (read("get-loaded", false, true), &[MEDIUM]),
        (read("scan-loaded", true, true), &[MEDIUM]),
        (case("headline", apply(Puts, BATCH_SIZE), HEADLINE), &[SMALL, MEDIUM, LARGE]),
        (case("sync-1-thread", apply(Puts, 1), &[(Method::Plain, Some(1.0))]), &[MEDIUM]),
        (case("sync-64-threads", threads, &[(Method::GroupCommit, Some(2.0))]), &[MEDIUM]),
        (case("latency", Job::Latency, &[]), &[MEDIUM]),
        (case("json-lines", Job::Command, &[(Method::Sqlite, Some(4.0))]), &[MEDIUM]),
        (redeliver("again-recent", false, false), &[MEDIUM]),
        (redeliver("again-recent-shuffled", false, true), &[MEDIUM]),
        (redeliver("again-old", true, false), &[MEDIUM]),
        (redeliver("again-old-shuffled", true, true), &[MEDIUM]),
        (mixed("100-writes", small, apply(ManyPuts(100), BATCH_SIZE / 100)), &[SMALL, MEDIUM]),
        (mixed("late", small, apply(LatePuts, BATCH_SIZE)), &[SMALL, MEDIUM, LARGE]),
        (mixed("counters", small, apply(ZipfianAdds, BATCH_SIZE)), &[SMALL, MEDIUM]),
        (mixed("deletes", small, apply(PutsAndDeletes, BATCH_SIZE)), &[SMALL, MEDIUM]),
        (mixed("patches", Shape::TenFields, apply(Patches, BATCH_SIZE)), &[SMALL, MEDIUM]),
        (mixed("local", Shape::TenFields, Job::ReadModifyWrite), &[SMALL, MEDIUM]),
        (mixed("index", Shape::Indexed, apply(Puts, BATCH_SIZE)), &[SMALL, MEDIUM]),
        (large("values-4KiB", 4 << 10, BATCH_SIZE, BATCHED), &[100_000]),
        (large("values-1MiB", 1 << 20, 16, &[(Method::Batched, Some(2.0))]), &[400]),
    ];
    let sized = |(case, sizes): (Case, &'static [usize])| {
        sizes.iter().map(move |&records| Case { records, ..case })
    };
    let mut cases: Vec<_> = cases.into_iter().flat_map(sized).collect();
    cases.sort_by_key(|case| {
        (matches!(case.shape, Shape::Opaque(4096..)), case.records, case.shape)
    });
    cases
}

/// Lists each workload once, with its default record count divided by `divisor`.
pub fn list_reduced(divisor: usize) -> Vec<Case> {
    let cases = list_all().into_iter().filter(|case| ![SMALL, LARGE].contains(&case.records));
    cases.map(|case| Case { records: case.records.div_ceil(divisor), ..case }).collect()
}

pub fn format_size(records: usize) -> String {
    match records {
        1_000_000.. => format!("{}M", records / 1_000_000),
        1000.. => format!("{}k", records / 1000),
        _ => records.to_string(),
    }
}
