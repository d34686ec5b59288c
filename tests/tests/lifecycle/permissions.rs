//! Stores that this process may not write to. On Linux credentials belong to a thread, so a test
//! that runs as root can act as another user.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use applyonce::{Error, Markers};
use applyonce_tests::{
    Engine, TestStore, apply_new, create_temp_directory, index, on_each_engine, read_transactions,
};
use rustix::process::{Uid, geteuid};

use crate::*;

on_each_engine!(
    a_write_protected_store_is_read_verified_and_backed_up,
    a_write_protected_store_that_was_killed_replays_its_log,
    a_write_protected_store_backs_up_a_truncate_that_its_log_lacks,
    a_write_protected_store_of_format_1_is_not_upgraded,
    root_cannot_change_another_users_store,
    a_certificate_lists_the_exports_of_a_write_protected_store,
    root_follows_no_link_to_record_an_export,
    a_write_protected_store_does_not_serve_the_rows_of_an_outdated_hook,
    an_unreadable_manifest_is_named_in_the_error,
);

const NOBODY: u32 = 65534;

const CHILD_VARIABLE: &str = "APPLYONCE_PERMISSIONS_CHILD";

/// Runs the calling test's `body` in a process of its own. RocksDB's background threads are shared
/// by the process, and keep the credentials of whichever thread starts them.
fn run_isolated(body: impl FnOnce()) {
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return body();
    }
    let test_name = std::thread::current().name().unwrap().to_owned();
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--exact", &test_name]).env(CHILD_VARIABLE, "1").output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}");
}

fn run_isolated_unprivileged(body: impl FnOnce() + Send) {
    run_isolated(|| run_unprivileged(body));
}

/// Runs `action` as a user to whom permissions apply.
fn run_unprivileged<T: Send>(action: impl FnOnce() -> T + Send) -> T {
    let run = || {
        if geteuid().is_root() {
            rustix::thread::set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        }
        action()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

/// `directory` and everything below it.
fn list_tree(directory: &Path) -> Vec<PathBuf> {
    let mut paths = vec![directory.to_owned()];
    for entry in fs::read_dir(directory).into_iter().flatten() {
        paths.extend(list_tree(&entry.unwrap().path()));
    }
    paths
}

/// The owner, modification time and contents of each file and directory.
fn read_tree(directory: &Path) -> BTreeMap<PathBuf, impl PartialEq + use<>> {
    let read = |path: PathBuf| {
        let metadata = fs::metadata(&path).unwrap();
        let state = (metadata.uid(), metadata.modified().unwrap(), fs::read(&path).ok());
        (path, state)
    };
    list_tree(directory).into_iter().map(read).collect()
}

/// Removes the write permissions of a tree until it is dropped.
struct WriteProtection<'a>(&'a Path);

impl<'a> WriteProtection<'a> {
    fn new(directory: &'a Path) -> Self {
        set_modes(directory, 0o500);
        Self(directory)
    }
}

impl Drop for WriteProtection<'_> {
    fn drop(&mut self) {
        set_modes(self.0, 0o700);
    }
}

fn set_modes(directory: &Path, mode: u32) {
    for path in list_tree(directory) {
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }
}

fn get_copies_file(store_directory: &Path) -> PathBuf {
    store_directory.with_added_extension("copies")
}

fn open_filled(engine: Engine) -> TestStore {
    let node = engine.open_with(|builder| index::install(builder).segment_bytes(512));
    apply_new(&node, &puts(1..=40));
    node.checkpoint().unwrap();
    apply_new(&node, &puts(41..=60));
    apply_new(&node, &[forget("a", 61, "000001")]);
    node
}

