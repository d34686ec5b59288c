//! Local transactions: drafts, conditions, identities and versions.

use std::panic::{self, AssertUnwindSafe};

use applyonce::{Error, LogKey, Provenance, State, Version, Versions, fields};
use applyonce_tests::model::{Contents, Model};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, assert_no_change, get_integer, index,
    on_each_engine, read_transactions, stream,
};

use crate::{forget, put};

on_each_engine!(
    a_draft_reads_its_own_writes,
    what_a_draft_reads_is_what_it_commits,
    a_write_after_a_forget_in_one_draft_stands,
    a_conditional_write_fails_once_the_record_changes,
    a_local_write_wins_when_the_clock_runs_backwards,
    sequence_versions_take_the_next_number,
    a_copied_directory_never_reuses_an_identity,
    a_store_that_receives_its_own_lost_writes_continues_writing,
    a_follower_refuses_local_writes,
    a_closure_that_calls_its_store_gets_an_error,
    a_closure_that_fails_or_panics_leaves_no_trace,
);

fn a_draft_reads_its_own_writes(engine: Engine) {
    let node = engine.open_with(index::install);
    apply_new(&node, &[put("a", 1, "k", 10).put("t", "gone", fields! {})]);
    let provenance = Provenance { actor: Some("billing"), client_time: Some(7) };
    let committed = node.write(|tx| {
        tx.add("t", "k", "v", 1)?;
        assert_eq!(get_integer(tx.get("t", "k"), "v"), Some(11));
        assert_eq!(get_integer(node.get("t", "k"), "v"), Some(10));
        tx.provenance(provenance);
        tx.add("t", "k", "v", 1)?;
        tx.delete("t", "gone")?;
        Ok(tx.scan("t")?.count())
    });
    assert_eq!(committed.unwrap().value, 1);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(12));
    let local = &read_transactions(&node)[1];
    assert_eq!((local.writes().count(), local.header().provenance), (3, provenance));
    index::assert_matches_records(&node);
}

fn what_a_draft_reads_is_what_it_commits(engine: Engine) {
    let mut node = engine.open();
    let replica = engine.open_with(index::install);
    let rng = &mut fastrand::Rng::with_seed(1);
    for transaction in stream::generate(rng, "t", 400) {
        let Some(last) = transaction.writes().filter(|write| !write.key.is_empty()).last() else {
            continue;
        };
        let drafted = node.write(|tx| {
            for write in transaction.writes() {
                tx.write(write)?;
                if rng.bool() {
                    tx.get(write.table, if write.key.is_empty() { last.key } else { write.key })?;
                }
            }
            tx.get(last.table, last.key)
        });
        if matches!(drafted, Err(Error::NotANumber { .. })) {
            continue;
        }
        let committed = node.get(last.table, last.key).unwrap();
        assert_eq!(Contents::of(&drafted.unwrap().value), Contents::of(&committed));
    }
    node.crash();
    let mut log = read_transactions(&node);
    rng.shuffle(&mut log);
    apply_new(&replica, &log);
    let model = Model::of(&log);
    model.assert_matches(&node);
    model.assert_matches(&replica);
}

fn a_write_after_a_forget_in_one_draft_stands(engine: Engine) {
    let node = engine.open();
    let written = node.write(|tx| {
        tx.add("t", "k", "v", 1)?;
        tx.forget("t", "k", "request-1", "consent")?;
        tx.add("t", "k", "v", 10)
    });
    assert!(node.view().forgotten_at("t", "k").unwrap().unwrap() < written.unwrap().version);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(10));
}

fn a_conditional_write_fails_once_the_record_changes(engine: Engine) {
    let mut node = engine.open();
    let increment = |node: &applyonce::Store, revision| {
        node.write(|tx| {
            tx.add("t", "k", "v", 1)?;
            tx.get("t", "k")?;
            tx.require_unchanged("t", "k", revision)
        })
    };
    let absent = node.get("t", "k").unwrap().revision();
    increment(&node, absent).unwrap();
    assert_fails!(assert_no_change(&node, || increment(&node, absent)), Error::Changed);

    // A late write changes the record although its latest stamp stays.
    let before = node.get("t", "k").unwrap().revision();
    apply_new(&node, &[put("b", 1, "k", 10)]);
    assert_fails!(increment(&node, before), Error::Changed);
    let current = node.get("t", "k").unwrap().revision();
    node.crash();
    increment(&node, current).unwrap();
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(12));
}

