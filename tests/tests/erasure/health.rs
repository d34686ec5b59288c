//! `Store::check_health` and `Status::write_failure` follow real writes.

use std::io;
use std::sync::{Arc, Mutex};

use applyonce::{Builder, Error, Store};
use applyonce_tests::{Engine, TestStore, apply_new, assert_fails, on_each_engine, wait_until};

use crate::canary::Canary;
use crate::{injection, put};

on_each_engine!(
    a_healthy_probe_writes_nothing,
    the_probe_fails_until_the_log_takes_writes_again,
    the_probe_fails_until_a_checkpoint_succeeds,
    a_transaction_that_was_never_synced_cannot_be_read_by_identity,
    maintenance_recovers_the_log_without_a_write_or_probe,
);

/// The name of the step that fails, if any.
type FailingStep = Arc<Mutex<Option<&'static str>>>;

fn open_faulty(engine: Engine, configure: fn(Builder) -> Builder) -> (TestStore, FailingStep) {
    let failing_step = FailingStep::default();
    let shared = Arc::clone(&failing_step);
    let inject = injection::intercept_steps(engine, move |step| {
        let fails = *shared.lock().unwrap() == Some(step);
        if fails { Err(io::Error::other("injected fault")) } else { Ok(()) }
    });
    (engine.open_with(move |builder| configure(inject(builder))), failing_step)
}

#[track_caller]
fn assert_unhealthy(store: &Store) {
    for _ in 0..3 {
        assert!(store.status().unwrap().write_failure.is_some());
        assert!(store.check_health().unwrap_err().to_string().contains("injected fault"));
        assert!(store.status().unwrap().write_failure.unwrap().contains("injected fault"));
    }
}

fn a_healthy_probe_writes_nothing(engine: Engine) {
    let (mut node, _) = open_faulty(engine, |builder| builder);
    apply_new(&node, &[put(1, "k", Canary::text(1))]);
    let files = node.files();
    (0..100).for_each(|_| node.check_health().unwrap());
    assert!(node.files() == files);

    let store = Store::clone(&node);
    node.close_store();
    assert_fails!(store.check_health(), Error::Closed);
}

fn the_probe_fails_until_the_log_takes_writes_again(engine: Engine) {
    // While only "write" fails, as on a full disk, the log's recovery itself succeeds.
    for step in ["write", "sync", "create"] {
        let (node, failing_step) = open_faulty(engine, |builder| builder.segment_bytes(1));
        if step == "create" {
            apply_new(&node, &[put(1, "k", Canary::text(1))]);
        }
        let position = node.status().unwrap().last_position;
        *failing_step.lock().unwrap() = Some(step);
        node.apply(put(2, "k", Canary::text(2))).unwrap_err();
        assert_unhealthy(&node);

        *failing_step.lock().unwrap() = None;
        (0..10).for_each(|_| node.check_health().unwrap());
        let status = node.status().unwrap();
        assert_eq!((status.write_failure, status.last_position), (None, position.next()), "{step}");
        apply_new(&node, &[put(2, "k", Canary::text(2))]);
    }
}

fn the_probe_fails_until_a_checkpoint_succeeds(engine: Engine) {
    let (node, failing_step) = open_faulty(engine, |builder| builder);
    apply_new(&node, &[put(1, "k", Canary::text(1))]);
    *failing_step.lock().unwrap() = Some("engine write");
    node.checkpoint().unwrap_err();
    assert_unhealthy(&node);

    *failing_step.lock().unwrap() = None;
    wait_until("the checkpoint is retried", || node.check_health().is_ok());
    assert_eq!(node.status().unwrap().write_failure, None);
}

fn maintenance_recovers_the_log_without_a_write_or_probe(engine: Engine) {
    let (node, failing_step) = open_faulty(engine, |builder| builder);
    *failing_step.lock().unwrap() = Some("write");
    node.apply(put(1, "k", Canary::text(1))).unwrap_err();
    node.maintain().unwrap_err();
    assert!(node.status().unwrap().write_failure.is_some());

    *failing_step.lock().unwrap() = None;
    node.maintain().unwrap();
    assert_eq!(node.status().unwrap().write_failure, None);
}

fn a_transaction_that_was_never_synced_cannot_be_read_by_identity(engine: Engine) {
    for step in ["write", "sync"] {
        let (node, failing_step) = open_faulty(engine, |builder| builder);
        let transaction = put(1, "k", Canary::text(1));
        *failing_step.lock().unwrap() = Some(step);
        assert_fails!(node.apply(&transaction), Error::OutcomeUnknown { .. });
        *failing_step.lock().unwrap() = None;

        let result = node.read_logged(&transaction.identity());
        assert!(!matches!(result, Ok(Some(_))), "after a failed {step}: {result:?}");
        apply_new(&node, &[transaction]);
    }
}
