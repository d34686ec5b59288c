//! The contract of a [`Driver`], as tests. Run them all with
//! [`conformance_suite!`](crate::conformance_suite). Each panics if the engine violates it.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;
use std::{fs, thread};

use tempfile::TempDir;

use crate::{
    Batch, Direction, Driver, Engine, Error, KeyRange, MAX_KEY_BYTES, Result, Rows, Snapshot,
    VisitChange, WriteBuffer,
};

/// Defines one `#[test]` per requirement, for the [`Driver`] that the expression returns.
///
/// ```
/// applyonce_engine::conformance_suite!(applyonce_engine::Lmdb::default());
/// ```
#[macro_export]
macro_rules! conformance_suite {
    ($driver:expr) => {
        $crate::conformance_suite!($driver;
            starts_empty,
            overwrites_and_deletes,
            mixes_puts_and_deletes_while_it_grows_and_shrinks,
            keeps_writes_across_a_reopen,
            holds_extreme_keys_and_values,
            scans_every_range_in_both_directions,
            stops_a_scan_on_request,
            applies_nothing_of_a_failed_batch,
            keeps_a_snapshot_unchanged_while_it_grows,
            serves_a_snapshot_to_many_threads,
            keeps_a_snapshot_after_it_is_dropped,
            leaves_no_old_bytes_after_a_rewrite
        );
    };
    ($driver:expr; $($test:ident),+) => {
        $(#[test]
        fn $test() {
            $crate::conformance::$test(&$driver);
        })+
    };
}

type Changes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;
type Row = (Vec<u8>, Vec<u8>);

fn open_engine(driver: &dyn Driver) -> (TempDir, Box<dyn Engine>) {
    let directory = TempDir::new().unwrap();
    let engine = driver.open(directory.path()).unwrap();
    (directory, engine)
}

fn create_puts(rows: &[Row]) -> Changes {
    rows.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect()
}

fn create_row(key: &str, value: &str) -> Row {
    (key.into(), value.into())
}

fn create_numbered_rows(count: u32, value: &[u8]) -> Vec<Row> {
    (0..count).map(|number| (number.to_be_bytes().into(), value.into())).collect()
}

fn collect_rows(snapshot: &dyn Snapshot, range: &KeyRange, direction: Direction) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut collect = |key: &[u8], value: &[u8]| {
        rows.push((key.into(), value.into()));
        ControlFlow::Continue(())
    };
    snapshot.scan(range, direction, &mut collect).unwrap();
    rows
}

fn assert_rows_equal(snapshot: &dyn Snapshot, rows: &[Row]) {
    assert!(
        collect_rows(snapshot, &KeyRange::default(), Direction::Forward) == rows,
        "a scan differs"
    );
    for (key, value) in rows {
        assert!(snapshot.get(key).unwrap().as_ref() == Some(value), "key {key:?} differs");
    }
}

/// A new engine is empty, and an empty batch changes nothing.
pub fn starts_empty(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    engine.write(&Changes::new()).unwrap();
    let snapshot = engine.snapshot().unwrap();
    assert_rows_equal(&*snapshot, &[]);
    assert_eq!(snapshot.get(b"k").unwrap(), None);
}

/// A later batch wins, and deleting an absent key is no error.
pub fn overwrites_and_deletes(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    engine
        .write(&create_puts(&[create_row("a", "1"), create_row("b", "1"), create_row("c", "1")]))
        .unwrap();
    let mut changes = create_puts(&[create_row("a", "2")]);
    changes.extend([(b"b".into(), None), (b"never".into(), None)]);
    engine.write(&changes).unwrap();
    let snapshot = engine.snapshot().unwrap();
    assert_rows_equal(&*snapshot, &[create_row("a", "2"), create_row("c", "1")]);
    assert_eq!(snapshot.get(b"b").unwrap(), None);
}

