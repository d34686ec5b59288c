//! Stores and a backup in format 1, kept in `tests/fixtures`, which every later release must read.
//! The first release wrote them, and they are never written again.

use std::fs;
use std::path::{Path, PathBuf};

use applyonce::{
    Builder, Error, Markers, Op, Patch, Position, Provenance, Residency, Retention, Stage, Store,
    Time, Transaction, Value, Version, Write, WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, apply_duplicates, assert_fails, create_temp_directory, index, on_each_engine,
    read_transactions,
};

use crate::store_fixture::{assert_verifies, read_files};

on_each_engine!(
    a_store_of_format_1_opens_completely,
    a_killed_store_of_format_1_opens_with_what_it_acknowledged,
    a_backup_of_format_1_restores_completely
);

const DIGEST: &str = "93055caa3adfb24754cd869dec50f60f";
const NOW: u64 = 1_700_000_000_000_000;
const RETENTION: Retention = Retention { bytes: 1 << 20, cap_bytes: 1 << 21 };

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/format-1").join(name)
}

fn get_store_fixture_path(engine: Engine) -> PathBuf {
    get_fixture_path(&format!("{engine:?}").to_lowercase())
}

fn configure(builder: Builder) -> Builder {
    index::install(builder).node("north").clock(|| NOW).segment_bytes(600).manual_maintenance()
}

/// The example on the format page.
#[test]
fn a_transaction_has_the_documented_bytes() {
    let transaction = Transaction::new("a", 7).put("t", "k", fields! { "n": 1 });
    let bytes = Vec::from_iter(transaction.as_bytes().iter().map(|byte| format!("{byte:02x}")));
    assert!(include_str!("../../../docs/format.md").contains(&format!("\n{}\n", bytes.join(" "))));
}

/// Every kind of write and value. The fixtures have every kind of row in their engine, and the last
/// two transactions only in their log.
fn build_transactions() -> Vec<Transaction> {
    let provenance = Provenance { actor: Some("billing"), client_time: Some(-5) };
    let values =
        fields! { "bytes": vec![0, 255], "int": -300, "json": Value::json("[1.0]").unwrap() };
    let residency = Residency::from_iter(["north", "south"]);
    let put = Op::Put { fields: values.as_ref(), residency: residency.as_ref() };
    vec![
        Transaction::new("a", 1).put("t", "old", fields! { "n": 1 }).delete("t", "collected"),
        Transaction::new("a", 2).forget("t", "purged", "request-1", "consent"),
        Transaction::new("a", 9).prev(2).write(Write::new("t", b"\0\xff", put).at(300)),
        Transaction::new("b", 5).version(20).provenance(provenance).add("t", "old", "n", 2),
        Transaction::new("b", 7).patch("t", "edited", Patch::new().set("s", "text").unset("u")),
        Transaction::new("b", 8).invalidate("t", "stub", fields! { "name": "kept" }),
        Transaction::new("b", 9)
            .relocate("t", "edited", &["south"])
            .delete("t", "deleted")
            .truncate("emptied"),
        Transaction::new("b", 10).write(Write::new(
            "t",
            b"erased",
            Op::Erased { forgotten_at: Version(11) },
        )),
        Transaction::new("b", 11).publish("t", "topic", fields! { "on": true }),
        Transaction::new("b", 12).add("t", "old", "n", 4).put("u", "last", fields! {}),
    ]
}

