//! Known failure modes of replicated stores. Each runs in every order of its deliveries, with a
//! reopen after each delivery.

use std::collections::HashSet;

use applyonce::{Fields, Patch, Provenance, Residency, State, Transaction, fields};
use applyonce_tests::model::Contents;
use applyonce_tests::{Engine, on_each_engine, read_records, read_transactions};

use crate::{add, delete, forget, put};

on_each_engine!(
    a_delete_delivered_four_times_logs_once,
    a_delete_of_an_absent_key_delivered_twice_logs_once,
    an_echoed_run_of_a_known_delete_is_a_duplicate,
    a_first_delivery_with_fifty_copies_logs_one,
    a_new_log_key_that_reuses_a_version_is_a_new_delete,
    two_origins_may_use_one_log_key,
    a_later_log_key_wins_at_an_equal_version,
    put_then_delete_delivered_twice,
    delete_then_put_delivered_twice,
    delete_put_delete_delivered_twice,
    a_stub_is_not_a_tombstone,
    the_chain_walk_passes_over_a_publish,
    a_redelivered_invalidate_logs_once,
    a_redelivered_relocate_logs_once,
    a_late_delete_still_cuts_off_what_came_before_a_patch,
    a_late_add_delivered_twice_counts_once,
    a_late_put_cuts_a_counters_sum,
    a_client_clock_far_ahead_does_not_undo_a_forget,
    a_write_that_shares_a_forgets_version_fails_closed,
    a_write_after_a_forget_creates_the_record_anew,
    a_forget_below_a_later_delete_still_erases,
    a_late_put_does_not_undo_a_newer_relocate,
    a_tie_picks_one_whole_row,
    a_sparse_log_key_below_the_newest_is_not_a_duplicate,
);