/// Long keys make a deep tree, whose pages split and merge within one batch. The first batch is
/// tens of megabytes, and the fourth leaves nothing.
pub fn mixes_puts_and_deletes_while_it_grows_and_shrinks(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    let mut random = fastrand::Rng::with_seed(1);
    let mut model = BTreeMap::new();
    let create_key = |number: u16| {
        let padding = usize::from(number) * 37 % (MAX_KEY_BYTES - 1);
        [&number.to_be_bytes()[..], &vec![b'k'; padding]].concat()
    };
    for (change_probability, put_probability) in
        [(1.0, 0.9), (0.5, 0.5), (0.9, 0.1), (1.0, 0.0), (0.1, 0.5)]
    {
        let mut changes = Changes::new();
        for number in 0..10_000 {
            let value = vec![random.u8(..); random.usize(..6000)];
            if random.f64() < change_probability {
                changes
                    .insert(create_key(number), (random.f64() < put_probability).then_some(value));
            }
        }
        engine.write(&changes).unwrap();
        model.extend(changes);
        let rows = model.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
        assert_rows_equal(&*engine.snapshot().unwrap(), &Vec::from_iter(rows));
    }
}

/// The same process can reopen the directory, and finds every batch.
pub fn keeps_writes_across_a_reopen(driver: &dyn Driver) {
    let (directory, mut engine) = open_engine(driver);
    let rows = create_numbered_rows(3, b"value");
    for count in 1..=rows.len() {
        engine.write(&create_puts(&rows[count - 1..count])).unwrap();
        drop(engine);
        engine = driver.open(directory.path()).unwrap();
        assert_rows_equal(&*engine.snapshot().unwrap(), &rows[..count]);
    }
}

/// Keys reach [`MAX_KEY_BYTES`]; values may be empty or many pages long.
pub fn holds_extreme_keys_and_values(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    let rows = [(vec![0], vec![]), (vec![u8::MAX; MAX_KEY_BYTES], vec![7; 8 << 20])];
    engine.write(&create_puts(&rows)).unwrap();
    assert_rows_equal(&*engine.snapshot().unwrap(), &rows);
}

/// Scans follow byte order and respect their bounds, whether or not those are stored keys.
pub fn scans_every_range_in_both_directions(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    let keys: [&[u8]; 6] = [&[0], &[1], &[1, 0], &[1, 255], &[128], &[255, 255]];
    let rows = keys.map(|key| (key.to_vec(), key.to_vec()));
    engine.write(&create_puts(&rows)).unwrap();
    let snapshot = engine.snapshot().unwrap();
    let bounds = [keys.as_slice(), &[&[], &[1, 1], &[255], &[255, 255, 0]]].concat();
    for start in &bounds {
        for end in bounds.iter().map(|end| Some(end.to_vec())).chain([None]) {
            let range = KeyRange { start: start.to_vec(), end };
            let mut expected = rows.to_vec();
            expected.retain(|(key, _)| range.contains(key));
            assert_eq!(collect_rows(&*snapshot, &range, Direction::Forward), expected, "{range:?}");
            expected.reverse();
            assert_eq!(collect_rows(&*snapshot, &range, Direction::Reverse), expected, "{range:?}");
        }
    }
}

/// No row is visited after the visitor breaks.
pub fn stops_a_scan_on_request(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    engine.write(&create_puts(&create_numbered_rows(10, b""))).unwrap();
    for direction in [Direction::Forward, Direction::Reverse] {
        let mut visit_count = 0;
        let mut visit = |_: &[u8], _: &[u8]| {
            visit_count += 1;
            ControlFlow::Break(())
        };
        engine.snapshot().unwrap().scan(&KeyRange::default(), direction, &mut visit).unwrap();
        assert_eq!(visit_count, 1);
    }
}

/// A batch that fails midway leaves nothing behind, and the engine accepts the next one.
pub fn applies_nothing_of_a_failed_batch(driver: &dyn Driver) {
    struct FailingBatch(Changes);
    impl Batch for FailingBatch {
        fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
            self.0.for_each(visit)?;
            Err(Error::engine("the source of the batch failed"))
        }
    }
    let (_directory, mut engine) = open_engine(driver);
    assert!(
        engine.write(&FailingBatch(create_puts(&create_numbered_rows(1000, &[1; 100])))).is_err()
    );
    engine.write(&create_puts(&[create_row("a", "1")])).unwrap();
    assert_rows_equal(&*engine.snapshot().unwrap(), &[create_row("a", "1")]);
}

