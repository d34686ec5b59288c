//! The transaction decoder and the validator. What they accept must survive a trip through JSON.
#![no_main]

use applyonce::{Limits, Transaction};
use applyonce_fuzz::{generate_transactions, write_seeds};

libfuzzer_sys::fuzz_target!(init: write_corpus(), |input: &[u8]| decode(input));

fn decode(encoded: &[u8]) {
    let Ok(transaction) = Transaction::decode(encoded.into()) else { return };
    let mut json = Vec::new();
    transaction.write_json(&mut json);
    match Limits::default().validate(encoded) {
        Ok(valid) => {
            let again = Transaction::from_json(str::from_utf8(&json).unwrap()).unwrap();
            assert_eq!(again.header(), valid.header);
            assert_eq!(Vec::from_iter(again.writes()), *valid.writes);
        }
        Err(error) => _ = error.to_string(),
    }
}

fn write_corpus() {
    write_seeds(
        "wire",
        (0..20).flat_map(generate_transactions).map(|transaction| transaction.as_bytes().to_vec()),
    );
}
