//! Canaries in operands, in the values that were folded from them, and in expired fields.

use applyonce::{MergeFunction, Patch, TableOptions, Transaction, Value, Version, fields};
use applyonce_tests::{Engine, TestStore, apply_new, on_each_engine};

use crate::canary::{self, Canaries, Canary};

on_each_engine!(
    a_forget_erases_operands_and_what_was_folded_from_them,
    a_forget_erases_the_fields_that_an_expiry_hides,
);

/// A store whose merge function appends bytes, so that each result contains the earlier operands.
fn open(engine: Engine) -> TestStore {
    let append = MergeFunction::new("append", |_, value, operand| match (value, operand) {
        (Some(Value::Bytes(head)), Value::Bytes(tail)) => Ok([&**head, &**tail].concat().into()),
        _ => Ok(operand.clone().into_owned()),
    });
    let options = TableOptions::new().merge(append).capture_changes();
    engine.open_with(move |builder| {
        builder.table("t", options.clone()).clock(|| 0).manual_maintenance()
    })
}

fn find_planted(store: &TestStore, planted: &Canaries) -> Canaries {
    &canary::find_on_disk(store) & planted
}

fn a_forget_erases_operands_and_what_was_folded_from_them(engine: Engine) {
    // A later set leaves the partial results above the marker in place, though they no longer count.
    for is_replaced in [false, true] {
        let store = open(engine);
        let merge_at = |version: u32| {
            let patch = Patch::new()
                .merge("text", Canary::text(version).as_str().as_bytes())
                .max("high", Canary::amount(version).as_int());
            Transaction::new("a", u64::from(version)).patch("t", "k", patch)
        };
        apply_new(&store, &Vec::from_iter((1..=200).map(merge_at)));
        if is_replaced {
            apply_new(
                &store,
                &[Transaction::new("a", 300).patch("t", "k", Patch::new().set("text", 0))],
            );
        }
        store.advance_horizon(Version(20)).unwrap();
        store.maintain().unwrap();
        store.checkpoint().unwrap();
        let plant = |versions: std::ops::RangeInclusive<u32>| -> Canaries {
            versions.flat_map(|version| [Canary::text(version), Canary::amount(version)]).collect()
        };
        assert_eq!(find_planted(&store, &plant(1..=200)), plant(1..=200));

        apply_new(&store, &[crate::forget(1, "k").version(100)]);
        store.purge().unwrap();
        assert_eq!(find_planted(&store, &plant(1..=200)), plant(101..=200));
        assert_eq!(store.verify().unwrap().problems, []);
    }
}

fn a_forget_erases_the_fields_that_an_expiry_hides(engine: Engine) {
    let store = open(engine);
    let planted = Canaries::from([Canary::text(1)]);
    apply_new(
        &store,
        &[
            Transaction::new("a", 1).put_expiring("t", "k", Canary::text(1).fields(), 5),
            Transaction::new("a", 9).add("t", "k", "n", 1),
        ],
    );
    store.checkpoint().unwrap();
    assert_eq!(find_planted(&store, &planted), planted);
    apply_new(&store, &[crate::forget(1, "k").version(7)]);
    store.purge().unwrap();
    assert_eq!(find_planted(&store, &planted), Canaries::new());
    assert_eq!(store.get("t", "k").unwrap().fields(), Some(fields! { "n": 1 }.as_ref()));
}
