//! Backup and restore.

use applyonce::{Error, Markers};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, create_temp_directory, index,
    on_each_engine, read_transactions,
};

use crate::*;

on_each_engine!(
    a_restore_on_another_engine_keeps_records_log_cursors_and_hook_rows,
    a_backup_taken_during_commits_is_consistent,
    what_was_forgotten_since_comes_back_only_with_a_waiver,
    a_restore_refuses_an_occupied_directory,
    a_backup_survives_the_view_lifetime_unless_it_stalls,
    a_failed_stream_is_named_in_the_error,
    a_refused_restore_can_be_retried_in_the_same_directory,
);

fn a_restore_on_another_engine_keeps_records_log_cursors_and_hook_rows(engine: Engine) {
    let store =
        engine.open_with(|builder| index::install(set_short_retention(builder)).node("north"));
    apply_new(&store, &puts(1..=100));
    store.save_cursor("audit", store.subscribe().position()).unwrap();
    apply_new(&store, &puts(101..=150));
    collect_up_to(&store, 120);

    let directory = create_temp_directory();
    let builder = get_other_engine(engine).builder(directory.path());
    let restored =
        builder.clone().restore(take_backup(&store).as_slice(), Markers::Waived).unwrap();
    assert_eq!((restored.node(), get_horizon(&restored)), ("north", Some(120)));
    assert_eq!(
        (compute_digest(&restored), read_transactions(&restored)),
        (compute_digest(&store), read_transactions(&store))
    );
    assert_eq!(
        drain_feed(restored.resume_cursor("audit").unwrap().unwrap()).unwrap(),
        puts(101..=150)
    );
    assert_eq!(restored.history("t", b"000150").unwrap().count(), 1);
    index::assert_matches_records(&restored);

    drop(restored);
    let restored = index::install(builder).open().unwrap();
    apply_duplicates(&restored, &puts(1..=150));
    assert_fails!(restored.apply(put("a", 150, "k", 0)), Error::IdentityConflict { .. });
    apply_new(&restored, &puts([151]));
}

fn a_backup_taken_during_commits_is_consistent(engine: Engine) {
    let store = engine.open_with(set_tiny_sizes);
    let bytes = std::thread::scope(|scope| {
        scope.spawn(|| (1..=500).for_each(|key| apply_new(&store, &[add("a", key, "k", 1)])));
        wait_until("the first add is committed", || get_value(&store, "k").is_some());
        take_backup(&store)
    });
    let directory = create_temp_directory();
    let restored = Store::builder(&directory).restore(bytes.as_slice(), Markers::Waived).unwrap();
    let count = read_transactions(&restored).len();
    assert_eq!(get_value(&restored, "k"), Some(count as i64));
    assert_eq!(get_receipts(&restored), build_receipts("a", count as u64));
}

fn what_was_forgotten_since_comes_back_only_with_a_waiver(engine: Engine) {
    let store = engine.open_with(index::install);
    apply_new(&store, &[put("a", 1, "k", 1), add("a", 2, "k", 1), put("a", 3, "kept", 3)]);
    let bytes = take_backup(&store);
    apply_new(&store, &[forget("a", 4, "k"), forget("a", 5, "never written")]);
    let mut markers = Vec::new();
    store.export_markers(&mut markers).unwrap();

    let directory = create_temp_directory();
    let restore = |name, markers| {
        let builder = index::install(engine.builder(&directory.path().join(name)));
        builder.restore(bytes.as_slice(), markers).unwrap()
    };
    let mut markers = markers.as_slice();
    let restored = restore("current", Markers::From(&mut markers));
    assert_eq!(
        (get_state(&restored, "k"), compute_digest(&restored)),
        (State::Forgotten, compute_digest(&store))
    );
    assert_eq!(read_transactions(&restored), read_transactions(&store)[..3]);
    index::assert_matches_records(&restored);
    assert_eq!(get_value(&restore("waived", Markers::Waived), "k"), Some(2));
}

fn a_restore_refuses_an_occupied_directory(engine: Engine) {
    let mut store = engine.open();
    let bytes = take_backup(&engine.open());
    apply_new(&store, &puts([1]));
    let restore = |builder: Builder| builder.restore(bytes.as_slice(), Markers::Waived);
    assert_fails!(restore(store.builder()), Error::InUse(_));
    store.close_store();
    assert_fails!(restore(store.builder()), Error::AlreadyAStore(_));
    store.reopen();
    assert_eq!(get_value(&store, "000001"), Some(1));

    let directory = create_temp_directory();
    std::fs::create_dir(directory.path().join("log")).unwrap();
    assert_fails!(restore(engine.builder(directory.path())), Error::NotAStore { .. });
    assert!(directory.path().join("log").exists());
}

fn a_refused_restore_can_be_retried_in_the_same_directory(engine: Engine) {
    let store = engine.open();
    let directory = create_temp_directory();
    apply_new(&store, &puts(1..=10));
    let bytes = take_backup(&store);
    let restore = |bytes: &[u8], markers| engine.builder(directory.path()).restore(bytes, markers);
    let mut no_markers = std::io::empty();
    assert_fails!(restore(&take_snapshot(&store), Markers::Waived), Error::BadStream(_));
    assert_fails!(restore(&bytes[..bytes.len() - 1], Markers::Waived), Error::BadStream(_));
    assert_fails!(restore(&bytes, Markers::From(&mut no_markers)), Error::BadStream(_));
    assert_eq!(compute_digest(&restore(&bytes, Markers::Waived).unwrap()), compute_digest(&store));
}

fn a_failed_stream_is_named_in_the_error(engine: Engine) {
    let store = engine.open();
    let error = store.backup("test", [0; 4].as_mut_slice()).unwrap_err();
    assert!(error.to_string().contains("write the backup"), "{error}");
    assert_eq!(find_io_cause(&error).kind(), std::io::ErrorKind::WriteZero);

    let directory = std::fs::File::open(store.path()).unwrap();
    let error = store.install(directory, InstallMode::Merge).unwrap_err();
    assert!(error.to_string().contains("read the snapshot"), "{error}");
    assert_eq!(find_io_cause(&error).kind(), std::io::ErrorKind::IsADirectory);
}

/// Calls a function at each write, with the number of earlier writes.
struct ObservedOutput<F>(usize, F);

impl<F: FnMut(usize)> std::io::Write for ObservedOutput<F> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        (self.1)(self.0);
        self.0 += 1;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn a_backup_survives_the_view_lifetime_unless_it_stalls(engine: Engine) {
    const LIFETIME: Duration = Duration::from_secs(1);
    let store = engine.open_with(|builder| builder.manual_maintenance().view_lifetime(LIFETIME));
    apply_new(&store, &puts([1]));
    let outdate_view_and_sleep = |log_key| {
        apply_new(&store, &puts([log_key]));
        store.checkpoint().unwrap();
        std::thread::sleep(LIFETIME);
    };

    let slow = |write_count| match write_count {
        0 => outdate_view_and_sleep(2),
        _ => store.maintain().unwrap(),
    };
    store.backup("slow", ObservedOutput(0, slow)).unwrap();

    let stalled = |write_count| {
        if write_count == 0 {
            outdate_view_and_sleep(3);
            store.maintain().unwrap();
        }
    };
    let result = store.backup("stalled", ObservedOutput(0, stalled));
    assert_fails!(result, Error::Engine(applyonce::engine::Error::ViewExpired));
}
