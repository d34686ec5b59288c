//! A crash, a failure or a full disk at each step of a purge.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use applyonce::Error;
use applyonce_tests::{Engine, TestStore, apply_new, on_each_engine, read_transactions};

use crate::canary::{self, Canaries, Canary, assert_same};
use crate::injection::{FREE_BYTES, intercept_steps};
use crate::workload::{ErasureWorkload, find_readable};
use crate::{count_pending_forgets, make_scannable, put, wait_for_purge};

on_each_engine!(
    a_purge_resumes_by_itself_after_a_crash_at_any_step,
    a_purge_that_fails_at_any_step_certifies_nothing_false_and_can_be_repeated,
    a_purge_that_lacks_space_reports_it_and_loses_nothing,
);

/// Several segments with canaries, and forgets that only the log and the buffer hold.
fn open_before_purge(engine: Engine) -> (TestStore, ErasureWorkload) {
    let node =
        engine.open_with(move |builder| make_scannable(engine, builder).segment_bytes(12 << 10));
    let mut workload = ErasureWorkload::new(5, 10, 3000);
    workload.apply_writes(&node);
    workload.fill_stubs(&node);
    apply_new(&node, &workload.forgets);
    (node, workload)
}

fn a_purge_resumes_by_itself_after_a_crash_at_any_step(engine: Engine) {
    let (original, workload) = open_before_purge(engine);
    let mut crashes = crash_at_each_step(engine, original.copy());
    for step in ["rename", "engine write", "engine erase"] {
        assert!(crashes.iter().filter(|(name, ..)| *name == step).count() > 1, "{step}");
    }
    let readable_before = find_readable(&original);
    let log = read_transactions(&original);
    // Many at a time, as each waits a second for its maintenance.
    for (group, crashes) in crashes.chunks_mut(40).enumerate() {
        for (_, node, _) in crashes.iter_mut() {
            node.reopen_with(move |builder| {
                make_scannable(engine, builder).purge_delay(Duration::ZERO)
            });
        }
        for (index, (name, node, written)) in crashes.iter_mut().enumerate() {
            wait_for_purge(node);
            let context = format!("a crash at step {}, {name}", 40 * group + index);
            assert_same(
                &canary::find_on_disk(node),
                &(&workload.expected_retained() | written),
                &context,
            );
            assert_same(&find_readable(node), &(&readable_before | written), &context);
            assert!(read_transactions(node).starts_with(&log), "{context}");
            node.close_store();
        }
    }
}

/// Returns each step's name, a copy of the store before it, and the canaries committed so far.
fn crash_at_each_step(
    engine: Engine,
    mut node: TestStore,
) -> Vec<(&'static str, TestStore, Canaries)> {
    let (is_armed, (steps, step_receiver)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let armed = Arc::clone(&is_armed);
    let end = steps.clone();
    node.reopen_with(intercept_steps(engine, move |name| {
        if armed.load(SeqCst) {
            let (resume, resumed) = mpsc::channel::<()>();
            steps.send(Some((name, resume))).unwrap();
            resumed.recv().unwrap_err();
        }
        Ok(())
    }));
    let mut crashes = Vec::new();
    let mut written = Canaries::new();
    is_armed.store(true, SeqCst);
    thread::scope(|scope| {
        scope.spawn(|| {
            let purged = node.purge();
            end.send(None).unwrap();
            purged.unwrap()
        });
        while let Some((name, _resume_on_drop)) = step_receiver.recv().unwrap() {
            // The purge is paused here, so this also shows that it holds no lock that commits need.
            if name.starts_with("engine") || name == FREE_BYTES {
                let number = crashes.len();
                let canary = Canary::text(900_000 + crashes.len() as u32);
                is_armed.store(false, SeqCst);
                apply_new(&node, &[put(1000 + number as u64, &format!("new{number}"), canary)]);
                is_armed.store(true, SeqCst);
                written.insert(canary);
            }
            crashes.push((name, node.copy(), written.clone()));
        }
    });
    is_armed.store(false, SeqCst);
    crashes.push(("the end", node.copy(), written));
    crashes
}

/// Purges a copy of the store once for each step that `is_selected` accepts, and fails that step.
/// Returns the errors.
fn fail_each_step(engine: Engine, is_selected: fn(&str) -> bool) -> Vec<Error> {
    let ((original, workload), mut errors) = (open_before_purge(engine), Vec::new());
    let readable_before = find_readable(&original);
    let log = read_transactions(&original);
    for step in 1.. {
        let mut node = original.copy();
        let countdown = Arc::new(AtomicUsize::new(0));
        let remaining = Arc::clone(&countdown);
        node.reopen_with(intercept_steps(engine, move |name| {
            let is_failing = is_selected(name)
                && remaining.try_update(SeqCst, SeqCst, |count| count.checked_sub(1)) == Ok(1);
            if is_failing { Err(io::Error::other("injected failure")) } else { Ok(()) }
        }));
        countdown.store(step, SeqCst);
        let purged = node.purge();
        let context = format!("a failure at step {step}");
        if countdown.swap(0, SeqCst) > 0 {
            break;
        }
        if let Err(error) = purged {
            assert!(error.is_retryable(), "{context}: {error}");
            assert_eq!(count_pending_forgets(&node), workload.forgets.len() as u64, "{context}");
            assert_same(&find_readable(&node), &readable_before, &context);
            node.write(|tx| tx.delete("t", "commits go on")).unwrap();
            errors.push(error);
            node.purge().unwrap();
        }
        assert_same(&canary::find_on_disk(&node), &workload.expected_retained(), &context);
        node.crash();
        assert_eq!(count_pending_forgets(&node), 0, "{context}");
        assert_same(&find_readable(&node), &readable_before, &context);
        assert!(read_transactions(&node).starts_with(&log), "{context}");
    }
    errors
}

fn a_purge_that_fails_at_any_step_certifies_nothing_false_and_can_be_repeated(engine: Engine) {
    assert!(fail_each_step(engine, |name| name != FREE_BYTES).len() > 20);
}

fn a_purge_that_lacks_space_reports_it_and_loses_nothing(engine: Engine) {
    let errors = fail_each_step(engine, |name| name == FREE_BYTES);
    // Once for the merged segments, and at least twice for the engine.
    assert!(errors.len() >= 3);
    for error in errors {
        assert!(matches!(error, Error::NoRoomToPurge { free_bytes: 0 }), "{error}");
        assert!(error.to_string().contains("needs room"));
    }
}