#[track_caller]
fn assert_complete(store: &Store) {
    assert_verifies(store);
    let view = store.view();
    let status = store.status().unwrap();
    assert_eq!(view.digest().unwrap().to_string(), DIGEST);
    let mut logged = read_transactions(store);
    logged.retain(|transaction| transaction.header().origin != "c");
    // Byte for byte, so this also fails if today's encoder writes anything else.
    assert_eq!(logged, build_transactions());
    apply_duplicates(store, &build_transactions());

    assert_eq!(status.hooks, [(index::NAME.into(), 1)]);
    // At the fourth entry. A restore renumbers the log.
    assert_eq!(status.cursors, [("reader".into(), Position(status.first_position.0 + 3))]);
    assert_eq!((status.retention.setting, status.pending_forgets), (RETENTION, 1));
    assert_eq!(
        (status.horizon.collected, status.highest_version),
        (Some(Version(2)), Version(300))
    );
    assert_eq!(view.metadata("term").unwrap().unwrap(), b"7");
    assert_eq!(store.node_state("layer", b"k").unwrap().unwrap(), b"v");
    assert_eq!(store.import("rows").unwrap().resume_from().unwrap().unwrap(), b"half");
    let certificate = view.certificate("t", "purged").unwrap().unwrap();
    assert_eq!(
        (certificate.stage, &*certificate.earlier_copies[0].label),
        (Stage::Physical, "early")
    );
    let forget = &certificate.forgets[0];
    assert_eq!((forget.basis.as_deref(), forget.requested_at), (Some("consent"), Time(NOW)));
    assert_fails!(store.write(|draft| draft.delete("fenced", "k")), Error::Fenced { .. });

    assert_eq!(view.get("emptied", "k").unwrap().state(), applyonce::State::Deleted);

    // A late write needs the stamps and the add rows.
    store.apply(Transaction::new("d", 15).put("t", "old", fields! { "n": 100 })).unwrap();
    assert_eq!(store.get("t", "old").unwrap().field("n"), Some(102.into()));
    index::assert_matches_records(store);
}

fn copy_directory(from: &Path, to: &Path) {
    for (path, bytes) in read_files(from) {
        let path = to.join(path.strip_prefix(from).unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

fn a_store_of_format_1_opens_completely(engine: Engine) {
    let directory = create_temp_directory();
    copy_directory(&get_store_fixture_path(engine), directory.path());
    let indexes = || {
        let mut files = read_files(&directory.path().join("log"));
        files.retain(|path, _| path.extension().unwrap() == "index");
        files
    };
    let before = indexes();
    let store =
        configure(Store::builder(&directory)).segment_bytes(1 << 20).open_existing().unwrap();
    assert_eq!(store.get("t", "stub").unwrap().filled(), Some(fields! { "body": 1 }.as_ref()));
    assert_complete(&store);
    // A lookup rebuilds each index that has 32-bit fingerprints.
    let after = indexes();
    assert!(before.iter().all(|(path, bytes)| after[path] != *bytes));
}

fn a_backup_of_format_1_restores_completely(engine: Engine) {
    let directory = create_temp_directory();
    let backup = fs::File::open(get_fixture_path("backup")).unwrap();
    assert_complete(
        &configure(engine.builder(directory.path())).restore(backup, Markers::Waived).unwrap(),
    );
}

/// The fixture's command was killed after it had added 5 to `250.0`, which format 1 made 5, and
/// had rejected a late put. Before that, two adds had wrapped a sum, and `put` had made a manual
/// write in microseconds.
fn a_killed_store_of_format_1_opens_with_what_it_acknowledged(engine: Engine) {
    let directory = create_temp_directory();
    copy_directory(
        &get_fixture_path(&format!("killed-{engine:?}").to_lowercase()),
        directory.path(),
    );
    let store = Store::builder(&directory).open_existing().unwrap();
    assert_verifies(&store);
    assert_eq!(store.view().digest().unwrap().to_string(), "ac89b69973c25d48c0a0dd5cde4d5ad7");
    let manifest = fs::read_to_string(directory.path().join("store.json")).unwrap();
    assert!(manifest.contains(r#""format": 2"#), "{manifest}");
    let last = store.read_log().last().unwrap().unwrap();
    assert_eq!(last.writes().next().unwrap().1, &WriteOutcome::Unrecorded);

    // From now on sums are exact, and local writes follow the feed's small versions.
    let written = store.write(|tx| tx.add("t", "decimal", "n", i64::MAX)).unwrap();
    assert_eq!(written.version, Version(7));
    let sum = Value::json("9223372036854775812").unwrap();
    assert_eq!(store.get("t", "decimal").unwrap().field("n"), Some(sum));
    assert_verifies(&store);
}
