//! A store within the limits of its machine: I/O errors in the engine, address space, file
//! descriptors and memory. Each test runs in a child process, so that its limits are its own.
#![cfg(target_os = "linux")]

mod address_space;
mod child;
mod engine_errors;
mod memory;
#[cfg(feature = "rocksdb")]
mod rocksdb_load;
mod write_fault;

use std::collections::BTreeMap;

use applyonce::Lmdb;
use applyonce::engine::Driver;
use applyonce_tests::Engine;

const MIB: usize = 1 << 20;

fn create_driver(engine: Engine) -> Box<dyn Driver> {
    match engine {
        Engine::Lmdb => Box::new(Lmdb::default()),
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => Box::new(applyonce::RocksDb::default()),
    }
}

/// Bytes that do not compress. The seed determines them.
fn generate_bytes(seed: u64, byte_count: usize) -> Vec<u8> {
    // LZ4 looks back 64 KiB, so it cannot find a longer period.
    let mut period = vec![0; byte_count.min(128 << 10)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(byte_count.div_ceil(period.len()));
    bytes.truncate(byte_count);
    bytes
}

fn create_batch(key: &[u8], value: &[u8]) -> BTreeMap<Vec<u8>, Option<Vec<u8>>> {
    BTreeMap::from([(key.to_vec(), Some(value.to_vec()))])
}
