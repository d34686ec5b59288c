//! Receipts behave as plain sets of identities.

use std::collections::BTreeSet;

use applyonce_audit::{LogKey, Receipts, codec};
use fastrand::Rng;

type Set = BTreeSet<(&'static str, u64)>;

fn generate_receipts(rng: &mut Rng) -> (Receipts, Set) {
    let mut receipts = Receipts::default();
    let mut set = Set::new();
    for _ in 0..rng.usize(..8) {
        let origin = ["a", "b"][rng.usize(..2)];
        let first = rng.u64(1..25);
        let last = first + rng.u64(..5);
        receipts.insert(origin, LogKey(first)..=LogKey(last));
        set.extend((first..=last).map(|log_key| (origin, log_key)));
    }
    (receipts, set)
}

fn list_members(receipts: &Receipts) -> Set {
    let all = ["a", "b"].into_iter().flat_map(|origin| (0..32).map(move |key| (origin, key)));
    all.filter(|(origin, key)| receipts.contains(origin, LogKey(*key))).collect()
}

#[test]
fn membership_difference_and_encoding_agree_with_a_set() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..500 {
        let ((ours, our_set), (theirs, their_set)) =
            (generate_receipts(rng), generate_receipts(rng));
        assert_eq!(list_members(&ours), our_set);
        assert_eq!(list_members(&ours.without(&theirs)), &our_set - &their_set);
        assert_eq!(ours.without(&theirs).is_empty(), our_set.is_subset(&their_set));
        assert_eq!(codec::decode(&codec::encode(&ours)), Some(ours));
    }
}
