//! Order-preserving keys, and listing and dropping tables.

use applyonce::index::Index;
use applyonce::key::{self, KeyError};
use applyonce::{Error, State, Store, TableOptions, Transaction, fields};
use applyonce_tests::{Engine, apply_new, assert_fails, on_each_engine, read_transactions};
use serde::{Deserialize, Serialize};

on_each_engine!(
    tuple_keys_work_with_prefix_and_range_scans,
    tables_are_listed_and_dropped,
    a_drop_empties_indexes_and_keeps_declarations
);

type Tuple = (i128, String, Vec<u8>, bool, u128);

fn generate_tuple(random: &mut fastrand::Rng) -> Tuple {
    // Few distinct values, so that later parts often decide the order.
    let signed = [i128::MIN, -257, -256, -255, -1, 0, 1, 255, 256, i128::MAX][random.usize(..10)];
    let text = (0..random.usize(..3)).map(|_| ['\0', '\u{1}', 'é'][random.usize(..3)]).collect();
    let bytes = (0..random.usize(..3)).map(|_| [0, 1, 255][random.usize(..3)]).collect();
    (signed, text, bytes, random.bool(), random.u128(..) >> random.u32(..128))
}

#[test]
fn keys_sort_as_their_values_and_decode_again() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut tuples = Vec::from_iter((0..5000).map(|_| generate_tuple(&mut random)));
    tuples.sort();
    for [left, right] in tuples.array_windows() {
        let encoded = key::encode(right);
        assert_eq!(key::encode(left).cmp(&encoded), left.cmp(right));
        assert_eq!(key::decode::<Tuple>(&encoded).as_ref(), Ok(right));
        let has_prefix = encoded.starts_with(&key::encode((left.0, &left.1)));
        assert_eq!(has_prefix, (left.0, &left.1) == (right.0, &right.1));
    }
}

#[test]
fn the_key_encoding_is_stable_and_independent_of_integer_width() {
    let encoded = key::encode((0, 256, -1, "a\0", [7_u8], true));
    assert_eq!(*encoded, *b"\x30\x32\x01\x00\x2f\xfe\x02a\0\xff\0\0\x01\x07\0\0\x04");
    assert_eq!(key::encode(7_i32), key::encode(7_u64));
    assert_eq!(key::decode::<u8>(key::encode(256)), Err(KeyError::OutOfRange("u8")));
    assert_eq!(key::decode::<u64>(key::encode(-1)), Err(KeyError::OutOfRange("u64")));
    assert_eq!(key::decode::<u64>(key::encode("7")), Err(KeyError::Expected("u64")));
    assert_eq!(key::decode::<u64>(key::encode((7, 7))), Err(KeyError::TrailingParts));
}

#[test]
fn only_the_canonical_encoding_decodes() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let mut bytes = Vec::from(key::encode(generate_tuple(&mut random)));
        let index = random.usize(..bytes.len());
        bytes[index] = [0, 255, random.u8(..)][random.usize(..3)];
        if let Ok(tuple) = key::decode::<Tuple>(&bytes) {
            assert_eq!(*key::encode(tuple), *bytes);
        }
        assert!(key::decode::<Tuple>(&bytes[..index]).is_err());
    }
}

fn tuple_keys_work_with_prefix_and_range_scans(engine: Engine) {
    #[derive(Debug, Serialize, Deserialize)]
    struct Order {
        total: i64,
    }
    let store = engine.open();
    for customer in ["ad", "ada", "adam"] {
        for number in [300, -5, 10, 9] {
            let key = key::encode((customer, number));
            store.write(|tx| tx.put_row("orders", key, &Order { total: number * 2 })).unwrap();
        }
    }
    let list_numbers = |scan: applyonce::Scan<'static, applyonce::Record>| {
        let rows = scan.into_rows::<(String, i64), Order>().map(Result::unwrap);
        Vec::from_iter(rows.map(|((customer, number), order)| {
            assert_eq!((&*customer, order.total), ("ada", number * 2));
            number
        }))
    };
    let scan = || store.view().scan("orders");
    assert_eq!(list_numbers(scan().prefix(key::encode("ada"))), [-5, 9, 10, 300]);
    let range = key::encode(("ada", 0))..=key::encode(("ada", 10));
    assert_eq!(list_numbers(scan().range(range).reverse()), [10, 9]);
    assert_fails!(scan().into_rows::<u64, Order>().next().unwrap(), Error::Key(_));
}

fn list_tables(store: &Store) -> Vec<String> {
    store.view().list_tables().unwrap()
}

fn tables_are_listed_and_dropped(engine: Engine) {
    let store = engine.open();
    assert!(list_tables(&store).is_empty());
    let mut transaction = Transaction::new("a", 5).delete("a", "first").delete("only deleted", "k");
    for table in ["é", "ab", "a", "a\0"] {
        transaction = transaction.put(table, "k", fields! {}).put(table, [255], fields! {});
    }
    store.apply(transaction).unwrap();
    store.checkpoint().unwrap();
    assert_eq!(list_tables(&store), ["a", "a\0", "ab", "é"]);

    store.drop_table("a").unwrap();
    let replica = engine.open();
    apply_new(&replica, &read_transactions(&store));
    for store in [&store, &replica] {
        store.apply(Transaction::new("a", 4).put("a", "late", fields! {})).unwrap();
        assert_eq!(store.get("a", "late").unwrap().state(), State::Deleted);
        assert_eq!(list_tables(store), ["a\0", "ab", "é"]);
    }
    store.write(|tx| tx.put("a", "new", fields! {})).unwrap();
    assert_eq!(list_tables(&store)[0], "a");
}

fn a_drop_empties_indexes_and_keeps_declarations(engine: Engine) {
    let store = engine.open();
    store.set_table_options("t", TableOptions::new().update_only()).unwrap();
    store.create_index(Index::new("by_v", "t", ["v"]).unique()).unwrap();
    let put = |key| store.write(|tx| tx.put("t", key, fields! { "v": 1 }));
    put("first").unwrap();
    store.drop_table("t").unwrap();
    assert_eq!(store.view().index("by_v").unwrap().equal(1).count(), 0);

    put("second").unwrap();
    assert_fails!(put("third"), Error::UniqueViolation { .. });
    assert!(store.view().table_options().unwrap()["t"].is_update_only());
}