/// Asserts that the closed `node` equals `expected`, rejects writes with `reason`, and is
/// not modified.
fn assert_read_only(engine: Engine, node: &TestStore, expected: Digest, reason: &str) {
    let before = read_tree(node.path());
    let store = node.builder().open().unwrap();
    assert_eq!((compute_digest(&store), read_transactions(&store).len()), (expected, 61));
    assert_eq!(get_value(&store, "000060"), Some(60));
    index::assert_matches_records(&store);
    assert_eq!(store.verify().unwrap().problems, []);
    let backup = take_backup(&store);
    let snapshot = take_snapshot(&store);
    store.export_markers(std::io::sink()).unwrap();
    store.maintain().unwrap();

    let results = [
        store.apply(put("a", 62, "k", 1)).map(drop),
        store.write(|tx| tx.forget("t", "000002", "request-2", "gdpr_art17")).map(drop),
        store.save_cursor("audit", store.subscribe().position()),
        store.install(snapshot.as_slice(), InstallMode::Merge),
        store.purge().map(drop),
    ];
    for error in results.map(Result::unwrap_err) {
        let message = error.to_string();
        assert!(message.contains(node.path().to_str().unwrap()), "{message}");
        assert!(message.contains(reason) && !error.is_retryable(), "{message}");
    }
    assert!(store.status().unwrap().read_only.unwrap().contains(reason));
    store.close().unwrap();
    node.builder().plan_repair(|_| {}).unwrap().apply().unwrap();
    assert!(read_tree(node.path()) == before, "the store's files changed");
    fs::remove_file(get_copies_file(node.path())).unwrap();

    run_unprivileged(|| {
        let directory = create_temp_directory();
        let restored = engine.builder(directory.path()).restore(backup.as_slice(), Markers::Waived);
        let restored = restored.unwrap();
        assert_eq!((compute_digest(&restored), read_transactions(&restored).len()), (expected, 61));
    });
}

fn a_write_protected_store_is_read_verified_and_backed_up(engine: Engine) {
    run_isolated_unprivileged(|| {
        let mut node = open_filled(engine);
        let expected = compute_digest(&node);
        node.close_store();
        let _protection = WriteProtection::new(node.path());
        assert_read_only(engine, &node, expected, "is not writable");
    });
}

fn a_write_protected_store_that_was_killed_replays_its_log(engine: Engine) {
    run_isolated_unprivileged(|| {
        let node = open_filled(engine);
        let killed = node.copy();
        // What an interrupted purge and an interrupted truncate leave.
        fs::create_dir(killed.path().join("engine-2")).unwrap();
        fs::create_dir(killed.path().join("scratch")).unwrap();
        let _protection = WriteProtection::new(killed.path());
        assert_read_only(engine, &killed, compute_digest(&node), "is not writable");
    });
}

