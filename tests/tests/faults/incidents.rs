//! Specific faults, and combinations that the random simulation rarely generates.

use applyonce::engine::{Driver, WriteBuffer};
use applyonce::{Error, Transaction, fields};
use applyonce_tests::{
    Engine, assert_fails, create_temp_directory, get_integer, on_each_engine, read_transactions,
    wait_until,
};

use crate::fault_simulation::{FaultSimulation, Shutdown};
use crate::injection::{Faulty, create_uncompressed_driver};
use crate::plan::{Call, Fault, FaultPlan};
use crate::workload::{Action, Step};

on_each_engine!(
    a_failed_sync_names_its_transaction_and_blocks_writes_until_the_disk_recovers,
    what_a_failed_sync_left_in_the_cache_is_not_recovered,
    pruning_that_failed_leaves_no_hole_in_the_log,
    an_import_resumes_only_from_what_is_durable,
    an_install_that_took_effect_succeeds_though_its_cleanup_fails,
    an_install_whose_switch_cannot_be_rolled_back_has_an_unknown_outcome,
    a_rewrite_never_holds_half_of_a_failed_checkpoint,
    a_large_truncate_first_finishes_a_roll_that_failed_in_its_batch,
);

fn open_simulation(engine: Engine) -> FaultSimulation {
    let mut simulation = FaultSimulation::new(engine, 0);
    simulation.open();
    simulation
}

fn a_failed_sync_names_its_transaction_and_blocks_writes_until_the_disk_recovers(engine: Engine) {
    let simulation = open_simulation(engine);
    let store = simulation.store();
    let add = Transaction::new("a", 7).add("t", "k", "n", 1);
    simulation.plan.arm(Call::Sync, 0, Fault::Outage);
    let error = assert_fails!(store.apply(&add), Error::OutcomeUnknown { .. });
    assert!(error.to_string().contains(&format!("of {} is unknown", add.identity())), "{error}");
    assert_fails!(store.apply(&add), Error::Log(_));
    assert_eq!(get_integer(store.get("t", "k"), "n"), None);

    simulation.plan.clear_active_fault();
    assert!(store.apply(&add).unwrap().is_applied());
    assert_eq!(get_integer(store.get("t", "k"), "n"), Some(1));
}

fn what_a_failed_sync_left_in_the_cache_is_not_recovered(engine: Engine) {
    let mut simulation = open_simulation(engine);
    simulation.plan.arm(Call::Sync, 0, Fault::Outage);
    assert_fails!(
        simulation.attempt(&Step::series(&[Action::Local])[0]),
        Error::OutcomeUnknown { .. }
    );
    simulation.restart(Shutdown::Kill);
    assert_eq!(read_transactions(simulation.store()), []);
}

fn pruning_that_failed_leaves_no_hole_in_the_log(engine: Engine) {
    let mut simulation = open_simulation(engine);
    let steps = Step::series(&[Action::Apply; 16]);
    steps.iter().for_each(|step| simulation.attempt(step).unwrap());
    simulation.store().checkpoint().unwrap();
    simulation.plan.arm(Call::SyncDirectory, 1, Fault::Error);
    assert_fails!(simulation.store().maintain(), Error::Log(_));
    simulation.plan.arm(Call::SyncDirectory, 1, Fault::Crash);
    assert_fails!(simulation.store().maintain(), Error::Log(_));
    simulation.shut_down(Shutdown::Kill);
    // The first segment whose removal is unsynced reappears, and no later one.
    let mut changes = 0..;
    simulation.disk.lose_power(|| changes.next() >= Some(1));
    simulation.open();
}

fn an_import_resumes_only_from_what_is_durable(engine: Engine) {
    let simulation = open_simulation(engine);
    let mut import = simulation.store().import("old").unwrap();
    import.mark(b"halfway");
    simulation.plan.arm(Call::EngineWrite, 0, Fault::FullDisk);
    assert_fails!(import.flush(), Error::Engine(_));
    assert_eq!(import.resume_from().unwrap(), None);
}

fn an_install_that_took_effect_succeeds_though_its_cleanup_fails(engine: Engine) {
    let mut simulation = open_simulation(engine);
    simulation.plan.arm(Call::EngineErase, 0, Fault::Partial);
    simulation.attempt(&Step::series(&[Action::Replace])[0]).unwrap();
    simulation.finish();
}

fn an_install_whose_switch_cannot_be_rolled_back_has_an_unknown_outcome(engine: Engine) {
    for survives in [false, true] {
        let mut simulation = open_simulation(engine);
        let step = &Step::series(&[Action::Merge])[0];
        simulation.plan.arm(Call::SyncDirectory, 1, Fault::Outage);
        assert_fails!(simulation.attempt(step), Error::OutcomeUnknown { .. });
        simulation.shut_down(Shutdown::Kill);
        simulation.disk.lose_power(|| survives);
        simulation.open();
        assert_eq!(simulation.store().view().receipts().unwrap().is_empty(), !survives);
    }
}

fn a_rewrite_never_holds_half_of_a_failed_checkpoint(engine: Engine) {
    let plan = FaultPlan::default();
    let old = create_temp_directory();
    let fresh = create_temp_directory();
    let driver = Faulty::new(create_uncompressed_driver(engine), &plan);
    let (buffer, mut stage) = WriteBuffer::open(driver.open(old.path()).unwrap(), 1 << 20).unwrap();
    let mut set_both = |value: &[u8]| {
        [b"a", b"z"].iter().for_each(|key| stage.set(*key, Some(value)).unwrap());
        stage.freeze().unwrap();
    };
    set_both(b"old");
    buffer.wait_for_checkpoint().unwrap();
    let mut rewrite = buffer.begin_rewrite(driver.open(fresh.path()).unwrap()).unwrap();
    rewrite.copy(1, |_| true).unwrap();

    plan.arm(Call::EngineWrite, 0, Fault::Partial);
    set_both(b"new");
    wait_until("the injected fault", || !plan.state().fired.is_empty());
    // An aborted rewrite is as acceptable as a complete one.
    let _ = rewrite.copy(1, |_| true).and_then(|_| rewrite.finish(|| Ok(())));
    drop((buffer, stage));
    let rows = driver.open(fresh.path()).unwrap().snapshot().unwrap();
    let [a, z] = [b"a", b"z"].map(|key| rows.get(key).unwrap());
    assert!(a == z || z.is_none(), "{a:?} and {z:?}");
}

fn a_large_truncate_first_finishes_a_roll_that_failed_in_its_batch(engine: Engine) {
    let mut simulation = open_simulation(engine);
    // This fills the segment, and has too many rows to truncate in the write buffer.
    let mut large = Transaction::new("a", 1);
    for key in 0..=u8::MAX {
        large = large.put("t", [key], fields! {});
    }
    let batch = [Transaction::new("a", 2).delete("u", "k"), Transaction::new("a", 3).truncate("t")];
    simulation.store().apply(&large).unwrap();
    simulation.plan.arm(Call::SyncDirectory, 0, Fault::Partial);
    let results = simulation.store().apply_batch(&batch);
    assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [false, true]);
    simulation.store().apply(&batch[0]).unwrap();

    simulation.shut_down(Shutdown::Kill);
    let store = simulation.builder().open().unwrap();
    assert_eq!(read_transactions(&store), [large, batch[1].clone(), batch[0].clone()]);
    assert!(!store.get("t", "k").unwrap().exists());
}
