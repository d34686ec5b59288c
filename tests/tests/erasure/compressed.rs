//! Compression hides bytes from a scan, so here RocksDB itself reads each table file.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use applyonce::engine::rocksdb::{DB, DBCompressionType, IteratorMode, Options};
use applyonce::{RocksDb, Transaction, fields};
use applyonce_tests::{Engine, apply_new, create_temp_directory};

use crate::canary::{self, Canaries, Canary};
use crate::workload::add_index_hook;
use crate::{completeness, forget};

pub fn create_uncompressed_driver() -> RocksDb {
    let mut options = RocksDb::recommended_options(8 << 20);
    options.set_compression_type(DBCompressionType::None);
    RocksDb::with_options(options)
}

/// Makes a database of the one table, so that no newer table shadows its rows. An iterator passes
/// over deleted keys, but the comparator sees them.
fn find_through_rocksdb(path: &Path) -> Canaries {
    let mut found = canary::find_in_file(path);
    if path.extension().is_none_or(|extension| extension != "sst") {
        return found;
    }
    let directory = create_temp_directory();
    let compared = Arc::new(Mutex::new(Vec::new()));
    let mut options = Options::default();
    let keys = Arc::clone(&compared);
    let compare = move |left: &[u8], right: &[u8]| {
        keys.lock().unwrap().extend([left, right].concat());
        left.cmp(right)
    };
    options.set_comparator("leveldb.BytewiseComparator", Box::new(compare));
    options.create_if_missing(true);
    // A checkpoint's table can only be ingested, and a compaction's only be taken up by a repair.
    let mut table = DB::open(&options, &directory).unwrap();
    if table.ingest_external_file(vec![path]).is_err() {
        drop(table);
        fs::copy(path, directory.path().join("001000.sst")).unwrap();
        DB::repair(&options, &directory).unwrap();
        table = DB::open(&options, &directory).unwrap();
    }
    // Merging this last key with the table compares it with every key there.
    table.put([0xff], []).unwrap();
    for (key, value) in table.iterator(IteratorMode::Start).map(Result::unwrap) {
        found.extend(canary::find_in_bytes(&[key, value].concat()));
    }
    found.extend(canary::find_in_bytes(&compared.lock().unwrap()));
    found
}

#[test]
fn a_purge_erases_from_compressed_tables() {
    completeness::check_purge_completeness(Engine::RocksDb, add_index_hook, find_through_rocksdb);
}

#[test]
fn the_search_finds_shadowed_rows_and_deleted_keys_that_compression_hides() {
    let mut options = RocksDb::recommended_options(8 << 20);
    options.set_disable_auto_compactions(true);
    let driver = RocksDb::with_options(options);
    let node =
        Engine::RocksDb.open_with(move |builder| add_index_hook(builder).engine(driver.clone()));
    let [stored, buffered] = [0, 100].map(|first| (first..first + 40).map(Canary::text));
    let plant = |log_key: u64, key, canaries: &mut dyn Iterator<Item = Canary>| {
        let names =
            canaries.fold(applyonce::Patch::new(), |patch, name| patch.set(name.as_str(), 1));
        Transaction::new("a", log_key).put("t", key, fields! {}).patch("t", key, names)
    };
    apply_new(&node, &[plant(1, "stored", &mut stored.clone())]);
    node.checkpoint().unwrap();
    // These reach the engine only as the keys of deleted index rows.
    let writes = [plant(2, "buffered", &mut buffered.clone())];
    apply_new(&node, &[writes.as_slice(), &[forget(3, "stored"), forget(4, "buffered")]].concat());
    node.checkpoint().unwrap();

    let all: Canaries = stored.chain(buffered).collect();
    assert!(canary::find_in_engine(&node, canary::find_in_file).len() < all.len() / 2);
    canary::assert_same(&canary::find_in_engine(&node, find_through_rocksdb), &all, "before");
    node.purge().unwrap();
    assert_eq!(canary::find_on_disk_by(&node, find_through_rocksdb), [].into());
}

#[test]
fn the_search_reads_the_tables_that_a_compaction_writes() {
    let directory = create_temp_directory();
    let mut options = RocksDb::recommended_options(8 << 20);
    options.create_if_missing(true);
    let db = DB::open(&options, &directory).unwrap();
    let all = (0..40).map(Canary::text).collect();
    // Twice, so that the tables overlap and must be merged.
    for _ in 0..2 {
        Canaries::iter(&all).for_each(|canary| db.put(canary.as_str(), []).unwrap());
        db.flush().unwrap();
    }
    db.compact_range::<&[u8], &[u8]>(None, None);
    drop(db);
    let files = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path());
    let tables = files.filter(|path| path.extension().is_some_and(|extension| extension == "sst"));
    canary::assert_same(
        &tables.flat_map(|path| find_through_rocksdb(&path)).collect(),
        &all,
        "tables",
    );
}
