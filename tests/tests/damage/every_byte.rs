//! Corrupts each byte of a small log and of each kind of stream.
//!
//! The bytes are the same on both engines and RocksDB is slow to open, so it runs a sample. Only a
//! sample of the planned repairs is applied. `APPLYONCE_MASKS=N` disables sampling, and gives every
//! byte N of its 255 other values.

use std::fs;

use applyonce::{Error, InstallMode, Markers};
use applyonce_tests::{
    Engine, apply_duplicates, assert_fails, assert_no_change, create_temp_directory,
    on_each_engine, read_transactions,
};
use fastrand::Rng;

use crate::store_fixture::{
    HEADER_BYTES, SLOTS, StoreFixture, build_transactions, configure, erase_sector_copies,
    flip_bits,
};

on_each_engine!(
    a_corrupt_byte_in_a_closed_log_is_harmless_or_detected_and_repaired,
    a_corrupt_byte_in_a_killed_log_is_harmless_or_detected_and_repaired,
    a_corrupt_byte_in_a_stream_is_rejected,
);

fn get_mask_count() -> Option<usize> {
    std::env::var("APPLYONCE_MASKS").ok().map(|count| count.parse().unwrap())
}

/// The offsets to corrupt, each with its XOR mask.
fn list_corruptions(engine: Engine, length: usize) -> Vec<(usize, u8)> {
    let mask_count = get_mask_count();
    let stride = if engine == Engine::Lmdb || mask_count.is_some() { 1 } else { 131 };
    let mut rng = Rng::with_seed(length as u64);
    let choose_masks = |offset| {
        let masks = rng.choose_multiple(1..=u8::MAX, mask_count.unwrap_or(1));
        masks.into_iter().map(move |mask| (offset, mask))
    };
    (0..length).step_by(stride).flat_map(choose_masks).collect()
}

fn a_corrupt_byte_in_a_closed_log_is_harmless_or_detected_and_repaired(engine: Engine) {
    corrupt_log(engine, &StoreFixture::closed(engine), 0);
}

fn a_corrupt_byte_in_a_killed_log_is_harmless_or_detected_and_repaired(engine: Engine) {
    corrupt_log(engine, &StoreFixture::killed(engine), 1);
}

fn corrupt_log(engine: Engine, original: &StoreFixture, max_lost_count: usize) {
    let segments = original.node.log_files("log");
    for path in [segments.clone(), original.node.log_files("index")].concat() {
        let name = path.file_name().unwrap();
        let length = fs::read(&path).unwrap().len();
        let is_index = path.extension().unwrap() == "index";
        let is_reserved = |offset: usize| !is_index && (HEADER_BYTES..SLOTS.end).contains(&offset);
        for (offset, mask) in list_corruptions(engine, length) {
            // The reserved bytes are mostly zeros, so only the start of each sector is tested.
            if is_reserved(offset) && offset % SLOTS.start >= 3 && get_mask_count().is_none() {
                continue;
            }
            println!("{name:?}, offset {offset}, mask {mask}");
            let fixture = original.copy();
            let copied_path = fixture.node.path().join("log").join(name);
            flip_bits(&copied_path, offset, mask);
            if Some(&path) == segments.last() && offset >= SLOTS.end {
                assert!(!is_damage_detected(&fixture.copy()), "the sector's copy should repair it");
                erase_sector_copies(&copied_path);
            }
            // An index is rebuilt, and a seal only matters if the frame before it is corrupt.
            let is_harmless = is_index || is_reserved(offset) || offset >= length - HEADER_BYTES;
            assert_eq!(is_damage_detected(&fixture), !is_harmless);
            if is_harmless {
                continue;
            }
            let losses = fixture.plan().losses;
            assert!(matches!(&losses[..], [only] if only.bytes.contains(&(offset as u64))));
            if offset % 11 == 0 || engine != Engine::Lmdb || get_mask_count().is_some() {
                let lost = fixture.repair_and_redeliver().1;
                assert!(
                    lost.len() <= if offset < HEADER_BYTES { 0 } else { max_lost_count },
                    "{lost:?}"
                );
            }
        }
    }
}

/// Whether `open` or `verify` detects damage. Asserts that a store that opens has all its records,
/// and that one that also verifies has its complete log.
fn is_damage_detected(fixture: &StoreFixture) -> bool {
    let Some(store) = fixture.open() else { return true };
    assert_eq!(store.view().digest().unwrap(), fixture.digest);
    let is_consistent = store.verify().unwrap().is_consistent();
    if is_consistent {
        assert_eq!(read_transactions(&store), build_transactions());
        apply_duplicates(&store, &build_transactions());
    }
    !is_consistent
}

fn a_corrupt_byte_in_a_stream_is_rejected(engine: Engine) {
    let mut source = StoreFixture::closed(engine).node;
    source.reopen();
    let mut snapshot = Vec::new();
    let mut backup = Vec::new();
    let mut markers = Vec::new();
    source.snapshot("s", &mut snapshot).unwrap();
    source.backup("b", &mut backup).unwrap();
    source.export_markers(&mut markers).unwrap();

    let assert_rejects = |original: &[u8], read: &dyn Fn(&[u8]) -> applyonce::Result<()>| {
        for (offset, mask) in list_corruptions(engine, original.len()) {
            let mut damaged = original.to_vec();
            damaged[offset] ^= mask;
            assert_fails!(read(&damaged), Error::BadStream(_) | Error::Format(_));
            assert_fails!(read(&original[..offset]), Error::BadStream(_));
        }
        read(original).unwrap();
    };
    let target = engine.open_with(configure);
    target.write(|draft| draft.add("t", "own", "n", 1)).unwrap();
    assert_rejects(&snapshot, &|bytes| {
        if bytes == snapshot {
            target.install(bytes, InstallMode::Replace)
        } else {
            assert_no_change(&target, || target.install(bytes, InstallMode::Replace))
        }
    });

    let restore = |backup: &[u8], mut markers: &[u8]| {
        let directory = create_temp_directory();
        let restored =
            engine.builder(directory.path()).restore(backup, Markers::From(&mut markers));
        assert_eq!(fs::read_dir(&directory).unwrap().next().is_some(), restored.is_ok());
        restored.map(drop)
    };
    assert_rejects(&backup, &|bytes| restore(bytes, &markers));
    assert_rejects(&markers, &|bytes| restore(&backup, bytes));
}
