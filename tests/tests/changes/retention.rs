//! Retention of the feed's entries.

use applyonce::changes::ChangeStatus;
use applyonce::{Error, Retention, Store, TableOptions};
use applyonce_tests::transactions::puts;
use applyonce_tests::{
    ChangeCopy, Engine, TestStore, apply_new, assert_fails, on_each_engine, wait_until,
};

use crate::configure;

on_each_engine!(
    maintenance_prunes_to_the_retention_size,
    a_cursor_holds_entries_up_to_the_cap,
    disabling_capture_frees_every_entry,
);

const RETENTION: Retention = Retention { bytes: 10_000, cap_bytes: 100_000 };

fn open(engine: Engine) -> TestStore {
    engine.open_with(|builder| configure(builder).retention(RETENTION))
}

fn get_status(store: &Store) -> ChangeStatus {
    store.status().unwrap().changes.unwrap()
}

fn maintenance_prunes_to_the_retention_size(engine: Engine) {
    let mut store = engine.open_with(|builder| {
        builder.table("t", TableOptions::new().capture_changes()).retention(RETENTION)
    });
    let mut feed = store.changes().subscribe().unwrap();
    // More entries than one step deletes.
    apply_new(&store, &puts(1..20_000));
    wait_until("the entries are pruned", || get_status(&store).retained_bytes <= RETENTION.bytes);
    assert!(get_status(&store).retained_bytes > RETENTION.bytes - 200);
    assert_fails!(feed.recv(), Error::ChangesUnavailable { .. });

    store.crash();
    let retained = store.changes().read_retained().unwrap();
    assert_eq!(retained.position(), get_status(&store).first_position);
    let retained_count = retained.map(Result::unwrap).count() as u64;
    let verification = store.verify().unwrap();
    assert_eq!(verification.problems, []);
    assert!(verification.rows < 20_000 + retained_count + 20, "pruned rows are left");
}

fn a_cursor_holds_entries_up_to_the_cap(engine: Engine) {
    let store = open(engine);
    apply_new(&store, &puts(1..300));
    let mut copy = ChangeCopy::new(&store);
    store.save_change_cursor("slow", copy.position()).unwrap();
    apply_new(&store, &puts(300..900));
    store.maintain().unwrap();
    let status = get_status(&store);
    assert_eq!(status.cursors, [("slow".into(), copy.position())]);
    assert_eq!(status.first_position, copy.position());
    assert!(status.retained_bytes > RETENTION.bytes);
    copy.assert_matches(&store);

    apply_new(&store, &puts(900..4000));
    store.maintain().unwrap();
    assert!(get_status(&store).retained_bytes <= RETENTION.bytes);
    assert_fails!(store.changes().resume_cursor("slow"), Error::ChangesUnavailable { .. });
}

fn disabling_capture_frees_every_entry(engine: Engine) {
    let store = open(engine);
    apply_new(&store, &puts(1..50));
    store.set_table_options("t", TableOptions::new()).unwrap();
    store.maintain().unwrap();
    assert_eq!(get_status(&store).retained_bytes, 0);
    assert_eq!(store.verify().unwrap().problems, []);
}
