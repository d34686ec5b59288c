//! Log retention, and the cursors and backups that extend it.

use applyonce::{Error, Hold, Position};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, on_each_engine, read_records,
    read_transactions,
};

use crate::*;

on_each_engine!(
    the_log_is_pruned_to_its_size_and_nothing_else_is_lost,
    retention_is_bounded_by_default_and_remembered,
    a_cursor_is_durable_and_holds_the_log_until_it_moves_or_goes,
    a_running_backup_holds_the_log,
);

fn get_hold(store: &Store) -> Option<Hold> {
    store.status().unwrap().retention.held_by
}

fn the_log_is_pruned_to_its_size_and_nothing_else_is_lost(engine: Engine) {
    let mut store = engine.open_with(|builder| set_short_retention(builder).buffer_bytes(64 << 20));
    apply_new(&store, &puts(1..=300));
    assert_eq!(get_hold(&store), Some(Hold::Checkpoint));

    store.maintain().unwrap();
    store.crash();
    let retention = store.status().unwrap().retention;
    assert!((1000..=2000).contains(&retention.log_bytes) && retention.held_by.is_none());
    let files = std::fs::read_dir(store.path().join("log")).unwrap();
    let disk_bytes: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    // Each segment reserves 20 KiB for its header and its sector copies.
    let segment_count = store.log_files("log").len() as u64;
    assert!(segment_count <= 6 && disk_bytes < 6000 + segment_count * (20 << 10));
    assert!(puts(1..=300).ends_with(&read_transactions(&store)));
    assert_eq!(read_records(&store).len(), 300);
    apply_duplicates(&store, &puts(1..=300));
    assert_fails!(drain_feed(store.read_log_from(Position(1))), Error::NeedsSnapshot { .. });
}

fn retention_is_bounded_by_default_and_remembered(engine: Engine) {
    let mut store = engine.open();
    let setting = |store: &Store| store.status().unwrap().retention.setting;
    assert_eq!(setting(&store), Retention { bytes: 1 << 30, cap_bytes: 8 << 30 });
    store.reopen_with(|builder| builder.retention(Retention::EVERYTHING));
    store.reopen_with(|builder| builder);
    assert_eq!(setting(&store), Retention::EVERYTHING);
}

fn a_cursor_is_durable_and_holds_the_log_until_it_moves_or_goes(engine: Engine) {
    let mut store = engine.open_with(set_short_retention);
    store.save_cursor("audit", Position(0)).unwrap();
    apply_new(&store, &puts(1..=300));
    store.crash();
    store.maintain().unwrap();
    assert_eq!(get_hold(&store), Some(Hold::Cursor("audit".into())));

    let mut feed = store.resume_cursor("audit").unwrap().unwrap();
    assert_eq!(feed.nth(99).unwrap().unwrap().transaction, puts([100])[0]);
    store.save_cursor("audit", feed.position()).unwrap();
    store.maintain().unwrap();
    assert!(read_transactions(&store).len() < 250);
    assert_eq!(
        drain_feed(store.resume_cursor("audit").unwrap().unwrap()).unwrap(),
        puts(101..=300)
    );

    store.remove_cursor("audit").unwrap();
    store.maintain().unwrap();
    assert!(store.resume_cursor("audit").unwrap().is_none());
    assert!(store.status().unwrap().retention.log_bytes <= 2000);
}

fn a_running_backup_holds_the_log(engine: Engine) {
    struct HoldRecorder<'a>(&'a Store, Vec<Option<Hold>>);
    impl std::io::Write for HoldRecorder<'_> {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.maintain().unwrap();
            self.1.push(get_hold(self.0));
            Ok(bytes.len())
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let store = engine.open_with(set_short_retention);
    apply_new(&store, &puts(1..=300));
    let mut out = HoldRecorder(&store, Vec::new());
    store.backup("nightly", &mut out).unwrap();
    out.1.dedup();
    assert_eq!(out.1, [Some(Hold::Backup)]);
    store.maintain().unwrap();
    assert!(read_transactions(&store).len() < 100);
}
