//! The LMDB adapter needs no special build of LMDB, and still holds long keys.
#![cfg(feature = "lmdb")]

use std::collections::BTreeMap;
use std::error::Error as _;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use applyonce_engine::{
    Direction, Driver, Engine, KeyRange, Lmdb, MAX_KEY_BYTES, Result, WriteBuffer,
};
use fastrand::Rng;
use heed::types::Bytes;
use heed::{CommitOrAbort, EnvOpenOptions};

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

/// Cargo unifies features, so this is the LMDB that a host's own `heed` gets.
#[test]
#[allow(unsafe_code)]
fn the_lmdb_of_the_host_keeps_its_default_limits() {
    let directory = tempfile::tempdir().unwrap();
    // SAFETY: nothing else uses the directory.
    let env = unsafe { EnvOpenOptions::new().map_size(1 << 30).open(directory.path()) }.unwrap();
    let created = env.create_databases_and_commit(env.write_txn().unwrap(), |opener, txn| {
        opener.create_database::<Bytes, Bytes>(txn, None).map(CommitOrAbort::<_, ()>::Commit)
    });
    let rows = created.unwrap().commit().unwrap();
    let mut txn = env.write_txn().unwrap();
    for index in 0..10_000_u32 {
        rows.put(&mut txn, &index.to_be_bytes(), &[0; 3000]).unwrap();
    }
    let has_spilled = env.real_disk_size().unwrap() > 1 << 20;
    assert_eq!((env.max_key_size(), has_spilled), (511, false));
}

/// Keys that share long prefixes, with lengths around each boundary of the adapter's encoding.
fn generate_key(rng: &mut Rng) -> Vec<u8> {
    let boundary = rng.choice([3, 502, 511, 1004, 1506, MAX_KEY_BYTES - 2]).unwrap();
    let mut key = vec![b'k'; boundary - 2 + rng.usize(..5)];
    key[0] = rng.u8(..2);
    for index in [501, 502, 1004, key.len() - 1] {
        if index < key.len() && rng.u8(..3) == 0 {
            key[index] = rng.choice([0, 255]).unwrap();
        }
    }
    key
}

fn assert_matches(engine: &dyn Engine, model: &Model, rng: &mut Rng) {
    let snapshot = engine.snapshot().unwrap();
    for (key, value) in model {
        assert_eq!(snapshot.get(key).unwrap().as_ref(), Some(value));
    }
    let mut range = KeyRange::default();
    for _ in 0..20 {
        let mut expected = Vec::from_iter(model.clone());
        expected.retain(|(key, _)| range.contains(key));
        for direction in [Direction::Forward, Direction::Reverse] {
            let mut actual = Vec::new();
            let mut collect = |key: &[u8], value: &[u8]| {
                actual.push((key.to_vec(), value.to_vec()));
                ControlFlow::Continue(())
            };
            snapshot.scan(&range, direction, &mut collect).unwrap();
            assert!(actual == expected, "a {direction:?} scan differs");
            expected.reverse();
        }
        let key = generate_key(rng);
        assert_eq!(snapshot.get(&key).unwrap().as_ref(), model.get(&key));
        range = KeyRange { start: key, end: rng.bool().then(|| generate_key(rng)) };
    }
}

/// Copies the fixture into `directory`, and returns its rows. It was written by release 0.1.0, whose
/// LMDB stored keys of every length directly.
fn install_fixture(directory: &Path) -> Model {
    let fixture = include_bytes!("fixtures/format-1-long-keys.mdb");
    fs::write(directory.join("data.mdb"), fixture).unwrap();
    let mut model = Model::new();
    for index in 0..60 {
        let mut key = vec![b'k'; [8, 511, 512, 1024, 1290, 1920][usize::from(index) % 6]];
        key[0] = index / 12;
        *key.last_mut().unwrap() = index;
        model.insert(key, vec![index; 3]);
    }
    model
}

