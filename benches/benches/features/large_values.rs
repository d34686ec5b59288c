//! A counter's add and read beside a small value, and beside a large one.

use applyonce::index::Index;
use applyonce::{Store, TableOptions, fields};
use applyonce_benches::{Engine, configure_store, create_temp_directory};
use criterion::{BenchmarkId, Criterion};

use crate::CACHE_BYTES;

const VALUE_SIZES: [usize; 2] = [100, 32 << 20];

fn add_and_read(store: &Store) {
    store.write(|tx| tx.add("files", "k", "downloads", 1)).unwrap();
    assert!(store.get("files", "k").unwrap().field("downloads").is_some());
}

pub fn bench_counter(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("counter_beside_value");
    for &engine in Engine::ALL {
        for value_bytes in VALUE_SIZES {
            group.bench_function(BenchmarkId::new(engine.name(), value_bytes), |bencher| {
                let directory = create_temp_directory().unwrap();
                let store = configure_store(engine, directory.path(), CACHE_BYTES)
                    .table("files", TableOptions::new().capture_changes())
                    .index(Index::new("by downloads", "files", ["downloads"]))
                    .open()
                    .unwrap();
                let fields = fields! { "content": vec![7; value_bytes] };
                store.write(|tx| tx.put("files", "k", fields)).unwrap();
                bencher.iter(|| add_and_read(&store));
            });
        }
    }
    group.finish();
}
