//! Both adapters meet the engine contract, with default and non-default options.

use applyonce_engine::{Lmdb, conformance_suite};

mod lmdb {
    use super::*;
    conformance_suite!(Lmdb::default());
}

mod lmdb_with_a_tiny_map {
    use super::*;
    conformance_suite!(Lmdb::default().initial_map_bytes(1).read_ahead(false));
}

#[cfg(feature = "rocksdb")]
mod rocksdb {
    super::conformance_suite!(applyonce_engine::RocksDb::default());
}

#[cfg(feature = "rocksdb")]
mod rocksdb_with_a_prefix_extractor {
    use applyonce_engine::{RocksDb, rocksdb::SliceTransform};

    super::conformance_suite!({
        let mut options = RocksDb::recommended_options(1 << 20);
        options.set_prefix_extractor(SliceTransform::create_fixed_prefix(1));
        RocksDb::with_options(options)
    });
}
