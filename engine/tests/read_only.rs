//! A read-only engine and buffer read everything and modify no file.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use applyonce_engine::{Driver, Engine, Error, Lmdb, Result, Rows, WriteBuffer};

/// The modification time and contents of `directory` and of each file in it.
fn read_directory(directory: &Path) -> BTreeMap<PathBuf, (SystemTime, Option<Vec<u8>>)> {
    let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut states = BTreeMap::new();
    for path in files.chain([directory.into()]) {
        let modified = path.metadata().unwrap().modified().unwrap();
        states.insert(path.clone(), (modified, fs::read(path).ok()));
    }
    states
}

fn check_read_only(driver: &dyn Driver, lock_file: &str) {
    let directory = tempfile::tempdir().unwrap();
    let long_key = vec![b'k'; 1024];
    let batch = BTreeMap::from([(long_key.clone(), Some(b"stored".to_vec()))]);
    driver.open(directory.path()).unwrap().write(&batch).unwrap();
    fs::remove_file(directory.path().join(lock_file)).unwrap();
    let initial_state = read_directory(directory.path());

    let mut engine = driver.open_read_only(directory.path()).unwrap();
    assert!(matches!(engine.write(&batch), Err(Error::ReadOnly)));
    let (buffer, mut writer) = WriteBuffer::open_read_only(engine).unwrap();
    for index in 0..5 {
        writer.set(&[index], Some(&vec![index; 1 << 20])).unwrap();
    }
    assert!(!writer.is_full());
    assert!(matches!(writer.freeze(), Err(Error::ReadOnly)));
    assert!(matches!(writer.write_through(&batch), Err(Error::ReadOnly)));
    let view = buffer.view(writer.sequence());
    assert_eq!(view.get(&long_key).unwrap().unwrap(), b"stored");
    assert!(view.get(&[1]).unwrap() == Some(vec![1; 1 << 20]));
    drop(buffer);
    assert!(read_directory(directory.path()) == initial_state);

    let missing = directory.path().join("missing");
    let message = driver.open_read_only(&missing).err().unwrap().to_string();
    assert!(message.contains(missing.to_str().unwrap()), "{message}");
    assert!(!missing.exists());
}

#[test]
fn lmdb_modifies_no_file() {
    check_read_only(&Lmdb::default(), "lock.mdb");
}

#[cfg(feature = "rocksdb")]
#[test]
fn rocksdb_modifies_no_file() {
    check_read_only(&applyonce_engine::RocksDb::default(), "LOCK");
}

#[test]
fn a_driver_without_read_only_support_is_named() {
    struct HostDriver;
    impl Driver for HostDriver {
        fn name(&self) -> &str {
            "host"
        }

        fn open(&self, directory: &Path) -> Result<Box<dyn Engine>> {
            Lmdb::default().open(directory)
        }
    }
    let directory = tempfile::tempdir().unwrap();
    let error = HostDriver.open_read_only(directory.path()).err().unwrap();
    assert!(matches!(error, Error::ReadOnlyUnsupported { driver, .. } if &*driver == "host"));
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}
