//! Serde types as records, and the values that `fields!` takes.

use std::collections::BTreeMap;

use applyonce::{Error, Fields, Invalid, Number, Patch, Transaction, Value, fields};
use applyonce_tests::{Engine, assert_fails, assert_no_change, on_each_engine};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::json;

on_each_engine!(
    a_row_round_trips_through_a_replica,
    floats_that_json_lacks_are_rejected,
    fields_can_be_written_back,
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Point,
    Circle(f32),
    Line(i8, i8),
    Image { pixels: ByteBuf },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row {
    text: String,
    bytes: ByteBuf,
    plain_bytes: Vec<u8>,
    unsigned: u64,
    wide: (i128, u128),
    float: f64,
    price: Number,
    missing: Option<String>,
    shapes: Vec<Shape>,
    by_number: BTreeMap<u64, Vec<Number>>,
    document: serde_json::Value,
}

fn build_row() -> Row {
    let pixels = ByteBuf::from([0, 255]);
    Row {
        text: "a \"quoted\"\n\u{1f600}".into(),
        bytes: pixels.clone(),
        plain_bytes: vec![1, 2],
        unsigned: u64::MAX,
        wide: (i128::MIN, u128::MAX),
        float: 0.1 + 0.2,
        price: "12345678901234567890.123456789".parse().unwrap(),
        missing: None,
        shapes: vec![Shape::Point, Shape::Circle(0.1), Shape::Line(-1, 1), Shape::Image { pixels }],
        by_number: [(9, vec![]), (10, vec![7.into()]), (u64::MAX, vec![])].into(),
        document: json!({"z": [null, true], "a": {}}),
    }
}

fn a_row_round_trips_through_a_replica(engine: Engine) {
    let store = engine.open();
    let mut row = build_row();
    let written = store.write(|tx| {
        tx.put_row("t", "k", &row)?;
        tx.get_row::<Row>("t", "k")
    });
    assert_eq!(written.unwrap().value.unwrap(), row);
    let expected = r#"{
        "text": "a \"quoted\"\n😀", "bytes": {"$base64": "AP8="}, "plain_bytes": [1, 2],
        "unsigned": 18446744073709551615, "float": 0.30000000000000004,
        "wide": [-170141183460469231731687303715884105728, 340282366920938463463374607431768211455],
        "price": 12345678901234567890.123456789, "missing": null,
        "shapes": ["Point", {"Circle": 0.1}, {"Line": [-1, 1]},
                   {"Image": {"pixels": {"$base64": "AP8="}}}],
        "by_number": {"9": [], "10": [7], "18446744073709551615": []},
        "document": {"a": {}, "z": [null, true]}}"#;
    let expected = Fields::from_json(expected).unwrap();
    assert_eq!(store.get("t", "k").unwrap().fields(), Some(expected.as_ref()));

    let cent: Number = "0.01".parse().unwrap();
    store.write(|tx| tx.patch("t", "k", Patch::new().add_number("price", cent.clone()))).unwrap();
    row.price = &row.price + &cent;
    let replica = engine.open();
    applyonce_tests::apply_new(&replica, &applyonce_tests::read_transactions(&store));
    assert_eq!(replica.view().get_row("t", "k").unwrap(), Some(row));
    assert_eq!(replica.get_row::<Row>("t", "absent").unwrap(), None);
}

#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(row: T) {
    assert_eq!(Fields::from_row(&row).unwrap().as_ref().to_row::<T>().unwrap(), row);
}

#[test]
fn serde_attributes_and_maps_round_trip() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Event {
        Upload {
            body: ByteBuf,
            #[serde(flatten)]
            headers: BTreeMap<String, u64>,
        },
    }
    assert_round_trip(Event::Upload { body: vec![0].into(), headers: [("a".into(), 1)].into() });
    assert_round_trip(Shape::Image { pixels: vec![1].into() });
    assert_round_trip(Shape::Line(1, 2));
    assert_round_trip(Shape::Circle(f32::MAX));
    assert_round_trip(json!({"a": [1, 2.5], "b": "text"}));
    assert_round_trip(BTreeMap::from([(
        1,
        BTreeMap::from([("$base64".to_owned(), "AA==".to_owned())]),
    )]));
}

#[test]
fn every_float_round_trips_exactly() {
    let mut random = fastrand::Rng::with_seed(1);
    let random_floats = std::iter::repeat_with(|| f64::from_bits(random.u64(..))).take(10_000);
    for float in [-0.0, 1.0, f64::MAX, 5e-324].into_iter().chain(random_floats) {
        if float.is_finite() {
            let value = Value::from(float);
            applyonce::Limits::default().check_value(&value).unwrap();
            assert_eq!(Value::from_typed(&float).unwrap(), value);
            assert_eq!(value.to_typed::<f64>().unwrap().to_bits(), float.to_bits());
            assert_eq!(value.as_f64().unwrap().to_bits(), float.to_bits());
        }
    }
}