#[test]
fn a_rewrite_keeps_the_long_keys_of_format_1() {
    let source_directory = tempfile::tempdir().unwrap();
    let target_directory = tempfile::tempdir().unwrap();
    let mut model = install_fixture(source_directory.path());
    let source = Lmdb::default().open(source_directory.path()).unwrap();
    let (buffer, mut writer) = WriteBuffer::open(source, 1 << 20).unwrap();
    let target = Lmdb::default().open(target_directory.path()).unwrap();
    let mut rewrite = buffer.begin_rewrite(target).unwrap();
    let rng = &mut Rng::with_seed(1);
    // Each checkpoint deletes one key and overwrites another, on either side of the copy's position.
    while rewrite.copy(4000, |_| true).unwrap().is_some() {
        let [deleted, overwritten] = [(); 2].map(|()| rng.choice(model.keys()).unwrap().clone());
        writer.set(&deleted, None).unwrap();
        model.remove(&deleted);
        writer.set(&overwritten, Some(b"new")).unwrap();
        model.insert(overwritten, b"new".into());
        writer.freeze().unwrap();
        buffer.wait_for_checkpoint().unwrap();
    }
    rewrite.finish(|| Result::<()>::Ok(())).unwrap();
    drop(buffer);
    assert_matches(&*Lmdb::default().open(target_directory.path()).unwrap(), &model, rng);
}

#[test]
fn long_keys_of_format_1_are_read_overwritten_and_deleted_among_new_ones() {
    let directory = tempfile::tempdir().unwrap();
    let mut model = install_fixture(directory.path());
    let rng = &mut Rng::with_seed(1);
    assert_matches(&*Lmdb::default().open_read_only(directory.path()).unwrap(), &model, rng);

    for round in 0..30 {
        let mut engine = Lmdb::default().open(directory.path()).unwrap();
        assert_matches(&*engine, &model, rng);
        let mut keys = Vec::from_iter((0..20).map(|_| generate_key(rng)));
        keys.extend(model.keys().filter(|_| rng.u8(..4) == 0).cloned());
        // The name of the adapter's own database is a key like any other.
        keys.push(b"\x01applyonce-long-keys".into());
        let mut batch = BTreeMap::new();
        for key in keys {
            batch.insert(key, rng.bool().then(|| vec![round; rng.usize(..10)]));
        }
        engine.write(&batch).unwrap();
        for (key, value) in batch {
            match value {
                Some(value) => model.insert(key, value),
                None => model.remove(&key),
            };
        }
        assert_matches(&*engine, &model, rng);
    }
}

#[test]
fn a_deleted_long_key_leaves_no_rows_behind() {
    let directory = tempfile::tempdir().unwrap();
    let mut engine = Lmdb::default().open(directory.path()).unwrap();
    for round in 0..100 {
        let keys = (0..20).map(|index| [vec![round, index], vec![0; 1800]].concat());
        for value in [Some(Vec::new()), None] {
            let batch = BTreeMap::from_iter(keys.clone().map(|key| (key, value.clone())));
            engine.write(&batch).unwrap();
        }
    }
    // The keys that were written take 3.6 MB.
    assert!(directory.path().join("data.mdb").metadata().unwrap().len() < 1 << 20);
}

#[test]
fn running_out_of_reader_slots_names_the_directory_and_the_setting() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Lmdb::default().max_readers(16).open(directory.path()).unwrap();
    let snapshots: Result<Vec<_>, _> = (0..100).map(|_| engine.snapshot()).collect();
    let error = snapshots.err().unwrap();
    let message = error.to_string();
    assert!(message.contains(directory.path().to_str().unwrap()), "{message}");
    assert!(message.contains("Lmdb::max_readers"), "{message}");
    let root_cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let root_cause = root_cause.unwrap().downcast_ref();
    assert!(matches!(root_cause, Some(heed::Error::Mdb(heed::MdbError::ReadersFull))));
}
