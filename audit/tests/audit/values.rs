//! The canonical form of JSON values.

use applyonce_audit::{Invalid, Limits, Value};

#[test]
fn spellings_of_one_value_become_one_text() {
    for (spelling, canonical) in [
        (" [ 1 ,\n\t2 , [ ] , { } ] ", "[1,2,[],{}]"),
        (r#"{"b": {"d": 1, "c": 2}, "a": null}"#, r#"{"a":null,"b":{"c":2,"d":1}}"#),
        (r#""\u0041\/\u00e9\ud83d\ude00""#, "\"A/é😀\""),
        (r#""\u000a\u001F\u0022\\""#, r#""\n\u001f\"\\""#),
        (r#"{"\u0062": 1, "a": " , ] \" "}"#, r#"{"a":" , ] \" ","b":1}"#),
        (r#"[ "\ud800" ]"#, r#"["\ud800"]"#),
    ] {
        let value = Value::json(spelling).unwrap();
        assert_eq!(value, Value::Json(canonical.into()));
        assert_eq!(Limits::default().check_value(&value), Ok(()));
    }
}

#[test]
fn only_a_whole_number_of_64_bits_is_an_integer() {
    for number in [0, -1, i64::MIN, i64::MAX] {
        assert_eq!(Value::json(&format!(" {number} ")), Ok(Value::Int(number)));
    }
    for text in ["1.0", "1e0", "-0", "true", "\"1\"", "9223372036854775808", "[1e999,0.10]"] {
        assert_eq!(Value::json(text), Ok(Value::Json(text.into())));
    }
}

#[test]
fn an_object_with_only_base64_is_bytes() {
    for text in [r#"{"$base64":"/w=="}"#, r#"{ "\u0024base64" : "\/w==" }"#] {
        assert_eq!(Value::json(text), Ok(vec![0xff].into()));
    }
    for text in [r#"{"$base64":"/w==","a":1}"#, r#"[{"$base64":"/w=="}]"#] {
        assert_eq!(Value::json(text), Ok(Value::Json(text.into())));
    }
    for text in [r#"{"$base64":"/w"}"#, r#"{"$base64":"_w=="}"#, r#"{"$base64":1}"#] {
        assert_eq!(Value::json(text), Err(Invalid::Base64));
    }
}

#[test]
fn a_repeated_member_is_rejected_in_any_spelling() {
    for text in [r#"{"a":1,"a":1}"#, r#"[{"a":1,"b":2,"\u0061":3}]"#] {
        assert_eq!(Value::json(text), Err(Invalid::Repeated("a".into())));
    }
}

#[test]
fn invalid_json_is_rejected() {
    for text in ["", "+1", "01", "[1,]", "{\"a\"}", "\"", "\"\n\"", "1 2", "\"\\x\""] {
        assert_eq!(Value::json(text), Err(Invalid::Json), "{text}");
    }
    assert_eq!(Value::json("NaN"), Err(Invalid::NotFinite));
}

#[test]
fn any_string_round_trips() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let characters = ['a', '"', '\\', '/', '\n', '\0', '\u{7f}', 'é', '😀', ' '];
    for _ in 0..1000 {
        let text: String = (0..rng.usize(..6)).filter_map(|_| rng.choice(characters)).collect();
        let value = Value::from(text.as_str());
        assert_eq!(value.as_str().as_deref(), Some(text.as_str()));
        assert_eq!(Limits::default().check_value(&value), Ok(()));
    }
}

#[test]
fn a_lone_surrogate_beside_a_raw_control_character_stays_valid_as_format_1_stored_it() {
    let stored = "[\"\\ud800\u{202e}\"]";
    assert_eq!(Value::json(stored).unwrap(), Value::Json(r#"["\ud800\u202e"]"#.into()));
    assert_eq!(Limits::default().check_value(&Value::Json(stored.into())), Ok(()));
    let with_space = Value::Json(stored.replace('[', "[ ").into());
    assert_eq!(Limits::default().check_value(&with_space), Err(Invalid::NotCanonical));
}
