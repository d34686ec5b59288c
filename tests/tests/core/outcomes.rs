//! The outcome that a commit returns for each write.

use applyonce::RejectionReason::{Forgotten, SequenceCollision, Tombstone};
use applyonce::WriteOutcome::{Applied, Merged, NoOp, Rejected, Superseded};
use applyonce::{
    LogKey, Op, Patch, Rejection, RejectionReason, Stamp, State, Store, Transaction, Version,
    Write, WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, get_integer, on_each_engine, read_transactions,
};

use crate::{add, delete, forget, put};

on_each_engine!(
    late_writes_are_merged_or_superseded,
    no_ops_have_an_outcome_but_no_stamp_index,
    only_a_repeat_with_the_same_version_is_a_no_op,
    a_write_below_a_tombstone_is_rejected_with_both_stamps,
    a_write_below_a_marker_is_rejected_and_never_reaches_the_disk,
    a_marker_survives_a_new_record,
    only_a_marker_rejects_a_publish,
    a_forget_is_never_rejected,
    the_status_counts_each_outcome,
);

fn apply_for_outcomes(store: &Store, transaction: Transaction) -> Vec<WriteOutcome> {
    store.apply(transaction).unwrap().writes().into()
}

fn build_stamp(origin: &str, log_key: u64, index: u32) -> Stamp {
    let version = Version(log_key);
    let log_key = LogKey(log_key);
    Stamp { version, is_forget: false, origin: origin.into(), log_key, index }
}

fn build_marker(origin: &str, log_key: u64) -> Stamp {
    Stamp { is_forget: true, ..build_stamp(origin, log_key, 0) }
}

fn build_rejection(reason: RejectionReason, write: Stamp, barrier: Stamp) -> WriteOutcome {
    Rejected(Box::new(Rejection { reason, write, barrier }))
}

fn late_writes_are_merged_or_superseded(engine: Engine) {
    let node = engine.open();
    let set = |log_key| Transaction::new("a", log_key).patch("t", "k", Patch::new().set("s", 1));
    let relocate = |log_key| Transaction::new("a", log_key).relocate("t", "k", &["local"]);
    assert_eq!(apply_for_outcomes(&node, add("a", 9, "k", 1)), [Applied]);
    assert_eq!(apply_for_outcomes(&node, put("a", 3, "k", 10)), [Merged]);
    assert_eq!(apply_for_outcomes(&node, put("a", 2, "k", 20)), [Superseded]);
    assert_eq!(apply_for_outcomes(&node, add("a", 1, "k", 100)), [Superseded]);
    assert_eq!(apply_for_outcomes(&node, set(8)), [Merged]);
    assert_eq!(apply_for_outcomes(&node, set(7)), [Superseded]);
    assert_eq!(apply_for_outcomes(&node, relocate(6)), [Applied]);
    assert_eq!(apply_for_outcomes(&node, relocate(5)), [Superseded]);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(11));
}

fn no_ops_have_an_outcome_but_no_stamp_index(engine: Engine) {
    let node = engine.open();
    let echoed = delete("a", 1, "x").delete("t", "x").delete("t", "y").delete("t", "x");
    assert_eq!(apply_for_outcomes(&node, echoed), [Applied, NoOp, Applied, NoOp]);
    assert_eq!(node.get("t", "y").unwrap().stamp(), Some(build_stamp("a", 1, 1)));
    assert_eq!(read_transactions(&node), [delete("a", 1, "x").delete("t", "y")]);
}

fn only_a_repeat_with_the_same_version_is_a_no_op(engine: Engine) {
    let node = engine.open();
    let at = |version| Write::new("t", b"k", Op::Delete).at(version);
    let deletes = delete("a", 5, "k").write(at(5)).write(at(6)).delete("u", "k");
    assert_eq!(apply_for_outcomes(&node, deletes), [Applied, NoOp, Applied, Applied]);
    assert_eq!(
        apply_for_outcomes(&node, add("a", 7, "k", 1).add("t", "k", "v", 1)),
        [Applied, Applied]
    );
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(2));
}

