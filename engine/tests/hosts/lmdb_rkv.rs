//! A host that also links `lmdb-rkv`, whose C symbols clash with those of `heed`.
//! `scripts/check-install lmdb_rkv` builds and runs it outside the workspace.

use std::error::Error;
use std::fs;
use std::path::Path;

use applyonce::{Store, Transaction, fields};
use lmdb::{Environment, Transaction as _, WriteFlags};

fn main() -> Result<(), Box<dyn Error>> {
    fs::create_dir("host")?;
    let environment = Environment::new().open(Path::new("host"))?;
    let database = environment.open_db(None)?;
    let mut txn = environment.begin_rw_txn()?;
    txn.put(database, b"key", b"value", WriteFlags::empty())?;
    let long_put = txn.put(database, &[b'k'; 600], b"value", WriteFlags::empty());
    txn.commit()?;

    let keys = ["k".repeat(600), "k".repeat(1024)];
    let store = Store::builder("store").open()?;
    for (log_key, key) in (1..).zip(&keys) {
        // The value is large enough to make the adapter spill LMDB's dirty pages.
        let fields = fields! { "n": 7, "padding": &vec![0_u8; 5 << 20][..] };
        store.apply(Transaction::new("a", log_key).put("t", key, fields))?;
        store.checkpoint()?;
    }
    store.close()?;
    let store = Store::builder("store").open()?;
    for key in &keys {
        assert_eq!(store.get("t", key)?.field("n").and_then(|value| value.as_int()), Some(7));
    }
    assert_eq!(long_put, Err(lmdb::Error::BadValSize), "the host's LMDB has changed");
    Ok(())
}
