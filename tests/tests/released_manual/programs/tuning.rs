use applyonce::{Durability, Lmdb, Result, Store, Versions};

fn open() -> Result<Store> {
    Store::builder("data")
        .engine(Lmdb::default().read_ahead(false))
        .durability(Durability::Deferred)
        .versions(Versions::Sequence) // versions are counters, so none is "ahead of the clock"
        .buffer_bytes(512 << 20) // fewer checkpoints, a longer recovery
        .open()
}
