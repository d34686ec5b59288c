//! A panic in a host's engine leaves nothing half staged.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use applyonce::engine::{self, Batch, Direction, Driver, KeyRange, Result, Snapshot, VisitRow};
use applyonce::{Builder, Error, Receipts, Store, Transaction, Version, fields};
use applyonce_tests::{
    Engine, apply_new, assert_fails, create_temp_directory, get_integer, on_each_engine,
    set_tiny_sizes, wait_until,
};

use crate::{add, forget, puts};

on_each_engine!(
    a_panic_in_a_commit_is_rolled_back,
    a_panic_in_the_write_of_a_large_truncate_is_an_unknown_outcome,
    maintenance_continues_after_a_panic,
);

/// Selects the engine calls that panic.
#[derive(Default)]
struct PanicTriggers {
    /// Every scan of add rows.
    add_scans: AtomicBool,
    /// The next scan of add rows.
    next_add_scan: AtomicBool,
    /// The next write to the store's own engine.
    next_write: AtomicBool,
}

/// Wraps a driver, an engine or a snapshot, and panics as `triggers` specifies.
struct Panicking<T> {
    inner: T,
    triggers: Arc<PanicTriggers>,
}

impl<T> Panicking<T> {
    fn wrap<U>(&self, inner: U) -> Box<Panicking<U>> {
        Box::new(Panicking { inner, triggers: Arc::clone(&self.triggers) })
    }
}

impl Driver for Panicking<Box<dyn Driver>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn open(&self, directory: &Path) -> Result<Box<dyn engine::Engine>> {
        let engine = self.inner.open(directory)?;
        if directory.ends_with("scratch") {
            return Ok(engine);
        }
        Ok(self.wrap(engine))
    }
}

impl engine::Engine for Panicking<Box<dyn engine::Engine>> {
    fn write(&mut self, batch: &dyn Batch) -> Result<()> {
        assert!(!self.triggers.next_write.swap(false, Ordering::SeqCst), "injected panic");
        self.inner.write(batch)
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        Ok(self.wrap(self.inner.snapshot()?))
    }
}

impl Snapshot for Panicking<Box<dyn Snapshot>> {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.inner.get(key)
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        if range.start.starts_with(b"a") {
            assert!(!self.triggers.add_scans.load(Ordering::SeqCst), "injected panic");
            assert!(!self.triggers.next_add_scan.swap(false, Ordering::SeqCst), "injected panic");
        }
        self.inner.scan(range, direction, visit)
    }
}

fn create_builder(engine: Engine, directory: &Path) -> (Builder, Arc<PanicTriggers>) {
    let inner: Box<dyn Driver> = match engine {
        Engine::Lmdb => Box::new(applyonce::Lmdb::default()),
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => Box::new(applyonce::RocksDb::default()),
    };
    let triggers = Arc::<PanicTriggers>::default();
    let driver = Panicking { inner, triggers: Arc::clone(&triggers) };
    (set_tiny_sizes(Store::builder(directory)).engine(driver), triggers)
}

fn a_panic_in_a_commit_is_rolled_back(engine: Engine) {
    let directory = create_temp_directory();
    let (builder, triggers) = create_builder(engine, directory.path());
    let builder = builder.manual_maintenance();
    let store = builder.clone().open().unwrap();
    apply_new(&store, &puts(1..100));
    apply_new(&store, &[add("b", 1000, "counter", 1)]);
    store.checkpoint().unwrap();
    let digest = store.view().digest().unwrap();

    // Each stages a row, and then has to read the counter's adds to merge a late write.
    let late_put = Transaction::new("c", 500).put("u", "staged", fields! { "v": 1 });
    let late_put = late_put.put("t", "counter", fields! { "v": 10 });
    let large_truncate = Transaction::new("c", 501).truncate("t");
    let mut import = store.import("rows").unwrap();
    import.add(&late_put).unwrap();

    triggers.add_scans.store(true, Ordering::SeqCst);
    let calls: [Box<dyn FnOnce() -> applyonce::Result<()>>; 3] = [
        Box::new(|| store.apply(&late_put).map(drop)),
        Box::new(|| store.apply(&large_truncate).map(drop)),
        Box::new(|| import.finish(&Receipts::default())),
    ];
    let results = calls.map(|call| std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)));
    triggers.add_scans.store(false, Ordering::SeqCst);

    apply_new(&store, &[Transaction::new("d", 1)]);
    store.close().unwrap();
    let store = builder.open().unwrap();
    assert_eq!(store.view().digest().unwrap(), digest);
    assert!(results.iter().all(|result| matches!(result, Ok(Err(_)))));
    apply_new(&store, &[late_put]);
    assert_eq!(get_integer(store.get("t", "counter"), "v"), Some(11));
}

/// The engine's write is the commit point of a large truncate, and the store retries it.
fn a_panic_in_the_write_of_a_large_truncate_is_an_unknown_outcome(engine: Engine) {
    let directory = create_temp_directory();
    let (builder, triggers) = create_builder(engine, directory.path());
    let store = builder.manual_maintenance().open().unwrap();
    apply_new(&store, &puts(1..100));
    store.checkpoint().unwrap();

    let truncate = Transaction::new("b", 500).truncate("t");
    triggers.next_write.store(true, Ordering::SeqCst);
    assert_fails!(store.apply(&truncate), Error::OutcomeUnknown { .. });

    assert!(store.apply(&truncate).unwrap().is_duplicate());
    assert_eq!(store.view().scan("t").count(), 0);
}

fn maintenance_continues_after_a_panic(engine: Engine) {
    let directory = create_temp_directory();
    let (builder, triggers) = create_builder(engine, directory.path());
    let store = builder.purge_delay(Duration::ZERO).open().unwrap();
    apply_new(&store, &[add("a", 1, "counter", 1)]);
    store.checkpoint().unwrap();
    triggers.next_add_scan.store(true, Ordering::SeqCst);
    store.advance_horizon(Version(1)).unwrap();
    wait_until("collection panics", || !triggers.next_add_scan.load(Ordering::SeqCst));

    apply_new(&store, &[forget("a", 2, "k")]);
    wait_until("the forget is purged", || store.status().unwrap().pending_forgets == 0);
}