#[test]
fn a_row_can_borrow_and_ignore_fields() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Borrowed<'a> {
        name: &'a str,
        body: &'a [u8],
        copy: Vec<u8>,
        absent: Option<u8>,
    }
    let fields = fields! { "name": "ada", "body": vec![1], "copy": vec![2], "other": 1.5 };
    let expected = Borrowed { name: "ada", body: &[1], copy: vec![2], absent: None };
    assert_eq!(fields.as_ref().to_row(), Ok(expected));
}

#[track_caller]
fn assert_read_error<T: DeserializeOwned + std::fmt::Debug>(json: &str, expected: &str) {
    #[derive(Debug, Deserialize)]
    #[expect(dead_code, reason = "only the conversion is tested")]
    struct Wrapper<T> {
        v: T,
    }
    let error = Fields::from_json(json).unwrap().as_ref().to_row::<Wrapper<T>>().unwrap_err();
    assert_eq!(error.field(), Some("v"));
    assert_eq!(error.to_string(), format!("field \"v\": {expected}"));
}

#[test]
fn errors_name_the_field_and_no_value() {
    #[derive(Debug, Deserialize)]
    #[serde(try_from = "String")]
    struct Email;
    impl TryFrom<String> for Email {
        type Error = String;
        fn try_from(text: String) -> Result<Self, String> {
            Err(format!("{text} is not an email address"))
        }
    }
    assert_read_error::<u8>(r#"{"v":"SECRET"}"#, "expected u8, found a string");
    assert_read_error::<u8>(r#"{"v":777}"#, "found an integer that is not valid for u8");
    assert_read_error::<i64>(r#"{"v":7.5}"#, "expected i64, found a number");
    assert_read_error::<f32>(r#"{"v":1e77}"#, "the number is outside the range of f32");
    assert_read_error::<f64>(r#"{"v":1e777}"#, "the number is outside the range of f64");
    assert_read_error::<(u8,)>(r#"{"v":[7,7]}"#, "the array has more items than its type");
    assert_read_error::<Number>(r#"{"v":"SECRET"}"#, "expected a number, found another value");
    assert_read_error::<u8>("{}", "it is missing");
    assert_read_error::<Shape>(r#"{"v":{"Image":{}}}"#, "member \"pixels\": it is missing");
    assert_read_error::<BTreeMap<u8, u8>>(r#"{"v":{"SECRET":1}}"#, "expected u8, found a string");
    assert_read_error::<Shape>(
        r#"{"v":"SECRET"}"#,
        r#"unknown variant; expected one of ["Point", "Circle", "Line", "Image"]"#,
    );
    assert_read_error::<Email>(
        r#"{"v":"SECRET"}"#,
        "the type's serde implementation rejected the value",
    );

    let error = Fields::from_row(&[1, 2]).unwrap_err();
    assert_eq!(error.to_string(), "a row must be a struct or a map");
    let nest = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    Fields::from_row(&json!({"v": nest(100)})).unwrap();
    assert_eq!(Fields::from_row(&json!({"v": nest(101)})).unwrap_err().field(), Some("v"));
}

#[test]
fn fields_takes_floats_wide_integers_options_and_references() {
    let name = String::from("ada");
    let nickname = Some(name.clone());
    let fields = fields! {
        "float": 1.0, "small": 7_u64, "large": u64::MAX, "count": name.len(), "name": &name,
        "some": Some(2.5), "none": None::<i64>, "nickname": &nickname,
    };
    let expected = r#"{"float":1.0,"small":7,"large":18446744073709551615,"count":3,"name":"ada",
        "some":2.5,"none":null,"nickname":"ada"}"#;
    assert_eq!(fields, Fields::from_json(expected).unwrap());
}

fn floats_that_json_lacks_are_rejected(engine: Engine) {
    let store = engine.open();
    for float in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
        assert_no_change(&store, || {
            let put = store.write(|tx| tx.put("t", "k", fields! { "v": float }));
            assert_fails!(put, Error::Invalid(Invalid::NotFinite));
            let patch =
                Transaction::new("a", 1).patch("t", "k", Patch::new().set("v", float as f32));
            assert!(store.apply(patch).unwrap_err().to_string().contains("NaN or infinite"));

            let row = Row { shapes: vec![Shape::Circle(float as f32)], ..build_row() };
            let put = store.write(|tx| tx.put_row("t", "k", &row));
            assert_fails!(put, Error::Row(error) if error.field() == Some("shapes"));
        });
    }
}

fn fields_can_be_written_back(engine: Engine) {
    let store = engine.open();
    store.write(|tx| tx.put_row("t", "original", &build_row())).unwrap();
    let original = store.get("t", "original").unwrap();
    let fields = original.fields().unwrap();
    store.write(|tx| tx.put("t", "local", fields)).unwrap();
    store.apply(Transaction::new("a", 1).put("t", "replicated", fields)).unwrap();
    for key in ["local", "replicated"] {
        assert_eq!(store.get("t", key).unwrap().fields(), Some(fields));
    }
}
