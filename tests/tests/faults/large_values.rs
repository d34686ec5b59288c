//! Each kind of fault at each call of a workload of large values, followed by a power loss.

use std::collections::BTreeMap;

use applyonce::{Builder, Error, InstallMode, Result, Retention, Store, Transaction, fields};
use applyonce_tests::{Engine, create_temp_directory, on_each_engine};
use fastrand::Rng;

use crate::injection::{Faulty, create_uncompressed_driver};
use crate::memory_disk::MemoryDisk;
use crate::plan::{FAULTS, Fault, FaultPlan};
use crate::read_env;

on_each_engine!(acknowledged_values_survive_and_no_other_file_stays);

const VALUE_BYTES: usize = 2 << 10;

fn configure(builder: Builder) -> Builder {
    let retention = Retention { bytes: 0, cap_bytes: 0 };
    builder.large_value_bytes(VALUE_BYTES).retention(retention).manual_maintenance()
}

fn put(log_key: u8, key: &str) -> Transaction {
    let fields = fields! { "body": vec![log_key; VALUE_BYTES] };
    Transaction::new("writer", u64::from(log_key)).put("t", key, fields)
}

/// For each key, the bytes that its value may be filled with. 0 stands for no value.
type Expected = BTreeMap<&'static str, Vec<u8>>;

fn record_result<T>(expected: &mut Expected, key: &'static str, byte: u8, result: Result<T>) {
    let allowed = expected.entry(key).or_insert_with(|| vec![0]);
    match result {
        Ok(_) => *allowed = vec![byte],
        Err(error) => {
            assert!(error.is_retryable(), "{error}");
            // An import is visible before it is durable.
            if matches!(error, Error::OutcomeUnknown { .. }) || key == "imported" {
                allowed.push(byte);
            }
        }
    }
}

fn run_workload(store: &Store, snapshot: &[u8]) -> Expected {
    let mut expected = Expected::new();
    let puts = [(1, "replaced"), (2, "forgotten"), (3, "replaced")];
    let results = store.apply_batch(&puts.map(|(byte, key)| put(byte, key)));
    for ((byte, key), result) in puts.into_iter().zip(results) {
        record_result(&mut expected, key, byte, result);
    }
    let streamed = store
        .stage_value([4; VALUE_BYTES].as_slice())
        .and_then(|staged| store.write(|tx| tx.set_staged("t", "streamed", "body", staged)));
    record_result(&mut expected, "streamed", 4, streamed);
    let imported = store.import("test").and_then(|mut import| {
        import.add(&put(5, "imported"))?;
        import.finish(&Default::default())
    });
    record_result(&mut expected, "imported", 5, imported);
    record_result(&mut expected, "installed", 6, store.install(snapshot, InstallMode::Merge));
    let forget = Transaction::new("writer", 7).forget("t", "forgotten", "request", "basis");
    record_result(&mut expected, "forgotten", 0, store.apply(forget));
    let _ = store.compact();
    record_result(&mut expected, "last", 8, store.apply(put(8, "last")));
    expected
}

/// Returns whether the fault was injected.
fn run_case(engine: Engine, snapshot: &[u8], skipped: usize, fault: Fault) -> bool {
    let context = format!("{fault:?} after {skipped} calls");
    let plan = FaultPlan::default();
    let disk = MemoryDisk::default();
    let directory = create_temp_directory();
    let builder = configure(Store::builder(&directory))
        .engine(Faulty::new(create_uncompressed_driver(engine), &plan))
        .file_system(Faulty::new(disk.clone(), &plan));
    let store = builder.clone().open().unwrap();
    plan.arm(None, skipped, fault);
    let expected = run_workload(&store, snapshot);

    plan.state().active_fault = Some(Fault::Crash);
    drop(store);
    disk.lose_power_at_random(&mut Rng::with_seed(skipped as u64));
    plan.state().active_fault = None;
    plan.state().triggers.clear();
    let store = builder.open().expect(&context);
    assert_eq!(store.verify().unwrap().problems, [], "{context}");

    store.compact().expect(&context);
    let mut live_values = Vec::new();
    for (key, allowed) in expected {
        let record = store.get("t", key).unwrap();
        let value = record.try_field("body").expect(&context);
        let byte = value.map_or(0, |value| value.as_bytes().unwrap()[0]);
        assert!(allowed.contains(&byte), "{context}: {key} has {byte}, not one of {allowed:?}");
        live_values.extend((byte > 0).then(|| vec![byte; VALUE_BYTES]));
    }
    let mut files = disk.read_files();
    files.retain(|(path, _)| path.parent().unwrap().ends_with("values"));
    files.sort();
    files.dedup();
    let mut stored_values: Vec<_> = files.into_iter().map(|(_, bytes)| bytes).collect();
    stored_values.sort();
    live_values.sort();
    assert!(stored_values == live_values, "{context}: {} files", stored_values.len());
    !plan.state().fired.is_empty()
}

fn acknowledged_values_survive_and_no_other_file_stays(engine: Engine) {
    let source = engine.open_with(configure);
    source.apply(put(6, "installed")).unwrap();
    let mut snapshot = Vec::new();
    source.snapshot("test", &mut snapshot).unwrap();

    let default_stride = if engine == Engine::Lmdb { 2 } else { 17 };
    let stride = read_env("APPLYONCE_SWEEP_STRIDE").unwrap_or(default_stride);
    for (index, fault) in FAULTS.into_iter().enumerate() {
        let skipped_counts = (index % stride..).step_by(stride);
        let cases =
            skipped_counts.take_while(|skipped| run_case(engine, &snapshot, *skipped, fault));
        assert!(cases.count() * stride > 50);
    }
}
