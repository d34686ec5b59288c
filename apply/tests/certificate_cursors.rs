//! A certificate lists the cursors that have not passed the key's last forget.

use applyonce::{Builder, InstallMode, Position, Store, Transaction, fields};

fn for_each_engine(test: impl Fn(Builder)) {
    let engine_setters: &[fn(Builder) -> Builder] = &[
        #[cfg(feature = "lmdb")]
        |builder| builder.engine(applyonce::Lmdb::default()),
        #[cfg(feature = "rocksdb")]
        |builder| builder.engine(applyonce::RocksDb::default()),
    ];
    for set_engine in engine_setters {
        let directory = tempfile::tempdir().unwrap();
        test(set_engine(Store::builder(&directory)).manual_maintenance());
    }
}

fn list_cursors(store: &Store, key: &str) -> Vec<String> {
    store.view().certificate("t", key).unwrap().unwrap().lagging_cursors
}

fn commit_forget(store: &Store, key: &str) -> Position {
    let committed = store.write(|tx| tx.forget("t", key, "request", "gdpr_art17")).unwrap();
    committed.commit.unwrap().position
}

#[test]
fn a_cursor_is_listed_until_it_passes_the_last_forget_of_the_key() {
    for_each_engine(|builder| {
        let store = builder.clone().open().unwrap();
        store.write(|tx| tx.put("t", "a", fields! { "v": 1 })).unwrap();
        let first_forget = commit_forget(&store, "a");
        let second_forget = commit_forget(&store, "b");
        store.save_cursor("at", first_forget).unwrap();
        store.save_cursor("past", first_forget.next()).unwrap();
        store.purge().unwrap();
        store.close().unwrap();

        let store = builder.open().unwrap();
        assert_eq!(list_cursors(&store, "a"), ["at"]);
        assert_eq!(list_cursors(&store, "b"), ["at", "past"]);
        let text = store.view().certificate("t", "a").unwrap().unwrap().to_string();
        assert!(text.contains("NOT erased:\n  - \"at\"\n"), "{text}");

        store.save_cursor("at", second_forget.next()).unwrap();
        store.remove_cursor("past").unwrap();
        assert_eq!(list_cursors(&store, "a"), [""; 0]);
        assert_eq!(list_cursors(&store, "b"), [""; 0]);

        commit_forget(&store, "a");
        assert_eq!(list_cursors(&store, "a"), ["at"]);
    });
}

#[test]
fn a_cursor_from_before_an_install_is_listed_for_the_markers_of_the_snapshot() {
    let peer_directory = tempfile::tempdir().unwrap();
    for_each_engine(|builder| {
        let store = builder.open().unwrap();
        store.apply(Transaction::new("x", 1).put("t", "a", fields! { "v": 1 })).unwrap();
        store.save_cursor("reader", store.subscribe().position()).unwrap();

        let mut snapshot = Vec::new();
        let peer = Store::builder(&peer_directory).node("peer").open().unwrap();
        commit_forget(&peer, "a");
        peer.snapshot("seed", &mut snapshot).unwrap();
        store.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
        assert_eq!(list_cursors(&store, "a"), ["reader"]);

        store.save_cursor("reader", store.subscribe().position()).unwrap();
        assert_eq!(list_cursors(&store, "a"), [""; 0]);
    });
}
