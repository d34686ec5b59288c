//! Lookups, ranges and prefixes, on views and in drafts.

use std::ops::{Bound, RangeBounds};

use applyonce::index::{Index, IndexScan};
use applyonce::{Error, Limits, Patch, Store, Transaction, Value, fields};
use applyonce_tests::declared_indexes::compare_values;
use applyonce_tests::transactions::put;
use applyonce_tests::{Engine, apply_new, assert_fails, assert_no_change, on_each_engine};
use fastrand::Rng;

use crate::{BY_V, assert_consistent, define_index, list_keys, open_with_index, parse_json};

on_each_engine!(
    numbers_sort_by_exact_value,
    a_scan_narrows_one_field_after_another,
    an_invalid_scan_is_an_error,
    long_values_sort_and_page_like_short_ones,
    paging_continues_when_the_last_record_is_gone,
    stubs_are_indexed_and_withheld_fields_are_not,
    a_draft_reads_its_own_writes,
    an_unchanged_value_writes_no_row,
);

fn numbers_sort_by_exact_value(engine: Engine) {
    let node = open_with_index(engine, define_index());
    let ascending = ["null", "-10", "-9.5", "0.1", "1", "1.0", "10e-1", "2", "10", "1e30", "\"1\""];
    for text in ascending {
        node.write(|tx| tx.put("t", text, fields! { "v": parse_json(text) })).unwrap();
    }
    let scan = || node.view().index(BY_V).unwrap();
    assert_eq!(list_keys(scan()), ascending);
    assert_eq!(list_keys(scan().equal(1)), ["1", "1.0", "10e-1"]);
    assert_eq!(list_keys(scan().equal(parse_json("1.00")).reverse().take(2)), ["10e-1", "1.0"]);
    assert_eq!(list_keys(scan().range(1..10)), ["1", "1.0", "10e-1", "2"]);
    assert_eq!(list_keys(scan().range(2..)), ["2", "10", "1e30"]);
    assert_eq!(list_keys(scan().range(..=-10)), ["-10"]);
    assert_eq!(list_keys(scan().equal("1")), ["\"1\""]);
}

fn a_scan_narrows_one_field_after_another(engine: Engine) {
    let node = open_with_index(engine, Index::new("people", "t", ["city", "age"]));
    let people = Transaction::new("a", 1)
        .put("t", "ada", fields! { "city": "Oslo", "age": 36 })
        .put("t", "bob", fields! { "city": "Oslo", "age": 9 })
        .put("t", "cy", fields! { "city": "Oslo" })
        .put("t", "di", fields! { "city": "Os", "age": 50 })
        .put("t", "ed", fields! { "age": 20 })
        .put("t", "unindexed", fields! { "name": "x" })
        .put("other", "ada", fields! { "city": "Oslo", "age": 1 });
    apply_new(&node, &[people]);
    let scan = || node.view().index("people").unwrap();
    assert_eq!(list_keys(scan()), ["ed", "di", "cy", "bob", "ada"]);
    assert_eq!(list_keys(scan().equal("Oslo")), ["cy", "bob", "ada"]);
    assert_eq!(list_keys(scan().equal("Oslo").equal(9)), ["bob"]);
    assert_eq!(list_keys(scan().equal("Oslo").range(..18)), ["bob"]);
    assert_eq!(list_keys(scan().equal("Oslo").equal(parse_json("null"))), ["cy"]);
    assert_eq!(list_keys(scan().prefix("Os").reverse()), ["ada", "bob", "cy", "di"]);
    assert_eq!(list_keys(scan().range(..="Os")), ["di"]);
    assert_consistent(&node);
}

fn an_invalid_scan_is_an_error(engine: Engine) {
    let node = open_with_index(engine, define_index());
    let scan = || node.view().index(BY_V).unwrap();
    let invalid = [
        scan().equal(1).equal(2),
        scan().equal(1).range(2..),
        scan().prefix(1),
        scan().after(b""),
        scan().after(b"\xff\xffkey"),
    ];
    for mut scan in invalid {
        assert_fails!(scan.next().unwrap(), Error::InvalidIndex { .. });
        assert!(scan.next().is_none());
    }
    assert_fails!(node.view().index("other"), Error::UnknownIndex(_));
    assert_fails!(node.view().violations(BY_V), Error::InvalidIndex { .. });
}

/// The keys of `build_scan`, read two at a time from new views.
fn read_pages(build_scan: impl Fn() -> IndexScan<'static>) -> Vec<String> {
    let mut keys = Vec::new();
    let mut scan = build_scan().take(2);
    loop {
        let page = list_keys(scan.by_ref());
        if page.is_empty() {
            return keys;
        }
        keys.extend(page);
        scan = build_scan().after(&scan.get_position().unwrap()).take(2);
    }
}

/// A string whose length is around that of the longest whole sort key, or far above.
fn generate_long_text(rng: &mut Rng) -> String {
    let length = rng.choice([0, 796, 797, 798, 799, 800, 3000]).unwrap();
    let suffix: String = (0..rng.usize(..3)).filter_map(|_| rng.choice(['\0', 'y'])).collect();
    "x".repeat(length) + &suffix
}

