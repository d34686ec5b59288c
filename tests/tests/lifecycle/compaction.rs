//! `Store::compact` returns unused space to the file system.

use std::path::Path;

use applyonce::{Fields, Stage};
use applyonce_tests::{Engine, apply_duplicates, apply_new, on_each_engine};

use crate::*;

on_each_engine!(an_emptied_store_shrinks, compaction_completes_pending_purges);

const VALUE_BYTES: usize = 64 << 10;
const RECORD_COUNT: u64 = 128;

fn measure_bytes(directory: &Path) -> u64 {
    let measure = |entry: std::fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => measure_bytes(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    std::fs::read_dir(directory).unwrap().flatten().map(measure).sum()
}

fn an_emptied_store_shrinks(engine: Engine) {
    let retention = Retention { bytes: 0, cap_bytes: 0 };
    let mut store =
        engine.open_with(move |builder| builder.manual_maintenance().retention(retention));
    let mut rng = fastrand::Rng::with_seed(1);
    for log_key in 1..=RECORD_COUNT {
        let mut incompressible = vec![0; VALUE_BYTES];
        rng.fill(&mut incompressible);
        let fields = Fields::opaque(&incompressible);
        apply_new(&store, &[Transaction::new("a", log_key).put("t", log_key.to_string(), fields)]);
    }
    store.checkpoint().unwrap();
    let deletes: Vec<_> =
        (1..=RECORD_COUNT).map(|key| delete("a", RECORD_COUNT + key, &key.to_string())).collect();
    apply_new(&store, &deletes);
    apply_new(&store, &[put("b", 1, "kept", 7)]);
    let expected = compute_digest(&store);

    let compaction = store.compact().unwrap();
    assert!(compaction.bytes_before > 2 * RECORD_COUNT * VALUE_BYTES as u64, "{compaction:?}");
    assert!(compaction.bytes_after < 1 << 20, "{compaction:?}");
    assert!(measure_bytes(store.path()) < 1 << 20);

    store.crash();
    assert_eq!((compute_digest(&store), get_value(&store, "kept")), (expected, Some(7)));
    apply_duplicates(&store, &deletes);
    // Without a horizon, tombstones still reject late writes.
    apply_new(&store, &[put("c", 1, "1", 1)]);
    assert_eq!(get_state(&store, "1"), State::Deleted);
    assert_eq!(store.verify().unwrap().problems, []);
}

fn compaction_completes_pending_purges(engine: Engine) {
    let store = engine.open_with(Builder::manual_maintenance);
    apply_new(&store, &[put("a", 1, "k", 1), forget("a", 2, "k"), delete("a", 3, "collected")]);
    store.advance_horizon(Version(3)).unwrap();
    store.compact().unwrap();
    assert_eq!(store.view().certificate("t", "k").unwrap().unwrap().stage, Stage::Physical);
    assert_eq!(get_state(&store, "collected"), State::Absent);
    assert_eq!(store.read_log().count(), 3, "the log is within its retention");
}
