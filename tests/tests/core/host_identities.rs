//! Local writes with an identity or an error type of the host's.

use applyonce::{AbortError, Committed, Error, Invalid, LogKey, Store, Transaction, fields};
use applyonce_tests::{
    Engine, apply_duplicates, assert_fails, assert_no_change, block_on, get_integer,
    on_each_engine, read_transactions,
};

use crate::put;

on_each_engine!(
    a_replayed_host_log_takes_effect_once,
    a_write_with_a_host_identity_is_still_local,
    the_host_gets_its_own_error_back,
);

fn increment(store: &Store, log_key: u64, prev: Option<u64>) -> Committed<bool> {
    let committed = store.write(|tx| {
        let is_new = tx.set_identity("wal", log_key, prev)?;
        tx.add("t", "k", "v", 1)?;
        Ok(is_new)
    });
    committed.unwrap()
}

fn a_replayed_host_log_takes_effect_once(engine: Engine) {
    let mut store = engine.open();
    let first_own = store.write(|tx| tx.delete("t", "other")).unwrap().identity.unwrap();
    let first = increment(&store, 10, Some(0));
    assert!(first.value && !first.is_duplicate());
    assert_eq!(first.identity.unwrap(), Transaction::new("wal", 10).identity());
    increment(&store, 25, Some(10));
    store.write(|tx| tx.set_identity("wal", 30, Some(25))).unwrap();
    let second_own = store.write(|tx| tx.delete("t", "other")).unwrap().identity.unwrap();
    assert_eq!(second_own.log_key, first_own.log_key.next());

    store.crash();
    for (log_key, prev) in [(10, 0), (25, 10), (30, 25)] {
        let replayed = assert_no_change(&store, || increment(&store, log_key, Some(prev)));
        assert!(!replayed.value && replayed.is_duplicate());
    }
    assert_eq!(get_integer(store.get("t", "k"), "v"), Some(2));
    let receipts = store.view().receipts().unwrap();
    let intervals = Vec::from_iter(receipts.iter().filter(|(origin, _)| ***origin == *"wal"));
    assert_eq!(intervals, [(&"wal".into(), LogKey(1)..=LogKey(30))]);
    apply_duplicates(&store, &read_transactions(&store));

    let unused = store.write(|tx| tx.set_identity("wal", 20, None));
    assert_fails!(unused, Error::IdentityConflict { .. });
    let zero = store.write(|tx| tx.set_identity("wal", 0, None));
    assert_fails!(zero, Error::Invalid(Invalid::ZeroLogKey));
    let mut source = store.source("ordered").unwrap();
    let in_source = source.submit_with(1, |tx| tx.set_identity("wal", 40, None).map(drop));
    assert_fails!(in_source, Error::IdentityFixed);
}

fn a_write_with_a_host_identity_is_still_local(engine: Engine) {
    let store = engine.open_with(|builder| {
        builder.hook("veto", 1, |change, _| match change.new.table() {
            "closed" if change.is_local() => Err("closed".into()),
            _ => Ok(()),
        })
    });
    store.apply(put("z", 1000, "k", 1)).unwrap();
    // The origin sorts below the node's, so a stale preview would outrank the later write.
    let committed = store.write(|tx| {
        tx.put("t", "k", fields! { "v": 2 })?;
        assert_eq!(get_integer(tx.get("t", "k"), "v"), Some(2));
        tx.set_identity("a", 1, None)?;
        tx.add("t", "k", "v", 1)?;
        Ok(get_integer(tx.get("t", "k"), "v"))
    });
    assert_eq!(committed.unwrap().value, Some(3));
    assert_eq!(get_integer(store.get("t", "k"), "v"), Some(3));

    let vetoed = store.write(|tx| {
        tx.set_identity("a", 2, None)?;
        tx.put("closed", "k", fields! {})
    });
    assert_fails!(vetoed, Error::Hook { is_veto: true, .. });
    assert!(!store.view().receipts().unwrap().contains("a", LogKey(2)));
}

#[derive(Debug, thiserror::Error)]
enum ShopError {
    #[error("sold out")]
    SoldOut,
    #[error(transparent)]
    Store(#[from] Error),
}

impl AbortError for ShopError {}

fn check_stock() -> Result<(), ShopError> {
    Err(ShopError::SoldOut)
}

fn the_host_gets_its_own_error_back(engine: Engine) {
    let store = engine.open();
    let aborted = assert_no_change(&store, || {
        store.write(|tx| {
            tx.add("t", "k", "v", 1)?;
            check_stock()?;
            Ok(())
        })
    });
    assert!(matches!(aborted.unwrap_err().downcast_ref(), Some(ShopError::SoldOut)));

    let sell = |tx: &mut applyonce::Draft| {
        tx.add("t", "k", "v", 1)?;
        check_stock()
    };
    assert_fails!(assert_no_change(&store, || store.try_write(sell)), ShopError::SoldOut);
    assert_fails!(block_on(store.try_submit_write(sell)), ShopError::SoldOut);
    let invalid = store.try_write(|tx| Ok::<_, ShopError>(tx.delete("", "k")?));
    assert_fails!(invalid, ShopError::Store(Error::Invalid(_)));
}
