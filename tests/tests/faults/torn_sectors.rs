//! A power loss destroys whole sectors that were being written, with the acknowledged bytes in them.

use applyonce::{Store, Transaction, fields};
use applyonce_tests::{Engine, create_temp_directory, on_each_engine, read_transactions};
use fastrand::Rng;

use crate::memory_disk::{MemoryDisk, SECTOR_FILLS, SECTOR_SIZES};
use crate::plan::{Call, Fault, FaultPlan};
use crate::workload;

on_each_engine!(
    acknowledged_commits_survive_repeated_torn_sectors,
    a_commit_costs_one_sync_and_no_padding,
);

fn make_put(log_key: u64, value_bytes: usize) -> Transaction {
    Transaction::new("a", log_key).put("t", "k", fields! { "v": vec![log_key as u8; value_bytes] })
}

/// Each round loses power while idle, or in a commit, a roll or the recovery from the last round.
fn acknowledged_commits_survive_repeated_torn_sectors(engine: Engine) {
    let round_count = if engine == Engine::Lmdb { 60 } else { 6 };
    let cases = SECTOR_SIZES.into_iter().flat_map(|size| SECTOR_FILLS.map(|fill| (size, fill)));
    for (seed, (sector_bytes, fill)) in (0..).zip(cases) {
        let plan = FaultPlan::default();
        let disk = MemoryDisk::default();
        let directory = create_temp_directory();
        let builder = workload::builder(engine, directory.path(), disk.clone(), &plan)
            .segment_bytes(20_000)
            .buffer_bytes(1 << 20);
        let mut rng = Rng::with_seed(seed);
        let mut acknowledged = Vec::new();
        let mut log_keys = 1..;
        for round in 0..round_count {
            if round > 0 {
                plan.arm(Call::Sync, rng.usize(..12), Fault::Crash);
            }
            let store = builder.clone().open();
            if let Ok(store) = &store {
                let recovered = read_transactions(store);
                assert!(recovered.starts_with(&acknowledged), "seed {seed}, round {round}");
                // What a reader has seen must survive too.
                acknowledged = recovered;
                for log_key in log_keys.by_ref().take(5) {
                    let value_bytes = rng.choice([1, 30, 300, 1500, 5000]).unwrap();
                    let put = make_put(log_key, value_bytes);
                    if store.apply(&put).is_ok() {
                        acknowledged.push(put);
                    }
                }
            }
            let error = store.as_ref().err();
            assert!(error.is_none() || plan.has_crashed(), "seed {seed}, round {round}: {error:?}");
            plan.state().active_fault = Some(Fault::Crash);
            drop(store);
            disk.tear_sectors(sector_bytes, fill, rng.choice([50, 100]).unwrap(), &mut rng);
            let surviving_percent = rng.choice([0, 90, 100]).unwrap();
            disk.lose_power(|| rng.u8(..100) < surviving_percent);
            *plan.state() = Default::default();
        }
        let store = builder.open().unwrap();
        assert!(read_transactions(&store).starts_with(&acknowledged), "seed {seed}");
        assert_eq!(store.verify().unwrap().problems, []);
    }
}

fn a_commit_costs_one_sync_and_no_padding(engine: Engine) {
    let plan = FaultPlan::default();
    let directory = create_temp_directory();
    let builder = workload::builder(engine, directory.path(), MemoryDisk::default(), &plan);
    let store = builder.segment_bytes(1 << 20).buffer_bytes(1 << 20).open().unwrap();
    let get_log_bytes = |store: &Store| store.status().unwrap().retention.log_bytes;
    let initial_sync_count = plan.state().calls[&Call::Sync];
    let initial_log_bytes = get_log_bytes(&store);
    for log_key in 1..=200 {
        store.apply(Transaction::new("a", log_key)).unwrap();
    }
    assert_eq!(plan.state().calls[&Call::Sync] - initial_sync_count, 200);
    assert!(get_log_bytes(&store) - initial_log_bytes < 200 * 64);
}
