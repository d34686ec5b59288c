//! A log position is never reinterpreted: it is valid for the same changes, or it is rejected.

use applyonce::{Error, Markers, Position};
use applyonce_tests::{Engine, apply_new, assert_fails, create_temp_directory, on_each_engine};

use crate::*;

on_each_engine!(
    a_position_from_before_a_restore_is_rejected,
    a_position_from_an_earlier_restore_of_the_same_backup_is_rejected,
    a_position_from_a_wiped_store_is_rejected_after_an_install,
    a_position_from_a_replaced_directory_is_rejected_after_note_restore,
    a_position_from_before_a_rebase_is_rejected_for_one_table_too,
    a_position_from_before_a_copy_was_put_back_is_rejected,
    a_position_beyond_the_end_is_rejected,
    a_cursor_saved_at_a_rejected_position_stays_rejected,
    a_backup_after_an_install_restores_its_cursors,
);

/// Asserts that `position` is rejected, also after the log has grown by 50 entries.
#[track_caller]
fn assert_rejected(store: &Store, position: Position) {
    assert_fails!(drain_feed(store.read_log_from(position)), Error::NeedsSnapshot { .. });
    let start = store.subscribe().position();
    let later: Vec<_> = (1..=50).map(|log_key| put("later", log_key, "k", 1)).collect();
    let first_outcome = store.apply(&later[0]).unwrap();
    apply_new(store, &later[1..]);

    let error =
        assert_fails!(drain_feed(store.read_log_from(position)), Error::NeedsSnapshot { .. });
    let status = store.status().unwrap();
    assert!(matches!(error, Error::NeedsSnapshot { first } if first == status.complete_from));

    // Every way to get a position agrees.
    assert_eq!(drain_feed(store.read_log_from(start)).unwrap(), later);
    assert_eq!(store.read_log_from(start).next().unwrap().unwrap().position, start);
    assert!(
        matches!(first_outcome, applyonce::Outcome::Applied(commit) if commit.position == start)
    );
    assert_eq!(store.view().position().unwrap(), Position(start.0 + 49));
    assert_eq!(status.last_position, Position(start.0 + 49));
    assert_eq!(store.read_log().last().unwrap().unwrap().position, status.last_position);
    assert!(status.last_position.0 < 1 << 53);
}

fn a_position_from_before_a_restore_is_rejected(engine: Engine) {
    let store = engine.open();
    assert_eq!(store.subscribe().position(), Position(1));
    apply_new(&store, &puts(1..=3));
    let bytes = take_backup(&store);
    apply_new(&store, &puts(4..=8));
    let position = store.subscribe().position();

    let directory = create_temp_directory();
    drop(engine.builder(directory.path()).restore(bytes.as_slice(), Markers::Waived).unwrap());
    let restored = engine.builder(directory.path()).open().unwrap();
    assert_rejected(&restored, position);
    assert_fails!(drain_feed(restored.read_log_from(Position(1))), Error::NeedsSnapshot { .. });
    let complete_from = restored.status().unwrap().complete_from;
    assert_eq!(drain_feed(restored.read_log_from(complete_from)).unwrap()[..3], puts(1..=3));
}

fn a_position_from_an_earlier_restore_of_the_same_backup_is_rejected(engine: Engine) {
    let bytes = take_backup(&engine.open());
    let directory = create_temp_directory();
    let restore = |name| {
        let builder = engine.builder(&directory.path().join(name)).clock(|| 1 << 50);
        builder.restore(bytes.as_slice(), Markers::Waived).unwrap()
    };
    let first = restore("first");
    apply_new(&first, &puts(1..=8));
    assert_rejected(&restore("second"), first.subscribe().position());
}

fn a_position_from_a_wiped_store_is_rejected_after_an_install(engine: Engine) {
    let wiped = engine.open();
    apply_new(&wiped, &puts(1..=20));
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        let mut seeded = engine.open();
        seeded.install(take_snapshot(&wiped).as_slice(), mode).unwrap();
        if mode == InstallMode::Replace {
            seeded.crash();
        }
        assert_rejected(&seeded, wiped.subscribe().position());
    }
}

fn a_position_from_a_replaced_directory_is_rejected_after_note_restore(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &puts(1..=3));
    store.save_cursor("audit", Position(3)).unwrap();
    let mut older = store.copy();
    apply_new(&store, &puts(4..=8));

    older.reopen();
    let feed = older.read_log_from(Position(2));
    older.note_restore().unwrap();
    assert_eq!(drain_feed(feed).unwrap(), puts(2..=3));
    older.crash();
    assert_eq!(drain_feed(older.resume_cursor("audit").unwrap().unwrap()).unwrap(), puts([3]));
    assert_rejected(&older, store.subscribe().position());
}

