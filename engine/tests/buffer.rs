//! The write buffer behaves as one ordered map, whichever layer has its rows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use applyonce_engine::{
    Batch, Cursor, Direction, Driver, Engine, Error, KeyRange, Lmdb, Result, Rows, Snapshot,
    WriteBuffer,
};
use fastrand::Rng;

type Model = BTreeMap<Vec<u8>, Vec<u8>>;

/// Few distinct bytes and long shared prefixes, so that keys collide and sorting goes deep.
fn generate_key(rng: &mut Rng) -> Vec<u8> {
    let mut key = vec![rng.u8(0..3); [1, 6, 7, 14][rng.usize(..4)]];
    key.extend((0..rng.usize(..4)).map(|_| [0, 1, 255][rng.usize(..3)]));
    key
}

fn assert_matches(rows: &dyn Rows, model: &Model, rng: &mut Rng) {
    let key = generate_key(rng);
    assert_eq!(rows.get(&key).unwrap().as_ref(), model.get(&key));

    let range = match rng.u8(..3) {
        0 => KeyRange::default(),
        1 => KeyRange::prefix(&key),
        _ => KeyRange::default().above(&key).at_most(&generate_key(rng)),
    };
    let mut expected: Vec<_> = model.iter().filter(|(key, _)| range.contains(key)).collect();
    let direction = if rng.bool() { Direction::Forward } else { Direction::Reverse };
    if direction == Direction::Reverse {
        expected.reverse();
    }
    let mut cursor = Cursor::new(range, direction);
    for (key, value) in expected {
        assert_eq!(cursor.next(rows).unwrap(), Some((key.as_slice(), value.as_slice())));
    }
    assert_eq!(cursor.next(rows).unwrap(), None);
}

#[test]
fn writer_and_views_match_a_model_through_rollbacks_and_checkpoints() {
    for seed in 0..10 {
        let rng = &mut Rng::with_seed(seed);
        let directory = tempfile::tempdir().unwrap();
        let engine = Lmdb::default().open(directory.path()).unwrap();
        let (buffer, mut writer) = WriteBuffer::open(engine, 16 << 10).unwrap();
        let mut model = Model::new();
        let mut views = Vec::new();
        for _ in 0..200 {
            let initial_sequence = writer.sequence();
            let initial_model = model.clone();
            for _ in 0..rng.usize(1..20) {
                let key = generate_key(rng);
                let value = (rng.u8(..4) > 0).then(|| vec![rng.u8(..); rng.usize(..20)]);
                writer.set(&key, value.as_deref()).unwrap();
                match value {
                    Some(value) => model.insert(key, value),
                    None => model.remove(&key),
                };
            }
            assert_matches(&writer, &model, rng);
            if rng.u8(..4) == 0 {
                writer.roll_back(initial_sequence);
                model = initial_model;
            }
            views.push((buffer.view(writer.sequence()), model.clone()));
            if writer.is_full() {
                writer.freeze().unwrap();
            }
            let (view, expected) = &views[rng.usize(..views.len())];
            assert_matches(view, expected, rng);
        }
    }
}

#[test]
fn closing_expires_views_and_keeps_only_what_was_checkpointed() {
    let directory = tempfile::tempdir().unwrap();
    let open =
        || WriteBuffer::open(Lmdb::default().open(directory.path()).unwrap(), 1 << 20).unwrap();
    let (buffer, mut writer) = open();
    writer.set(b"kept", Some(b"1")).unwrap();
    writer.freeze().unwrap();
    writer.set(b"dropped", Some(b"2")).unwrap();
    buffer.wait_for_checkpoint().unwrap();
    let view = buffer.view(writer.sequence());
    drop(buffer);
    assert!(matches!(view.get(b"kept"), Err(Error::ViewExpired)));

    let (_buffer, writer) = open();
    assert_eq!(writer.get(b"kept").unwrap(), Some(b"1".to_vec()));
    assert_eq!(writer.get(b"dropped").unwrap(), None);
}

#[test]
fn a_view_held_across_a_direct_write_counts_against_the_memory_for_old_views() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Lmdb::default().open(directory.path()).unwrap();
    let (buffer, mut writer) = WriteBuffer::open(engine, 16 << 10).unwrap();
    writer.set(b"k", Some(b"old")).unwrap();
    writer.freeze().unwrap();
    let view = buffer.view(writer.sequence());
    writer.write_through(&BTreeMap::from([(b"k".to_vec(), None)])).unwrap();
    assert_eq!(view.get(b"k").unwrap().unwrap(), b"old");

    buffer.expire_views(Duration::MAX, 1 << 10);
    assert!(matches!(view.get(b"k"), Err(Error::ViewExpired)));
}

