//! What an install keeps, drops and refuses.

use applyonce::{Error, InstallMode, State, Store, fields};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, assert_no_change, index, on_each_engine,
    read_transactions,
};

use crate::*;

on_each_engine!(
    a_snapshot_carries_stamps_tombstones_stubs_and_receipts_but_no_fill,
    a_merge_counts_each_add_of_either_side_once,
    a_merge_names_the_writes_that_are_below_the_other_horizon,
    a_merge_names_an_unshared_delete_that_only_the_log_remembers,
    a_replace_keeps_only_markers,
    metadata_comes_from_the_side_that_is_ahead_whichever_has_the_higher_horizon,
    a_failing_hook_or_a_cut_stream_changes_nothing,
    commits_made_while_the_snapshot_is_read_are_kept,
);

fn a_snapshot_carries_stamps_tombstones_stubs_and_receipts_but_no_fill(engine: Engine) {
    let from = engine.open();
    let mut to = get_other_engine(engine).open();
    let stub = Transaction::new("a", 7).invalidate("t", "stub", fields! {});
    let sent = [put("a", 5, "live", 5), delete("a", 6, "dead"), stub];
    apply_new(&from, &sent);
    assert!(from.fill(&from.get("t", "stub").unwrap(), &fields! { "v": 1 }).unwrap());

    merge_snapshot(&from, &to);
    to.crash();
    apply_duplicates(&to, &sent);
    apply_new(&to, &[put("b", 1, "live", 1), put("b", 2, "dead", 2)]);
    assert_eq!((get_value(&to, "live"), get_state(&to, "dead")), (Some(5), State::Deleted));
    let stub = to.get("t", "stub").unwrap();
    assert_eq!((stub.state(), stub.filled()), (State::Stub, None));
}

fn a_merge_counts_each_add_of_either_side_once(engine: Engine) {
    let one = engine.open();
    let two = engine.open();
    apply_new(&one, &[add("a", 1, "k", 1), add("a", 2, "k", 10)]);
    apply_new(&two, &[add("a", 1, "k", 1), add("b", 3, "k", 100)]);
    collect_up_to(&one, 1);
    for (from, to) in [(&two, &one), (&one, &two), (&one, &two)] {
        merge_snapshot(from, to);
        assert_eq!(get_value(to, "k"), Some(111));
    }
}

#[track_caller]
fn assert_merge_names(from: &Store, to: &Store, unshared: &Transaction) {
    let bytes = take_snapshot(from);
    let result = assert_no_change(to, || to.install(bytes.as_slice(), InstallMode::Merge));
    let named = [unshared.identity()];
    assert_fails!(result, Error::UnsharedBelowHorizon { transactions, .. } if *transactions == named);
}

fn a_merge_names_the_writes_that_are_below_the_other_horizon(engine: Engine) {
    let ahead = engine.open();
    let behind_horizon = engine.open();
    ahead.advance_horizon(Version(10)).unwrap();
    apply_new(&behind_horizon, &[put("b", 10, "k", 1), put("b", 11, "fine", 1)]);
    assert_merge_names(&ahead, &behind_horizon, &put("b", 10, "k", 1));
    assert_merge_names(&behind_horizon, &ahead, &put("b", 10, "k", 1));
}

fn a_merge_names_an_unshared_delete_that_only_the_log_remembers(engine: Engine) {
    let from = engine.open();
    let to = engine.open();
    apply_new(&from, &[put("a", 1, "k", 1)]);
    apply_new(&to, &[put("a", 1, "k", 1), delete("b", 2, "k")]);
    collect_up_to(&from, 5);
    collect_up_to(&to, 5);
    assert_merge_names(&from, &to, &delete("b", 2, "k"));
}

fn a_replace_keeps_only_markers(engine: Engine) {
    let from = engine.open();
    let mut to = engine.open_with(index::install);
    apply_new(&from, &[put("a", 1, "secret", 1), put("a", 2, "theirs", 2)]);
    apply_new(&to, &[put("b", 1, "ours", 1), forget("b", 2, "secret")]);
    collect_up_to(&to, 2);

    to.install(take_snapshot(&from).as_slice(), InstallMode::Replace).unwrap();
    to.crash();
    let states = ["ours", "secret", "theirs"].map(|key| get_state(&to, key));
    assert_eq!(states, [State::Absent, State::Forgotten, State::Live]);
    assert_eq!(
        (get_receipts(&to), read_transactions(&to), get_horizon(&to)),
        (get_receipts(&from), vec![], None)
    );
    index::assert_matches_records(&to);
    apply_new(&to, &[put("b", 1, "ours", 2)]);
}

fn metadata_comes_from_the_side_that_is_ahead_whichever_has_the_higher_horizon(engine: Engine) {
    for collector in 0..2 {
        let stores @ [behind, ahead] = &[1, 2].map(|last| {
            let store = engine.open();
            let mut source = store.source("raft").unwrap().without_horizon();
            for term in 1..=last {
                source
                    .submit_with(u64::from(term), |tx| tx.set_metadata("term", Some(&[term])))
                    .unwrap();
            }
            source.flush().unwrap();
            store
        });
        stores[collector].advance_horizon(Version(1)).unwrap();
        let old = take_snapshot(behind);
        merge_snapshot(ahead, behind);
        ahead.install(old.as_slice(), InstallMode::Merge).unwrap();
        for store in stores {
            assert_eq!(store.view().metadata("term").unwrap(), Some(vec![2]));
        }
    }
}

fn a_failing_hook_or_a_cut_stream_changes_nothing(engine: Engine) {
    let from = engine.open();
    let to = engine.open_with(|builder| {
        builder.hook("failing", 1, |change, _| {
            if change.new.key() == b"bad" { Err("injected failure".into()) } else { Ok(()) }
        })
    });
    apply_new(&from, &[put("a", 1, "bad", 1)]);
    apply_new(&to, &[put("b", 1, "k", 1)]);
    let bytes = take_snapshot(&from);
    let install = |bytes: &[u8]| assert_no_change(&to, || to.install(bytes, InstallMode::Replace));
    assert_fails!(install(&bytes), Error::Hook { .. });
    assert_fails!(install(&bytes[..bytes.len() - 1]), Error::BadStream(_));
    apply_new(&to, &[put("b", 2, "k", 2)]);
}

fn commits_made_while_the_snapshot_is_read_are_kept(engine: Engine) {
    struct CommittingReader<'a>(&'a [u8], &'a Store, i64);
    impl std::io::Read for CommittingReader<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.1.write(|tx| tx.add("t", "k", "v", 1)).unwrap();
            self.2 += 1;
            self.0.read(buffer)
        }
    }
    let from = engine.open();
    let to = engine.open_with(index::install);
    apply_new(&from, &[add("a", 1, "k", 1000)]);
    let bytes = take_snapshot(&from);
    let mut input = CommittingReader(&bytes, &to, 0);
    to.install(&mut input, InstallMode::Merge).unwrap();
    assert_eq!(get_value(&to, "k"), Some(1000 + input.2));
    index::assert_matches_records(&to);
}