fn a_delete_delivered_four_times_logs_once(engine: Engine) {
    deliver([put_original()])
        .add_deliveries(4, delete("a", 2, "k"))
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn a_delete_of_an_absent_key_delivered_twice_logs_once(engine: Engine) {
    deliver([])
        .add_deliveries(2, delete("a", 2, "k"))
        .expect_logged_writes(1)
        .assert_records(engine, []);
}

fn an_echoed_run_of_a_known_delete_is_a_duplicate(engine: Engine) {
    deliver([put_original(), delete("a", 2, "k"), build_fifty_deletes()])
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn a_first_delivery_with_fifty_copies_logs_one(engine: Engine) {
    deliver([put_original(), build_fifty_deletes()])
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn a_new_log_key_that_reuses_a_version_is_a_new_delete(engine: Engine) {
    let deletes = [2, 3].map(|log_key| delete("a", log_key, "k").version(9));
    deliver(deletes).expect_logged_writes(2).assert_records(engine, []);
}

fn two_origins_may_use_one_log_key(engine: Engine) {
    deliver([delete("a", 2, "k"), delete("b", 2, "k")])
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn a_later_log_key_wins_at_an_equal_version(engine: Engine) {
    deliver([put_original().version(9), delete("a", 2, "k").version(9)])
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn put_then_delete_delivered_twice(engine: Engine) {
    let composite = put("a", 2, "k", 2).delete("t", "k");
    deliver([put_original()])
        .add_deliveries(2, composite)
        .expect_logged_writes(3)
        .assert_records(engine, []);
}

fn delete_then_put_delivered_twice(engine: Engine) {
    let composite = delete("a", 2, "k").put("t", "k", fields! { "v": 2 });
    deliver([put_original()])
        .add_deliveries(2, composite)
        .expect_logged_writes(3)
        .assert_records(engine, [expect_live("k", 2)]);
}

fn delete_put_delete_delivered_twice(engine: Engine) {
    let composite = delete("a", 2, "k").put("t", "k", fields! { "v": 2 }).delete("t", "k");
    deliver([put_original()])
        .add_deliveries(2, composite)
        .expect_logged_writes(4)
        .assert_records(engine, []);
}

fn a_stub_is_not_a_tombstone(engine: Engine) {
    let composite = delete("a", 2, "k").invalidate("t", "k", fields! {}).delete("t", "k");
    deliver([put_original(), composite]).expect_logged_writes(4).assert_records(engine, []);
}

fn the_chain_walk_passes_over_a_publish(engine: Engine) {
    let composite = delete("a", 2, "k").publish("t", "k", fields! { "m": 1 }).delete("t", "k");
    deliver([put_original(), composite]).expect_logged_writes(3).assert_records(engine, []);
}

fn a_redelivered_invalidate_logs_once(engine: Engine) {
    let echoed = repeat_write(2, |transaction| transaction.invalidate("t", "k", fields! {}));
    let stub = expect_record("k", State::Stub, fields! {}, &[]);
    deliver([put_original()])
        .add_deliveries(3, echoed)
        .expect_logged_writes(2)
        .assert_records(engine, [stub]);
}

fn a_redelivered_relocate_logs_once(engine: Engine) {
    let echoed = repeat_write(2, |transaction| transaction.relocate("t", "k", &["far"]));
    deliver([put_original()])
        .add_deliveries(3, echoed)
        .expect_logged_writes(2)
        .assert_records(engine, [expect_relocated("k")]);
}

fn a_late_delete_still_cuts_off_what_came_before_a_patch(engine: Engine) {
    let patch = Transaction::new("c", 3).patch("t", "k", Patch::new().set("new", 1));
    let patched = expect_record("k", State::Live, fields! { "new": 1 }, &[]);
    deliver([put_original(), patch, delete("b", 2, "k")])
        .expect_logged_writes(3)
        .assert_records(engine, [patched]);
}

fn a_late_add_delivered_twice_counts_once(engine: Engine) {
    deliver([put("a", 1, "k", 10), add("a", 5, "k", 1), add("a", 6, "k", 1)])
        .add_deliveries(2, add("b", 3, "k", 100))
        .expect_logged_writes(4)
        .assert_records(engine, [expect_live("k", 112)]);
}

fn a_late_put_cuts_a_counters_sum(engine: Engine) {
    deliver([add("a", 1, "k", 1), add("a", 5, "k", 10), put("b", 3, "k", 100)])
        .expect_logged_writes(3)
        .assert_records(engine, [expect_live("k", 110)]);
}

fn a_client_clock_far_ahead_does_not_undo_a_forget(engine: Engine) {
    let in_2096 = Provenance { actor: None, client_time: Some(4_000_000_000_000_000) };
    deliver([forget("a", 2, "k"), put_original().provenance(in_2096)])
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn a_write_that_shares_a_forgets_version_fails_closed(engine: Engine) {
    deliver([forget("a", 5, "k"), put("z", 5, "k", 1)])
        .expect_logged_writes(2)
        .assert_records(engine, []);
}

fn a_write_after_a_forget_creates_the_record_anew(engine: Engine) {
    deliver([put_original(), put("a", 3, "k", 3), forget("a", 2, "k")])
        .expect_logged_writes(3)
        .assert_records(engine, [expect_live("k", 3)]);
}

fn a_forget_below_a_later_delete_still_erases(engine: Engine) {
    let scenario = deliver([put_original(), delete("a", 3, "k"), forget("b", 2, "k")]);
    scenario.expect_logged_writes(3).expect_erased_writes(1).assert_records(engine, []);
}

fn a_late_put_does_not_undo_a_newer_relocate(engine: Engine) {
    let relocate = Transaction::new("a", 3).relocate("t", "k", &["far"]);
    deliver([relocate, put("b", 2, "k", 1)])
        .expect_logged_writes(2)
        .assert_records(engine, [expect_relocated("k")]);
}

fn a_tie_picks_one_whole_row(engine: Engine) {
    let loser = Transaction::new("a", 4).put("t", "k", fields! { "other": 1 });
    deliver([put("b", 4, "k", 1), loser])
        .expect_logged_writes(2)
        .assert_records(engine, [expect_live("k", 1)]);
}

fn a_sparse_log_key_below_the_newest_is_not_a_duplicate(engine: Engine) {
    deliver([put("a", 900, "x", 1), put("a", 40, "y", 1)])
        .expect_logged_writes(2)
        .assert_records(engine, [expect_live("x", 1), expect_live("y", 1)]);
}

fn put_original() -> Transaction {
    put("a", 1, "k", 1)
}

fn build_fifty_deletes() -> Transaction {
    repeat_write(50, |transaction| transaction.delete("t", "k"))
}

fn repeat_write(copies: usize, write: impl Fn(Transaction) -> Transaction) -> Transaction {
    (0..copies).fold(Transaction::new("a", 2), |transaction, _| write(transaction))
}

type ExpectedRecord = (Vec<u8>, Contents);

fn expect_record(key: &str, state: State, fields: Fields, nodes: &[&str]) -> ExpectedRecord {
    (key.into(), Contents::new(state, fields.as_ref(), Residency::from_iter(nodes).as_ref()))
}

fn expect_live(key: &str, value: i64) -> ExpectedRecord {
    expect_record(key, State::Live, fields! { "v": value }, &[])
}

fn expect_relocated(key: &str) -> ExpectedRecord {
    expect_record(key, State::Relocated, fields! {}, &["far"])
}

#[must_use]
struct Scenario {
    deliveries: Vec<Transaction>,
    logged_writes: usize,
    erased_writes: Option<usize>,
}

fn deliver<const N: usize>(deliveries: [Transaction; N]) -> Scenario {
    Scenario { deliveries: deliveries.into(), logged_writes: 0, erased_writes: None }
}

impl Scenario {
    fn add_deliveries(mut self, times: usize, transaction: Transaction) -> Self {
        self.deliveries.extend(vec![transaction; times]);
        self
    }

    /// How many writes the whole log must hold.
    fn expect_logged_writes(self, logged_writes: usize) -> Self {
        Self { logged_writes, ..self }
    }

    fn expect_erased_writes(self, writes: usize) -> Self {
        Self { erased_writes: Some(writes), ..self }
    }

    fn assert_records<const N: usize>(self, engine: Engine, expected: [ExpectedRecord; N]) {
        for order in list_permutations(&self.deliveries) {
            let mut node = engine.open();
            let mut seen = HashSet::new();
            for transaction in &order {
                let is_new = seen.insert(transaction.identity());
                assert_eq!(node.apply(transaction).unwrap().is_applied(), is_new, "{order:#?}");
                node.reopen();
            }
            let found: Vec<_> = read_records(&node)
                .iter()
                .map(|record| (record.key().to_vec(), Contents::of(record)))
                .collect();
            assert_eq!(found, expected, "{order:#?}");
            let log = read_transactions(&node);
            let ops: Vec<_> =
                log.iter().flat_map(Transaction::writes).map(|write| write.op.name()).collect();
            assert_eq!(ops.len(), self.logged_writes, "{order:#?}");
            let erased = ops.iter().filter(|op| **op == "erased").count();
            assert!(self.erased_writes.is_none_or(|expected| expected == erased), "{order:#?}");
        }
    }
}

fn list_permutations(items: &[Transaction]) -> Vec<Vec<Transaction>> {
    if items.is_empty() {
        return vec![Vec::new()];
    }
    let mut orders = Vec::new();
    for index in (0..items.len()).filter(|&index| !items[..index].contains(&items[index])) {
        for mut order in list_permutations(&[&items[..index], &items[index + 1..]].concat()) {
            order.push(items[index].clone());
            orders.push(order);
        }
    }
    orders
}
