//! A put reads the record that it replaces only if a hook or index needs it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use applyonce::engine::{self, Batch, Direction, Driver, KeyRange, Snapshot, VisitRow};
use applyonce::index::Index;
use applyonce::{Hook, Lmdb, Transaction, fields};
use applyonce_tests::{Engine, apply_new, on_each_engine};

on_each_engine!(only_observed_tables_read_their_old_rows);

/// A driver, engine or snapshot that counts the point reads of record rows.
struct Counting<T> {
    inner: T,
    read_count: Arc<AtomicUsize>,
}

impl<T> Counting<T> {
    fn wrap<U>(&self, inner: U) -> Box<Counting<U>> {
        Box::new(Counting { inner, read_count: Arc::clone(&self.read_count) })
    }
}

impl Driver for Counting<Box<dyn Driver>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn open(&self, directory: &Path) -> engine::Result<Box<dyn engine::Engine>> {
        Ok(self.wrap(self.inner.open(directory)?))
    }
}

impl engine::Engine for Counting<Box<dyn engine::Engine>> {
    fn write(&mut self, batch: &dyn Batch) -> engine::Result<()> {
        self.inner.write(batch)
    }

    fn snapshot(&self) -> engine::Result<Box<dyn Snapshot>> {
        Ok(self.wrap(self.inner.snapshot()?))
    }
}

impl Snapshot for Counting<Box<dyn Snapshot>> {
    fn get(&self, key: &[u8]) -> engine::Result<Option<Vec<u8>>> {
        self.read_count.fetch_add(key.starts_with(b"r").into(), Ordering::Relaxed);
        self.inner.get(key)
    }

    fn scan(
        &self,
        range: &KeyRange,
        direction: Direction,
        visit: &mut VisitRow,
    ) -> engine::Result<()> {
        self.inner.scan(range, direction, visit)
    }
}

fn only_observed_tables_read_their_old_rows(engine: Engine) {
    let read_count = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&read_count);
    let node = engine.open_with(move |builder| {
        let inner: Box<dyn Driver> = match engine {
            Engine::Lmdb => Box::new(Lmdb::default()),
            #[cfg(feature = "rocksdb")]
            Engine::RocksDb => Box::new(applyonce::RocksDb::default()),
        };
        builder.engine(Counting { inner, read_count: Arc::clone(&counter) }).manual_maintenance()
    });
    let mut log_key = 0;
    let mut count_reads = |table: &str| {
        log_key += 1;
        let put = Transaction::new("a", log_key).put(table, log_key.to_string(), fields! {});
        apply_new(&node, &[put]);
        read_count.swap(0, Ordering::Relaxed)
    };
    let tables = ["hooked", "indexed", "hook", "indexed2"];
    node.add_hook(Hook::new("h", 1, |_, _| Ok(())).tables(["hooked"])).unwrap();
    node.create_index(Index::new("i", "indexed", ["v"])).unwrap();
    assert_eq!(tables.map(&mut count_reads), [1, 1, 0, 0]);
    node.retire_hook("h").unwrap();
    node.drop_index("i").unwrap();
    assert_eq!(tables.map(&mut count_reads), [0; 4]);
}