fn long_values_sort_and_page_like_short_ones(engine: Engine) {
    let mut rng = Rng::with_seed(1);
    let node = open_with_index(engine, define_index());
    node.create_index(Index::new("pairs", "t", ["v", "n"]).unique()).unwrap();
    let mut rows = Vec::new();
    for log_key in 1..=60 {
        let key = format!("{log_key:02}{}", "k".repeat(Limits::KEY_BYTES - 2));
        let text = generate_long_text(&mut rng);
        let fields = fields! { "v": text.as_str(), "n": rng.i64(0..2) };
        apply_new(&node, &[Transaction::new("a", log_key).put("t", &key, fields)]);
        rows.push((Value::from(text), key));
    }
    node.checkpoint().unwrap();
    assert_consistent(&node);
    rows.sort_by(|left, right| compare_values(&left.0, &right.0));

    let assert_scan = |narrow: &dyn Fn(IndexScan<'static>) -> IndexScan<'static>,
                       is_match: &dyn Fn(&str) -> bool| {
        let matching = rows.iter().filter(|(value, _)| is_match(&value.as_str().unwrap()));
        let mut expected: Vec<_> = matching.map(|(_, key)| key.clone()).collect();
        let build_scan = || narrow(node.view().index(BY_V).unwrap());
        assert!(list_keys(build_scan()) == expected && read_pages(build_scan) == expected);
        expected.reverse();
        assert!(read_pages(|| build_scan().reverse()) == expected);
    };
    for _ in 0..25 {
        let [low, high] = [(); 2].map(|()| generate_long_text(&mut rng));
        let [low, high] = [low.as_str(), high.as_str()];
        assert_scan(&|scan| scan.equal(low), &|text| text == low);
        assert_scan(&|scan| scan.prefix(low), &|text| text.starts_with(low));
        assert_scan(&|scan| scan.range(low..high), &|text| (low..high).contains(&text));
        let bounds = (Bound::Excluded(low), Bound::Included(high));
        assert_scan(&|scan| scan.range::<&str>(bounds), &|text| {
            RangeBounds::<&str>::contains(&bounds, &text)
        });
    }
}

fn paging_continues_when_the_last_record_is_gone(engine: Engine) {
    for length in [1, 2000] {
        let node = open_with_index(engine, define_index());
        for key in ["a", "b", "c"] {
            node.write(|tx| tx.put("t", key, fields! { "v": "x".repeat(length) + key })).unwrap();
        }
        let mut scan = node.view().index(BY_V).unwrap().take(1);
        assert_eq!(list_keys(scan.by_ref()), ["a"]);
        node.write(|tx| tx.delete("t", "a")).unwrap();
        let resumed = node.view().index(BY_V).unwrap().after(&scan.get_position().unwrap());
        assert_eq!(list_keys(resumed), ["b", "c"]);
    }
}

fn stubs_are_indexed_and_withheld_fields_are_not(engine: Engine) {
    let node = open_with_index(engine, define_index());
    let look_up = |value: i64| list_keys(node.view().index(BY_V).unwrap().equal(value));
    let stub = Transaction::new("a", 2).invalidate("t", "k", fields! { "v": 2 });
    apply_new(&node, &[put("a", 1, "k", 1), stub]);
    assert!(node.fill(&node.get("t", "k").unwrap(), &fields! { "v": 3 }).unwrap());
    assert_eq!([look_up(1), look_up(2), look_up(3)], [vec![], vec!["k"], vec![]]);
    apply_new(&node, &[Transaction::new("a", 3).relocate("t", "k", &["far"])]);
    assert!(look_up(2).is_empty());
    assert_consistent(&node);
}

fn a_draft_reads_its_own_writes(engine: Engine) {
    let node = open_with_index(engine, Index::new("pairs", "t", ["v", "w"]));
    apply_new(&node, &[put("a", 1, "a", 1), put("a", 2, "b", 2), put("a", 3, "c", 3)]);
    let edit = |tx: &mut applyonce::Draft| {
        tx.add("t", "a", "v", 10)?;
        tx.delete("t", "b")?;
        tx.put("t", "d", fields! { "v": 0 })?;
        assert_eq!(list_keys(tx.index("pairs")?), ["d", "c", "a"]);
        assert!(list_keys(tx.index("pairs")?.equal(1)).is_empty());
        tx.set_identity("host", 1, None)?;
        assert_eq!(list_keys(tx.index("pairs")?), ["d", "c", "a"]);
        tx.add("t", "a", "v", -10)?;
        assert_eq!(list_keys(tx.index("pairs")?.range(1..).reverse()), ["c", "a"]);
        tx.truncate("t")?;
        tx.patch("t", "c", Patch::new().set("w", 1))?;
        assert_eq!(list_keys(tx.index("pairs")?), ["c"]);
        assert!(list_keys(tx.index("pairs")?.equal(3)).is_empty());
        Ok(())
    };
    let aborted = |tx: &mut applyonce::Draft| edit(tx).and(Err::<(), _>(Error::abort("no")));
    assert_fails!(assert_no_change(&node, || node.write(aborted)), Error::Aborted(_));
    node.write(|tx| tx.put("other", "k", fields! {})).unwrap();
    assert_consistent(&node);
    node.write(edit).unwrap();
    assert_consistent(&node);
}

fn an_unchanged_value_writes_no_row(engine: Engine) {
    let node = open_with_index(engine, define_index());
    // Index rows are logged in an entry of their own, which takes a position.
    let count_entries = |store: &Store, transaction| {
        let before = store.view().position().unwrap();
        apply_new(store, &[transaction]);
        store.view().position().unwrap().0 - before.0
    };
    let respelled = fields! { "v": parse_json("1.0"), "other": 2 };
    assert_eq!(count_entries(&node, put("a", 1, "k", 1)), 2);
    assert_eq!(count_entries(&node, Transaction::new("a", 2).add("t", "k", "other", 1)), 1);
    assert_eq!(count_entries(&node, Transaction::new("a", 3).put("t", "k", respelled)), 1);
    assert_eq!(count_entries(&node, put("a", 4, "k", 2)), 2);
}