fn a_write_below_a_tombstone_is_rejected_with_both_stamps(engine: Engine) {
    let mut node = engine.open();
    apply_new(&node, &[delete("b", 5, "k")]);
    node.reopen();
    let late = put("a", 5, "other", 1).add("t", "k", "v", 1);
    let rejection = build_rejection(Tombstone, build_stamp("a", 5, 1), build_stamp("b", 5, 0));
    assert_eq!(apply_for_outcomes(&node, late.clone()), [Applied, rejection]);
    assert_eq!(node.get("t", "k").unwrap().state(), State::Deleted);
    assert_eq!(node.get("t", "other").unwrap().state(), State::Live);
    assert_eq!(read_transactions(&node)[1], late);
    apply_duplicates(&node, &[late]);
}

fn a_write_below_a_marker_is_rejected_and_never_reaches_the_disk(engine: Engine) {
    let mut node = engine.open();
    apply_new(&node, &[forget("a", 5, "k")]);
    for (log_key, reason) in [(4, Forgotten), (5, SequenceCollision)] {
        let late = Transaction::new("z", log_key)
            .put("t", "k", fields! { "v": "to be forgotten" })
            .put("t", "other", fields! { "v": "to be kept" });
        let rejection = build_rejection(reason, build_stamp("z", log_key, 0), build_marker("a", 5));
        assert_eq!(apply_for_outcomes(&node, late.clone()), [rejection, Applied]);
        node.crash();
        apply_duplicates(&node, &[late]);
    }
    assert_eq!(node.get("t", "k").unwrap().state(), State::Forgotten);
    assert!(node.files_contain("to be kept") && !node.files_contain("to be forgotten"));
}

fn a_marker_survives_a_new_record(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &[forget("a", 5, "k"), put("a", 6, "k", 6)]);
    let rejection = build_rejection(Forgotten, build_stamp("b", 1, 0), build_marker("a", 5));
    assert_eq!(apply_for_outcomes(&node, put("b", 1, "k", 1)), [rejection]);
    assert_eq!(node.view().forgotten_at("t", "k").unwrap(), Some(Version(5)));
}

fn only_a_marker_rejects_a_publish(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &[delete("a", 5, "deleted"), forget("a", 6, "forgotten")]);
    let messages = ["deleted", "forgotten", "absent"]
        .iter()
        .fold(Transaction::new("b", 1), |transaction, key| {
            transaction.publish("t", key, fields! { "m": 1 })
        });
    let rejection = build_rejection(Forgotten, build_stamp("b", 1, 1), build_marker("a", 6));
    assert_eq!(apply_for_outcomes(&node, messages), [Applied, rejection, Applied]);
    assert_eq!(node.get("t", "absent").unwrap().state(), State::Absent);
}

fn a_forget_is_never_rejected(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &[delete("a", 9, "k")]);
    assert_eq!(apply_for_outcomes(&node, forget("b", 5, "k")), [Merged]);
    assert_eq!(apply_for_outcomes(&node, forget("b", 4, "k")), [Superseded]);
    assert_eq!(node.view().forgotten_at("t", "k").unwrap(), Some(Version(5)));
}

fn the_status_counts_each_outcome(engine: Engine) {
    let node = engine.open();
    let echoed = delete("a", 5, "gone").delete("t", "gone");
    apply_new(&node, &[echoed.clone(), put("a", 1, "gone", 1)]);
    apply_new(&node, &[add("a", 4, "k", 1), put("a", 3, "k", 1), put("a", 2, "k", 1)]);
    apply_duplicates(&node, &[echoed, delete("a", 5, "gone")]);
    let counts = node.status().unwrap().counts;
    assert_eq!((counts.applied, counts.duplicates, counts.writes_applied), (5, 2, 2));
    assert_eq!(
        [
            counts.writes_merged,
            counts.writes_superseded,
            counts.writes_no_op,
            counts.writes_rejected
        ],
        [1; 4]
    );
}