fn a_position_from_before_a_copy_was_put_back_is_rejected(engine: Engine) {
    for restore_script in ["rm -r store; mv copy store", "rm -r store/*; cp -a copy/. store"] {
        let directory = create_temp_directory();
        let run_script = |script| {
            let mut command = std::process::Command::new("sh");
            assert!(
                command.args(["-ec", script]).current_dir(&directory).status().unwrap().success()
            );
        };
        let open_store = |name| engine.builder(&directory.path().join(name)).open().unwrap();
        let store = open_store("moved");
        apply_new(&store, &puts(1..=3));
        store.save_cursor("audit", Position(3)).unwrap();
        store.close().unwrap();
        run_script("mv moved store");
        open_store("store").close().unwrap();
        run_script("cp -a store copy");

        let store = open_store("store");
        assert_eq!(drain_feed(store.read_log_from(Position(2))).unwrap(), puts(2..=3));
        apply_new(&store, &puts(4..=8));
        let position = store.subscribe().position();
        store.close().unwrap();
        run_script(restore_script);

        let store = open_store("store");
        assert_eq!(drain_feed(store.resume_cursor("audit").unwrap().unwrap()).unwrap(), puts([3]));
        assert_rejected(&store, position);
        let position = store.subscribe().position();
        store.close().unwrap();
        assert_eq!(drain_feed(open_store("store").read_log_from(position)).unwrap(), []);
    }
}

fn a_position_beyond_the_end_is_rejected(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &puts(1..=3));
    assert_eq!(drain_feed(store.read_log_from(Position(4))).unwrap(), []);
    assert_fails!(store.save_cursor("audit", Position(5)), Error::NeedsSnapshot { .. });
    assert_fails!(drain_feed(store.read_log_from(Position(u64::MAX))), Error::NeedsSnapshot { .. });

    let feed = store.read_log_from(Position(5));
    apply_new(&store, &puts(4..=9));
    assert_eq!(feed.position(), Position(5));
    assert_fails!(drain_feed(feed), Error::NeedsSnapshot { .. });
}

fn a_cursor_saved_at_a_rejected_position_stays_rejected(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &puts(1..=3));
    let directory = create_temp_directory();
    let builder = engine.builder(directory.path());
    let restored = builder.restore(take_backup(&store).as_slice(), Markers::Waived).unwrap();
    restored.save_cursor("audit", Position(2)).unwrap();
    let feed = restored.resume_cursor("audit").unwrap().unwrap();
    assert_fails!(drain_feed(feed), Error::NeedsSnapshot { .. });
}

fn a_backup_after_an_install_restores_its_cursors(engine: Engine) {
    let peer = engine.open();
    let store = engine.open();
    apply_new(&store, &puts([1]));
    store.save_cursor("before", Position(1)).unwrap();
    merge_snapshot(&peer, &store);
    let after_install = store.subscribe().position();
    store.save_cursor("after", after_install).unwrap();
    apply_new(&store, &puts([2]));

    let directory = create_temp_directory();
    let builder = engine.builder(directory.path());
    let restored = builder.restore(take_backup(&store).as_slice(), Markers::Waived).unwrap();
    let resume = |name| drain_feed(restored.resume_cursor(name).unwrap().unwrap());
    assert_eq!(resume("after").unwrap(), puts([2]));
    assert_fails!(resume("before"), Error::NeedsSnapshot { .. });
    assert_eq!(drain_feed(restored.read_log()).unwrap(), puts(1..=2));
    assert_rejected(&restored, after_install);
}

/// A feed of one table may start below `complete_from`, if only other tables were imported.
fn a_position_from_before_a_rebase_is_rejected_for_one_table_too(engine: Engine) {
    // More entries than there are microseconds between the two rebases.
    const ENTRY_COUNT: u64 = 50_000;
    let store = engine.open();
    let transactions = (1..=ENTRY_COUNT).map(|log_key| Transaction::new("a", log_key));
    apply_new(&store, &Vec::from_iter(transactions));
    let mut import = store.import("rows").unwrap();
    import.add(&Transaction::new("old", 1).put("imported", "k", fields! {})).unwrap();
    import.finish(&Receipts::default()).unwrap();

    store.note_restore().unwrap();
    let position = store.subscribe().position();
    store.note_restore().unwrap();
    let feed = store.read_log_from(position).only_table("t");
    assert_fails!(drain_feed(feed), Error::NeedsSnapshot { .. });
}