fn write_files(directory: &Path, files: &BTreeMap<PathBuf, Vec<u8>>) {
    for (relative_path, bytes) in files {
        let path = directory.join(relative_path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

/// The files below `directory`, by relative path.
fn read_files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |path: PathBuf| {
        Some((path.strip_prefix(directory).unwrap().to_owned(), fs::read(&path).ok()?))
    };
    list_tree(directory).into_iter().filter_map(read).collect()
}

/// A truncate that exceeds the write buffer reaches the engine before the log.
fn a_write_protected_store_backs_up_a_truncate_that_its_log_lacks(engine: Engine) {
    run_isolated_unprivileged(|| {
        let node = engine.open_with(|builder| builder.buffer_bytes(8 << 10).manual_maintenance());
        apply_new(&node, &puts(1..=100));
        node.checkpoint().unwrap();
        let log_before = read_files(&node.path().join("log"));
        let truncate = Transaction::new("a", 101).truncate("t");
        apply_new(&node, std::slice::from_ref(&truncate));
        let killed = node.copy();
        fs::remove_dir_all(killed.path().join("log")).unwrap();
        write_files(&killed.path().join("log"), &log_before);

        let _protection = WriteProtection::new(killed.path());
        let before = read_tree(killed.path());
        let bytes = take_backup(&killed.builder().open().unwrap());
        assert!(read_tree(killed.path()) == before, "the store's files changed");
        fs::remove_file(get_copies_file(killed.path())).unwrap();
        let directory = create_temp_directory();
        let restored = engine.builder(directory.path()).restore(bytes.as_slice(), Markers::Waived);
        let restored = restored.unwrap();
        assert_eq!(read_transactions(&restored), [puts(1..=100), vec![truncate]].concat());
        assert_eq!(get_state(&restored, "000001"), State::Deleted);
    });
}

fn a_write_protected_store_of_format_1_is_not_upgraded(engine: Engine) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1");
    let files = read_files(&fixtures.join(format!("{engine:?}").to_lowercase()));
    run_isolated_unprivileged(|| {
        let directory = create_temp_directory();
        write_files(directory.path(), &files);
        let protection = WriteProtection::new(directory.path());
        let before = read_tree(directory.path());
        let store = engine.builder(directory.path()).open().unwrap();
        assert_eq!(store.verify().unwrap().problems, []);
        let read_only_state = (compute_digest(&store), read_transactions(&store));
        let bytes = take_backup(&store);
        store.close().unwrap();
        assert!(read_tree(directory.path()) == before, "the store's files changed");

        drop(protection);
        let writable = engine.builder(directory.path()).open().unwrap();
        assert_eq!((compute_digest(&writable), read_transactions(&writable)), read_only_state);
        let target = create_temp_directory();
        let restored = engine.builder(target.path()).restore(bytes.as_slice(), Markers::Waived);
        let restored = restored.unwrap();
        assert_eq!((compute_digest(&restored), read_transactions(&restored)), read_only_state);
    });
}

fn root_cannot_change_another_users_store(engine: Engine) {
    assert!(geteuid().is_root(), "this test needs root, to create a store as another user");
    run_isolated(|| {
        let (mut killed, expected) = run_unprivileged(|| {
            let node = open_filled(engine);
            (node.copy(), compute_digest(&node))
        });
        assert_read_only(engine, &killed, expected, "belongs to user 65534");
        run_unprivileged(|| {
            killed.reopen();
            apply_new(&killed, &puts([62]));
        });
    });
}

fn a_certificate_lists_the_exports_of_a_write_protected_store(engine: Engine) {
    run_isolated_unprivileged(|| {
        let mut node = open_filled(engine);
        node.close_store();
        let protection = WriteProtection::new(node.path());
        let store = node.builder().open().unwrap();
        store.backup("nightly", std::io::sink()).unwrap();
        store.snapshot("for the replica", std::io::sink()).unwrap();
        store.close().unwrap();
        drop(protection);

        // As after a crash between the commit of the records and the deletion of their file.
        let copies_file = get_copies_file(node.path());
        let contents = fs::read(&copies_file).unwrap_or_default();
        node.reopen();
        node.close_store();
        fs::write(&copies_file, contents).unwrap();
        node.reopen();
        assert!(!copies_file.exists());

        apply_new(&node, &[forget("a", 62, "000002")]);
        let list_labels = |key| {
            let certificate = node.view().certificate("t", key).unwrap().unwrap();
            Vec::from_iter(certificate.earlier_copies.into_iter().map(|copy| copy.label))
        };
        assert_eq!(list_labels("000002"), ["nightly", "for the replica"]);
        assert!(list_labels("000001").is_empty(), "the exports lack what was already forgotten");
    });
}

fn root_follows_no_link_to_record_an_export(engine: Engine) {
    assert!(geteuid().is_root(), "this test needs root, to create a store as another user");
    run_isolated(|| {
        let directory = create_temp_directory();
        let [store_path, target] = ["store", "target"].map(|name| directory.path().join(name));
        engine.builder(&store_path).open().unwrap().close().unwrap();
        for path in list_tree(&store_path) {
            std::os::unix::fs::chown(path, Some(NOBODY), None).unwrap();
        }
        fs::write(&target, "").unwrap();
        let store = engine.builder(&store_path).open().unwrap();
        let links: [fn(PathBuf, PathBuf) -> _; 2] = [std::os::unix::fs::symlink, fs::hard_link];
        for create_link in links {
            create_link(target.clone(), get_copies_file(&store_path)).unwrap();
            take_backup(&store);
            let metadata = fs::metadata(&target).unwrap();
            assert_eq!((metadata.len(), metadata.uid()), (0, 0));
            fs::remove_file(get_copies_file(&store_path)).unwrap();
        }
    });
}

fn a_write_protected_store_does_not_serve_the_rows_of_an_outdated_hook(engine: Engine) {
    run_isolated_unprivileged(|| {
        let mut node = engine.open_with(|builder| builder.hook("index", 1, |_, _| Ok(())));
        node.close_store();
        let _protection = WriteProtection::new(node.path());
        let upgraded = engine.builder(node.path()).hook("index", 2, |_, _| Ok(()));
        let message = upgraded.open().err().unwrap().to_string();
        assert!(message.contains("hook \"index\"") && message.contains("read-only"), "{message}");
    });
}

fn an_unreadable_manifest_is_named_in_the_error(engine: Engine) {
    run_isolated_unprivileged(|| {
        let mut node = engine.open();
        node.close_store();
        let manifest = node.path().join("store.json");
        fs::set_permissions(&manifest, fs::Permissions::from_mode(0o000)).unwrap();
        let error = node.builder().open().err().unwrap();
        assert!(error.to_string().contains(manifest.to_str().unwrap()), "{error}");
        assert_eq!(find_io_cause(&error).kind(), std::io::ErrorKind::PermissionDenied);

        let _protection = WriteProtection::new(node.path());
        let nested = node.path().join("nested");
        let error: Error = engine.builder(&nested).open().err().unwrap();
        assert!(error.to_string().contains(nested.to_str().unwrap()), "{error}");
    });
}