/// While `should_panic` is set, each write panics after it has taken effect.
struct PanickingEngine {
    inner: Box<dyn Engine>,
    should_panic: Arc<AtomicBool>,
}

impl Engine for PanickingEngine {
    fn write(&mut self, batch: &dyn Batch) -> Result<()> {
        self.inner.write(batch)?;
        assert!(!self.should_panic.load(Ordering::SeqCst), "injected panic");
        Ok(())
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        self.inner.snapshot()
    }
}

#[test]
fn a_panic_in_the_engine_fails_the_checkpoint_until_a_retry_succeeds() {
    let directory = tempfile::tempdir().unwrap();
    let should_panic = Arc::new(AtomicBool::new(true));
    let lmdb = Lmdb::default().open(directory.path()).unwrap();
    let engine = PanickingEngine { inner: lmdb, should_panic: Arc::clone(&should_panic) };
    let (buffer, mut writer) = WriteBuffer::open(Box::new(engine), 1 << 20).unwrap();
    writer.set(b"k", Some(b"1")).unwrap();
    writer.freeze().unwrap();
    assert!(buffer.wait_for_checkpoint().unwrap_err().to_string().contains("panicked"));
    should_panic.store(false, Ordering::SeqCst);
    // An attempt that began before the store above may still fail.
    buffer.wait_for_checkpoint().or_else(|_| buffer.wait_for_checkpoint()).unwrap();
    assert_eq!(buffer.get_checkpointed(b"k").unwrap().unwrap(), b"1");
}

/// Otherwise the new engine would have the checkpoint's change to `z` without its change to `a`.
#[test]
fn a_panic_in_a_checkpoint_aborts_a_rewrite() {
    let source_directory = tempfile::tempdir().unwrap();
    let target_directory = tempfile::tempdir().unwrap();
    let mut lmdb = Lmdb::default().open(source_directory.path()).unwrap();
    lmdb.write(&BTreeMap::from([b"a", b"z"].map(|key| (key.to_vec(), Some(vec![1]))))).unwrap();
    let engine = PanickingEngine { inner: lmdb, should_panic: Arc::new(AtomicBool::new(true)) };
    let (buffer, mut writer) = WriteBuffer::open(Box::new(engine), 1 << 20).unwrap();
    let target = Lmdb::default().open(target_directory.path()).unwrap();
    let mut rewrite = buffer.begin_rewrite(target).unwrap();
    assert_eq!(rewrite.copy(1, |_| true).unwrap(), Some(2));

    writer.set(b"a", Some(&[2])).unwrap();
    writer.set(b"z", Some(&[2])).unwrap();
    writer.freeze().unwrap();
    assert!(buffer.wait_for_checkpoint().is_err());
    let error = rewrite.copy(usize::MAX, |_| true).unwrap_err();
    assert!(error.to_string().contains("panicked"), "{error}");
    assert!(rewrite.finish(|| Result::<()>::Ok(())).is_err());
}

#[test]
fn a_spilling_writer_overlays_the_base_and_its_batch_has_the_same_effect() {
    let rng = &mut Rng::with_seed(1);
    let directory = tempfile::tempdir().unwrap();
    let scratch_directory = tempfile::tempdir().unwrap();
    let mut engine = Lmdb::default().open(directory.path()).unwrap();
    let base_rows = BTreeMap::from_iter((0..100).map(|_| (generate_key(rng), Some(vec![0]))));
    engine.write(&base_rows).unwrap();
    let mut model = Model::from_iter(base_rows.into_keys().map(|key| (key, vec![0])));
    let (_buffer, mut writer) = WriteBuffer::open(engine, 16 << 10).unwrap();
    let scratch = Lmdb::default().open(scratch_directory.path()).unwrap();
    let (spill, mut spilling_writer) = writer.spill(scratch, 16 << 10).unwrap();
    for round in 1..=50 {
        for _ in 0..4 {
            let key = generate_key(rng);
            let value = rng.bool().then(|| vec![round]);
            spilling_writer.set(&key, value.as_deref()).unwrap();
            match value {
                Some(value) => model.insert(key, value),
                None => model.remove(&key),
            };
        }
        spilling_writer.freeze().unwrap();
        spilling_writer.wait_for_checkpoint().unwrap();
        assert_matches(&spilling_writer, &model, rng);
    }
    writer.write_through(&spill).unwrap();
    for _ in 0..50 {
        assert_matches(&writer, &model, rng);
    }
}
