//! The JSON of `add` and `once`, with malformed and extreme input.

use applyonce_audit::{Invalid, JsonError, Number, Patch, Value};

fn parse_amount(amount: &str) -> Result<Patch, JsonError> {
    Patch::from_json(&format!(r#"{{"add":{{"n":{amount}}}}}"#))
}

#[test]
fn an_amount_outside_the_limits_is_rejected() {
    let long_integer = "9".repeat(1 << 20);
    let huge_exponent = format!("1e{}", "9".repeat(100));
    let extremes = ["1e9223372036854775807", "1e-9223372036854775808", "0.1e-9223372036854775807"];
    let others = ["1e38", "1e-39", "null", "\"1\"", "[1]", &long_integer, &huge_exponent];
    for amount in extremes.into_iter().chain(others) {
        assert_eq!(parse_amount(amount), Err(Invalid::Operand.into()));
        assert_eq!(amount.parse::<Number>(), Err(Invalid::Operand));
    }
    for amount in extremes {
        assert_eq!(Number::from_value(&Value::json(amount).unwrap()), None);
    }
    assert_eq!(parse_amount("2.50E+1"), Ok(Patch::new().add("n", 25)));
}

#[test]
fn a_token_hash_has_exactly_32_hexadecimal_digits() {
    let parse_hash = |hash: &str| {
        let token = format!(r#"{{"hash":"{hash}","until":1}}"#);
        Patch::from_json(&format!(r#"{{"add":{{"n":1}},"once":{{"n":{token}}}}}"#))
    };
    let digits = "0123456789abcdef".repeat(2);
    assert!(parse_hash(&digits).is_ok());
    for hash in ["", "1", &digits[1..], &format!("+{}", &digits[1..]), &format!("0{digits}")] {
        assert!(matches!(parse_hash(hash), Err(JsonError::Type { .. })), "{hash}");
    }
}