/// Open snapshots neither change nor keep the engine from growing.
pub fn keeps_a_snapshot_unchanged_while_it_grows(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    let states = [1, 100, 10_000].map(|count| create_numbered_rows(count, &[count as u8; 500]));
    let snapshots = states.each_ref().map(|rows| {
        engine.write(&create_puts(rows)).unwrap();
        engine.snapshot().unwrap()
    });
    for (snapshot, rows) in snapshots.iter().zip(&states) {
        assert_rows_equal(&**snapshot, rows);
    }
}

/// Many threads read one snapshot while the engine is written to.
pub fn serves_a_snapshot_to_many_threads(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    let rows = create_numbered_rows(500, b"old");
    engine.write(&create_puts(&rows)).unwrap();
    let snapshot = engine.snapshot().unwrap();
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| (0..5).for_each(|_| assert_rows_equal(&*snapshot, &rows)));
        }
        for count in [1000, 4000, 16_000] {
            engine.write(&create_puts(&create_numbered_rows(count, &[1; 200]))).unwrap();
        }
    });
}

/// A snapshot stays readable after its engine is dropped.
pub fn keeps_a_snapshot_after_it_is_dropped(driver: &dyn Driver) {
    let (_directory, mut engine) = open_engine(driver);
    engine.write(&create_puts(&[create_row("a", "1")])).unwrap();
    let snapshot = engine.snapshot().unwrap();
    drop(engine);
    assert_rows_equal(&*snapshot, &[create_row("a", "1")]);
}

/// Overwritten values and deleted keys are in no file once the rows have been rewritten and the
/// old engine erased, and all live rows remain, including those written during the rewrite.
pub fn leaves_no_old_bytes_after_a_rewrite(driver: &dyn Driver) {
    // Incompressible bytes, so that they appear verbatim in the files.
    let generate_bytes = |seed, byte_count| {
        let mut bytes = vec![0; byte_count];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        bytes
    };
    let root = TempDir::new().unwrap();
    let [source, target] = ["source", "target"].map(|name| root.path().join(name));
    let create_engine = |directory: &Path| {
        fs::create_dir(directory).unwrap();
        driver.open(directory).unwrap()
    };
    let (buffer, mut writer) = WriteBuffer::open(create_engine(&source), 1 << 20).unwrap();
    let mut checkpoint = |changes: &[(&[u8], Option<&[u8]>)]| {
        for (key, value) in changes {
            writer.set(key, *value).unwrap();
        }
        writer.freeze().unwrap();
        buffer.wait_for_checkpoint().unwrap();
    };
    let [key, small, large, live] = [(1, 32), (2, 32), (3, 3000), (4, 2500)]
        .map(|(seed, byte_count)| generate_bytes(seed, byte_count));
    checkpoint(&[(&key, Some(b"")), (b"a", Some(&small)), (b"b", Some(&large))]);
    for secret in [&key, &small, &large] {
        assert!(
            contains_bytes(root.path(), &secret[secret.len() - 24..]),
            "the search misses stored bytes"
        );
    }
    checkpoint(&[(&key, None), (b"a", Some(b"1")), (b"b", Some(&live)), (b"c", Some(b"1"))]);

    let mut rewrite = buffer.begin_rewrite(create_engine(&target)).unwrap();
    rewrite.copy(1, |_| true).unwrap();
    checkpoint(&[(b"a", Some(b"2")), (b"c", None), (b"d", Some(b"2"))]);
    while rewrite.copy(1, |_| true).unwrap().is_some() {}
    rewrite.finish(|| Result::<()>::Ok(())).unwrap();
    driver.erase(&source).unwrap();

    for secret in [&key, &small, &large] {
        assert!(
            !contains_bytes(root.path(), &secret[secret.len() - 24..]),
            "erased bytes remain in a file"
        );
    }
    assert_eq!(writer.get(b"b").unwrap().as_ref(), Some(&live));
    drop(buffer);
    let expected = [create_row("a", "2"), (b"b".into(), live), create_row("d", "2")];
    assert_rows_equal(&*driver.open(&target).unwrap().snapshot().unwrap(), &expected);
}

fn contains_bytes(path: &Path, bytes: &[u8]) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| contains_bytes(&entry.unwrap().path(), bytes)),
        Err(_) => {
            fs::read(path).is_ok_and(|file| file.windows(bytes.len()).any(|window| window == bytes))
        }
    }
}
