//! Shared test support: stores on each engine, a sequential [`model`], random [`stream`]s, an
//! [`index`] hook, child processes and polling. Every function panics on failure.

mod change_copy;
pub mod declared_indexes;
mod etcd;
mod executor;
pub mod index;
pub mod model;
mod process;
pub mod stream;
pub mod tables;
mod test_store;
pub mod transactions;
mod wait;

use applyonce::{Record, Store, Transaction};

pub use applyonce_process::ChildGuard;
pub use change_copy::ChangeCopy;
pub use etcd::Etcd;
pub use executor::block_on;
pub use process::{reserve_ports, spawn_child};
pub use test_store::{Engine, TestStore, create_temp_directory, set_tiny_sizes};
pub use wait::{PollResult, wait_until};

/// Defines one test per engine for each listed `fn(Engine)`.
#[macro_export]
macro_rules! on_each_engine {
    ($($test:ident),+ $(,)?) => {
        mod lmdb {
            $(#[test] fn $test() { super::$test($crate::Engine::Lmdb) })+
        }
        #[cfg(feature = "rocksdb")]
        mod rocksdb {
            $(#[test] fn $test() { super::$test($crate::Engine::RocksDb) })+
        }
    };
}

/// Asserts that a result is an error that matches the pattern, and returns the error.
#[macro_export]
macro_rules! assert_fails {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = $result.err().expect("the call should fail");
        assert!(matches!(&error, $pattern $(if $guard)?), "unexpected error: {error:?}");
        error
    }};
}

/// The seeds in `APPLYONCE_SEEDS`, such as `0..100`, or else the given count for `engine`.
pub fn get_seeds(engine: Engine, lmdb_count: u64, other_engine_count: u64) -> std::ops::Range<u64> {
    let Ok(seeds) = std::env::var("APPLYONCE_SEEDS") else {
        return 0..if engine == Engine::Lmdb { lmdb_count } else { other_engine_count };
    };
    let (first, end) = seeds.split_once("..").expect("a range such as 0..100");
    first.parse().unwrap()..end.parse().unwrap()
}

/// Applies a batch in which every transaction must be new.
#[track_caller]
pub fn apply_new(store: &Store, transactions: &[Transaction]) {
    for (result, transaction) in store.apply_batch(transactions).into_iter().zip(transactions) {
        assert!(result.unwrap().is_applied(), "{} was not new", transaction.identity());
    }
}

/// Applies a batch in which every transaction must be a duplicate.
#[track_caller]
pub fn apply_duplicates(store: &Store, transactions: &[Transaction]) {
    for (result, transaction) in store.apply_batch(transactions).into_iter().zip(transactions) {
        assert!(result.unwrap().is_duplicate(), "{} was new", transaction.identity());
    }
}

/// The transactions in the store's log.
pub fn read_transactions(store: &Store) -> Vec<Transaction> {
    store.read_log().map(|logged| logged.unwrap().transaction).collect()
}

/// The records that exist.
pub fn read_records(store: &Store) -> Vec<Record> {
    store.view().records().map(Result::unwrap).collect()
}

/// A field that is an integer, if the record has it.
pub fn get_integer(record: applyonce::Result<Record>, field: &str) -> Option<i64> {
    record.unwrap().field(field).map(|value| value.as_int().expect("an integer"))
}

/// Runs `action`, and asserts that the log position, receipts and records are unchanged.
#[track_caller]
pub fn assert_no_change<T>(store: &Store, action: impl FnOnce() -> T) -> T {
    let state = || {
        let view = store.view();
        let revisions: Vec<_> = read_records(store).iter().map(Record::revision).collect();
        (view.position().unwrap(), view.receipts().unwrap(), revisions)
    };
    let before = state();
    let result = action();
    assert_eq!(state(), before);
    result
}

/// The Rust examples in the manual are doctests of this crate.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    struct Readme;

    #[doc = include_str!("../../docs/async.md")]
    struct Async;

    #[doc = include_str!("../../docs/typed-rows.md")]
    struct TypedRows;

    #[doc = include_str!("../../docs/changes.md")]
    struct Changes;

    #[doc = include_str!("../../docs/erasure.md")]
    struct Erasure;

    #[doc = include_str!("../../docs/indexes.md")]
    struct Indexes;

    #[doc = include_str!("../../docs/residency.md")]
    struct Residency;

    #[doc = include_str!("../../docs/expiry.md")]
    struct Expiry;

    #[doc = include_str!("../../docs/merge-functions.md")]
    struct MergeFunctions;

    #[doc = include_str!("../../docs/large-values.md")]
    struct LargeValues;

    #[doc = include_str!("../../docs/operating.md")]
    struct Operating;

    #[doc = include_str!("../../docs/replacing-a-commit-handler.md")]
    struct ReplacingACommitHandler;

    #[doc = include_str!("../../docs/transactions.md")]
    struct Transactions;
}
