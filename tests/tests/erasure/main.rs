//! Physical erasure, checked by planting canaries in a store and searching its files for them.

mod canary;
mod certificates;
mod change_images;
mod completeness;
#[cfg(feature = "rocksdb")]
mod compressed;
mod deadline;
mod health;
mod indexes;
mod injection;
mod interruptions;
mod large_values;
mod late_writes;
mod operands;
mod readers;
mod transfers;
mod workload;

use applyonce::{Builder, Store, Transaction};
use applyonce_tests::{Engine, TestStore, wait_until};

use canary::Canary;

/// Disables compression, and adds the hook that builds index keys from values.
fn make_scannable(engine: Engine, builder: Builder) -> Builder {
    let builder = match engine {
        Engine::Lmdb => builder,
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => builder.engine(compressed::create_uncompressed_driver()),
    };
    workload::add_index_hook(builder)
}

/// Opens a scannable store with manual maintenance.
fn open(engine: Engine) -> TestStore {
    engine.open_with(move |builder| make_scannable(engine, builder).manual_maintenance())
}

fn put(log_key: u64, key: &str, canary: Canary) -> Transaction {
    Transaction::new("writer", log_key).put("t", key, canary.fields())
}

fn forget(log_key: u64, key: &str) -> Transaction {
    Transaction::new("officer", log_key).forget("t", key, "request-1", "gdpr_art17")
}

fn count_pending_forgets(store: &Store) -> u64 {
    store.status().unwrap().pending_forgets
}

#[track_caller]
fn wait_for_purge(store: &Store) {
    wait_until("no forget is pending", || count_pending_forgets(store) == 0);
}
