//! Randomized log keys, for local writes that are replicated.
//!
//! A machine that is rolled back with its memory continues its origin from an earlier log key, so
//! the origin *forks*. With consecutive log keys, two transactions would share an identity. A
//! randomized key is a sequence number followed by bits that are drawn for each transaction, and
//! `prev` links it to its predecessor. Identities and stamps are then unique on every branch, one
//! branch is still one interval of receipts, and intervals of different branches overlap partly.

use std::ops::RangeInclusive;

use applyonce_audit::LogKey;

use super::origin::get_origin_node;

const RANDOM_BIT_COUNT: u32 = 28;

/// The `prev` of an origin's first randomized key.
pub const RANDOMIZED_ROOT: LogKey = LogKey(1 << 52);

/// Keys stay below 2^53, so that a JSON reader with 64-bit floats preserves them.
const RANDOMIZED_END: LogKey = LogKey(1 << 53);

/// Returns the key after `prev`, or `None` if the origin has used all sequence numbers.
pub fn build_randomized_key(prev: LogKey, random: u64) -> Option<LogKey> {
    let sequence_number = (prev.0 >> RANDOM_BIT_COUNT) + 1;
    let random_bits = random >> (u64::BITS - RANDOM_BIT_COUNT);
    let log_key = LogKey(sequence_number << RANDOM_BIT_COUNT | random_bits);
    (log_key < RANDOMIZED_END).then_some(log_key)
}

/// Whether `log_key` of `origin` is in the range of
/// [randomized](crate::Store::start_randomized_origin) log keys.
#[inline]
pub fn is_randomized(origin: &str, log_key: LogKey) -> bool {
    RANDOMIZED_ROOT < log_key && log_key < RANDOMIZED_END && get_origin_node(origin) != origin
}

/// The size of an interval of receipts. Randomized keys count one per transaction.
pub fn count_log_keys(origin: &str, keys: &RangeInclusive<LogKey>) -> u128 {
    let count_up_to = |log_key: u64| {
        let range_end = log_key.clamp(RANDOMIZED_ROOT.0, RANDOMIZED_END.0);
        let range_length = range_end - RANDOMIZED_ROOT.0;
        if get_origin_node(origin) == origin {
            log_key
        } else {
            log_key - range_length + (range_length >> RANDOM_BIT_COUNT)
        }
    };
    let before = keys.start().0.saturating_sub(1);
    count_up_to(keys.end().0).saturating_sub(count_up_to(before)).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ORIGIN: &str = "n1~0000000000000001";

    #[test]
    fn an_interval_of_randomized_keys_counts_its_transactions() {
        let first = build_randomized_key(RANDOMIZED_ROOT, u64::MAX).unwrap();
        let second = build_randomized_key(first, 0).unwrap();
        assert!(first < second && is_randomized(ORIGIN, first));
        assert_eq!(count_log_keys(ORIGIN, &(RANDOMIZED_ROOT.next()..=second)), 2);
        assert_eq!(count_log_keys(ORIGIN, &(first.next()..=second)), 1);
        assert_eq!(count_log_keys(ORIGIN, &(LogKey(3)..=LogKey(7))), 5);
        assert_eq!(count_log_keys("feed", &(first..=second)), 2);
    }

    #[test]
    fn the_last_sequence_number_has_no_successor() {
        let last = LogKey(RANDOMIZED_END.0 - 1);
        assert!(is_randomized(ORIGIN, last));
        assert_eq!(build_randomized_key(last, 0), None);
    }
}
