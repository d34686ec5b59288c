//! Transactions with one write to table `t`.

use applyonce::{Transaction, fields};

/// Puts `{"v": value}` under `key`.
pub fn put(origin: &str, log_key: u64, key: impl AsRef<[u8]>, value: i64) -> Transaction {
    Transaction::new(origin, log_key).put("t", key, fields! { "v": value })
}

/// One put from origin `a` for each log key, with that log key as its key and its value.
pub fn puts(log_keys: impl IntoIterator<Item = u64>) -> Vec<Transaction> {
    log_keys.into_iter().map(|key| put("a", key, format!("{key:06}"), key as i64)).collect()
}

/// Deletes `key`.
pub fn delete(origin: &str, log_key: u64, key: &str) -> Transaction {
    Transaction::new(origin, log_key).delete("t", key)
}

/// Forgets `key`.
pub fn forget(origin: &str, log_key: u64, key: &str) -> Transaction {
    Transaction::new(origin, log_key).forget("t", key, "request-1", "gdpr_art17")
}

/// Adds `amount` to field `v` of `key`.
pub fn add(origin: &str, log_key: u64, key: &str, amount: i64) -> Transaction {
    Transaction::new(origin, log_key).add("t", key, "v", amount)
}
