//! Files of a newer format are rejected with a format error, and are not modified.

use std::fs;

use applyonce::{Error, InstallMode, Markers};
use applyonce_tests::{Engine, assert_fails, create_temp_directory, on_each_engine};

use crate::store_fixture::{HEADER_BYTES, StoreFixture, edit_file, read_files};

on_each_engine!(
    a_newer_store_is_rejected_with_every_file_untouched,
    a_newer_segment_is_neither_truncated_nor_repaired,
    a_newer_stream_is_rejected_with_every_file_untouched,
);

fn a_newer_store_is_rejected_with_every_file_untouched(engine: Engine) {
    let fixture = StoreFixture::killed(engine);
    fs::write(fixture.node.path().join("store.json"), r#"{"format": 3, "engines": []}"#).unwrap();
    fs::write(fixture.node.path().join("log/1.unfinished"), "a later release's").unwrap();
    let before = read_files(fixture.node.path());
    let error = assert_fails!(fixture.node.builder().open(), Error::Format(3));
    assert!(error.to_string().contains("upgrade"));
    assert_fails!(fixture.node.builder().plan_repair(|_| {}), Error::Format(3));
    assert!(read_files(fixture.node.path()) == before);
}

fn a_newer_segment_is_neither_truncated_nor_repaired(engine: Engine) {
    let fixture = StoreFixture::killed(engine);
    edit_file(&fixture.locate_transaction(8).0, |bytes| {
        bytes[8] = 3;
        let checksum = crc32fast::hash(&bytes[..HEADER_BYTES - 4]);
        bytes[HEADER_BYTES - 4..HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
    });
    let builder = fixture.node.builder();
    let log = fixture.node.path().join("log");
    let before = read_files(&log);
    for error in [builder.clone().open().err(), builder.plan_repair(|_| {}).err()] {
        assert!(error.unwrap().to_string().contains("has log format 3"));
    }
    assert_eq!(read_files(&log), before);
}

fn a_newer_stream_is_rejected_with_every_file_untouched(engine: Engine) {
    let mut node = StoreFixture::closed(engine).node;
    node.reopen();
    let mut backup = Vec::new();
    node.backup("b", &mut backup).unwrap();
    let mut newer = backup.clone();
    newer[8] = 3;

    // RocksDB writes to its files in the background, so they are not compared.
    let kept =
        || (read_files(&node.path().join("log")), fs::read_dir(node.path()).unwrap().count());
    let before = (kept(), (engine == Engine::Lmdb).then(|| read_files(node.path())));
    assert_fails!(node.install(&*newer, InstallMode::Replace), Error::Format(3));
    assert!((kept(), (engine == Engine::Lmdb).then(|| read_files(node.path()))) == before);

    let directory = create_temp_directory();
    let builder = engine.builder(directory.path());
    assert_fails!(builder.clone().restore(&*newer, Markers::Waived), Error::Format(3));
    assert_fails!(builder.restore(&*backup, Markers::From(&mut &*newer)), Error::Format(3));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}
