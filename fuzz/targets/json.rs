//! The JSON reader. Whatever it accepts must print, and read back as the same.
#![no_main]

use applyonce::{Fields, Limits, Patch, Transaction, Value};
use applyonce_fuzz::{generate_transactions, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_corpus(), |input: &[u8]| {
    let Ok(text) = str::from_utf8(input) else { return };
    match Transaction::from_json(text) {
        Ok(transaction) if Limits::default().validate(transaction.as_bytes()).is_ok() => {
            let printed = print_to_string(|out| transaction.write_json(out));
            assert_eq!(Transaction::from_json(&printed).unwrap(), transaction);
        }
        Ok(_) => {}
        Err(error) => _ = error.to_string(),
    }
    if let Ok(fields) = Fields::from_json(text) {
        assert_eq!(Fields::from_json(&print_to_string(|out| fields.write_json(out))).unwrap(), fields);
    }
    _ = Patch::from_json(text);
    if let Ok(value) = Value::json(text) {
        Limits::default().check_value(&value).unwrap();
        assert_eq!(Value::json(&print_to_string(|out| value.write_json(out))).unwrap(), value);
    }
});

fn print_to_string(print: impl FnOnce(&mut Vec<u8>)) -> String {
    let mut out = Vec::new();
    print(&mut out);
    String::from_utf8(out).unwrap()
}

fn write_corpus() {
    let lines = (0..20)
        .flat_map(generate_transactions)
        .map(|transaction| print_to_string(|out| transaction.write_json(out)));
    let others = [
        r#"{"b":[1.0e-2,-0,{"z":"\ud83d\ude00\n","a":null}],"a":{"$base64":"AAE="}}"#,
        r#"{"set":{"s":"v"},"unset":["t"],"add":{"n":-2}}"#,
        r#"{"origin":"a","log_key":2,"provenance":{"actor":"x","client_time":-1},"writes":[
            {"op":"erased","table":"t","key":"k","forgotten_at":3}]}"#,
    ];
    write_seeds("json", lines.chain(others.map(Into::into)).map(String::into_bytes));
}