fn a_local_write_wins_when_the_clock_runs_backwards(engine: Engine) {
    const NOW: u64 = 1_700_000_000_000_000;
    let mut node = engine.open_with(|builder| builder.clock(|| NOW));
    assert_eq!(node.write(|tx| tx.delete("t", "k")).unwrap().version, Version(NOW));
    apply_new(&node, &[forget("z", 1, "k").version(NOW + 1000)]);
    node = node.copy();
    node.reopen_with(|builder| builder.clock(|| 0));
    let written = node.write(|tx| tx.put("t", "k", fields! {})).unwrap();
    assert_eq!(written.version, Version(NOW + 1001));
    assert_eq!(node.get("t", "k").unwrap().state(), State::Live);
}

fn sequence_versions_take_the_next_number(engine: Engine) {
    let node = engine.open_with(|builder| builder.versions(Versions::Sequence));
    apply_new(&node, &[put("a", 41, "k", 1)]);
    assert_eq!(node.write(|tx| tx.delete("t", "k")).unwrap().version, Version(42));
}

fn a_copied_directory_never_reuses_an_identity(engine: Engine) {
    let node = engine.open();
    node.write(|tx| tx.add("t", "k", "v", 1)).unwrap();
    let mut copy = node.copy();
    copy.reopen();
    node.write(|tx| tx.add("t", "k", "v", 10)).unwrap();
    copy.write(|tx| tx.add("t", "k", "v", 100)).unwrap();
    for (from, to) in [(&node, &copy), (&copy, &node)] {
        apply_duplicates(to, &read_transactions(from)[..1]);
        apply_new(to, &read_transactions(from)[1..2]);
        assert_eq!(get_integer(to.get("t", "k"), "v"), Some(111));
    }
}

/// A virtual machine that is rolled back keeps its origin, and gets back from its peers what it
/// wrote after the snapshot.
fn a_store_that_receives_its_own_lost_writes_continues_writing(engine: Engine) {
    let node = engine.open();
    let increment = || node.write(|tx| tx.add("t", "k", "v", 1)).unwrap().identity.unwrap();
    let origin = increment().origin;
    apply_new(&node, &[put(&origin, 2, "lost", 1)]);
    assert_ne!(increment().origin, origin);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(2));
}

fn a_follower_refuses_local_writes(engine: Engine) {
    let node = engine.open_with(|builder| builder.follower());
    assert_fails!(node.write(|tx| tx.delete("t", "k")), Error::Follower);
    assert_fails!(node.submit_write(|tx| tx.delete("t", "k")).wait(), Error::Follower);
    apply_new(&node, &[put("a", 1, "k", 1)]);
}

fn a_closure_that_calls_its_store_gets_an_error(engine: Engine) {
    let node = engine.open();
    let other = engine.open();
    let outer = node.write(|tx| {
        assert_fails!(node.apply(put("a", 1, "k", 1)), Error::Reentered);
        assert_fails!(node.write(|_| Ok(())), Error::Reentered);
        assert_fails!(node.checkpoint(), Error::Reentered);
        assert_fails!(applyonce::Store::clone(&node).close(), Error::Reentered);
        other.write(|tx| tx.delete("t", "k"))?;
        assert_fails!(node.status(), Error::Reentered);
        tx.delete("t", "k")
    });
    assert!(outer.unwrap().commit.is_some());
}

fn a_closure_that_fails_or_panics_leaves_no_trace(engine: Engine) {
    let mut node = engine.open();
    let stage_then = |end: fn() -> applyonce::Result<()>| {
        node.write(|tx| {
            tx.add("t", "k", "v", 100)?;
            tx.forget("t", "other", "request-1", "consent")?;
            tx.get("t", "k")?;
            end()
        })
    };
    assert_no_change(&node, || {
        assert_fails!(stage_then(|| Err(Error::abort("no"))), Error::Aborted(_));
        let panics = AssertUnwindSafe(|| stage_then(|| panic!("the host's bug")));
        assert!(panic::catch_unwind(panics).is_err());
        assert_eq!(node.write(|tx| tx.get("t", "k")).unwrap().identity, None);
    });
    let next = node.write(|tx| tx.add("t", "k", "v", 1)).unwrap();
    assert_eq!(next.identity.unwrap().log_key, LogKey(1));
    node.reopen();
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(1));
    assert_eq!(node.view().forgotten_at("t", "other").unwrap(), None);
}
