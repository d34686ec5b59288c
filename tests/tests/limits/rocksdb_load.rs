//! A long load leaves RocksDB with few overlapping tables and few open files.

use std::fs;
use std::path::Path;

use applyonce::RocksDb;
use applyonce::engine::Driver;

use crate::child::run_in_child;
use crate::{MIB, create_batch, generate_bytes};

fn count_tables(directory: &Path) -> usize {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "sst")).count()
}

#[test]
fn writes_wait_for_a_slow_compaction() {
    let directory = applyonce_tests::create_temp_directory();
    let mut options = RocksDb::recommended_options(MIB);
    options.set_level_zero_slowdown_writes_trigger(6);
    options.set_ratelimiter(200 << 10, 100_000, 10);
    let mut engine = RocksDb::with_options(options).open(directory.path()).unwrap();
    for seed in 0..40 {
        engine.write(&create_batch(b"k", &generate_bytes(seed, 100 << 10))).unwrap();
        // Level 0, a table on each lower level, and one compaction's inputs awaiting deletion.
        let table_count = count_tables(directory.path());
        assert!(table_count <= 6 + 6 + 8, "{table_count} tables after batch {seed}");
    }
    assert!(engine.snapshot().unwrap().get(b"k").unwrap() == Some(generate_bytes(39, 100 << 10)));
}

#[test]
fn more_tables_than_file_descriptors_can_be_written_and_read() {
    run_in_child("ulimit -n 128", |directory| {
        let keys = Vec::from_iter((0..200_u32).map(u32::to_be_bytes));
        let mut engine = RocksDb::default().open(directory).unwrap();
        for key in &keys {
            engine.write(&create_batch(key, key)).unwrap();
        }
        drop(engine);
        assert!(count_tables(directory) > 128);
        for open in [RocksDb::open, RocksDb::open_read_only] {
            let snapshot = open(&RocksDb::default(), directory).unwrap().snapshot().unwrap();
            for key in &keys {
                assert_eq!(snapshot.get(key).unwrap().unwrap(), key);
            }
        }
    });
}
