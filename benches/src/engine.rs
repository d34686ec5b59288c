//! Selects engines, and configures stores on them.

use std::path::Path;

use applyonce::Builder;

use crate::Engine;

/// Returns the engines that this program's arguments name, or all if they name none.
pub fn select_engines() -> Vec<Engine> {
    crate::select_by_arguments(Engine::ALL, |engine| engine.name())
}

/// Configures a store with default settings and, on RocksDB, a block cache of `cache_bytes`.
#[cfg_attr(not(feature = "rocksdb"), expect(unused_variables))]
pub fn configure_store(engine: Engine, directory: &Path, cache_bytes: usize) -> Builder {
    let builder = engine.builder(directory);
    #[cfg(feature = "rocksdb")]
    if engine == Engine::RocksDb {
        let options = applyonce::RocksDb::recommended_options(cache_bytes);
        return builder.engine(applyonce::RocksDb::with_options(options));
    }
    builder
}
