//! Seeded random transaction streams, limited to a few keys and versions so that writes conflict.

use applyonce::{
    Addend, Edit, Fields, Number, Op, Patch, RequestToken, Residency, Transaction, Value, Write,
};
use fastrand::Rng;

use crate::tables;

/// The nodes that residencies name.
pub const NODES: [&str; 3] = ["north", "south", "west"];

/// Keys that are prefixes of each other, or hold the lowest and highest bytes.
const KEYS: [&[u8]; 4] = [b"k", b"k\0", b"\xff", b"\0"];
const FIELDS: [&str; 3] = ["", "n", "nn"];

/// Distinct transactions from four origins, with every kind of write. Versions mostly increase,
/// with ties and late writes. Streams with different labels share no origin and no table.
pub fn generate(rng: &mut Rng, label: &str, length: usize) -> Vec<Transaction> {
    generate_stream(rng, label, length, None)
}

/// As [`generate`], with merge edits and expiries too, for stores that have the
/// [options](tables::get_options) of the tables.
pub fn generate_with_options(rng: &mut Rng, label: &str, length: usize) -> Vec<Transaction> {
    let mix = Mix {
        main_table: pick(rng, tables::SUFFIXES),
        expiry_percent: pick(rng, [0, 10, 30, 70]),
        extra_patch_percent: pick(rng, [0, 60, 95]),
        only_edit: pick(rng, [None, None, None, Some(10), Some(12), Some(14)]),
    };
    generate_stream(rng, label, length, Some(mix))
}

/// What one stream concentrates on, so that long runs of operands occur.
#[derive(Clone, Copy)]
struct Mix {
    main_table: &'static str,
    expiry_percent: u8,
    extra_patch_percent: u8,
    /// The choice for `generate_edit` of nearly all edits.
    only_edit: Option<u8>,
}

fn generate_stream(
    rng: &mut Rng,
    label: &str,
    length: usize,
    mix: Option<Mix>,
) -> Vec<Transaction> {
    let mut last_keys = [0; 4];
    let key_count = rng.usize(1..=KEYS.len());
    let version_spread = rng.u64(2..40);
    let transaction = |step: u64| {
        // Only origin 0 has dense log keys. Origin 1 always sets `prev`, 2 never and 3 at random.
        let origin = rng.usize(..last_keys.len());
        let prev = last_keys[origin];
        last_keys[origin] += if origin == 0 { 1 } else { rng.u64(1..8) };
        let mut transaction = Transaction::new(&format!("{label}/{origin}"), last_keys[origin]);
        if origin == 1 || (origin == 3 && rng.bool()) {
            transaction = transaction.prev(prev);
        }
        let version = |rng: &mut Rng| step / 2 + rng.u64(..version_spread);
        if rng.u8(..8) > 0 {
            transaction = transaction.version(version(rng));
        }
        let mut key = KEYS[0];
        for _ in 0..pick(rng, [0, 1, 1, 1, 1, 2, 3, 6]) {
            if rng.bool() {
                key = KEYS[rng.usize(..key_count)];
            }
            let suffix = match mix {
                Some(mix) if rng.u8(..4) > 0 => mix.main_table,
                Some(_) => pick(rng, tables::SUFFIXES),
                None => pick(rng, ["", "", "", "\0"]),
            };
            let table = format!("{label}{suffix}");
            let mut write = Write::new(&table, key, Op::Delete);
            write.version = (rng.u8(..4) == 0).then(|| version(rng).into());
            if mix.is_some_and(|mix| rng.u8(..100) < mix.expiry_percent) {
                let expires_at = version(rng) + pick(rng, [0, 3, 10, 40]);
                write = write.expiring_at(if rng.u8(..8) == 0 { 0 } else { expires_at });
            }
            push_write(rng, &mut transaction, write, mix);
        }
        transaction
    };
    (0..length as u64).map(transaction).collect()
}

/// The stream as a network might deliver it: a third of it twice, and reordered by a
/// random maximum delay.
pub fn deliveries(rng: &mut Rng, stream: &[Transaction]) -> Vec<Transaction> {
    let delay = pick(rng, [1, 4, 16, 100 * stream.len().max(1)]);
    let mut by_arrival = Vec::new();
    for (sent, transaction) in stream.iter().enumerate() {
        for _ in 0..pick(rng, [1, 1, 2]) {
            by_arrival.push((sent + rng.usize(..delay), transaction.clone()));
        }
    }
    by_arrival.sort_by_key(|(arrival, _)| *arrival);
    by_arrival.into_iter().map(|(_, transaction)| transaction).collect()
}

fn push_write(rng: &mut Rng, transaction: &mut Transaction, write: Write, mix: Option<Mix>) {
    let fields: Fields =
        choose_field_names(rng).into_iter().map(|name| (name, generate_value(rng))).collect();
    let patch: Patch =
        choose_field_names(rng).into_iter().map(|name| (name, generate_edit(rng, mix))).collect();
    let residency: Residency = NODES.iter().filter(|_| rng.u8(..5) == 0).collect();
    let fields = fields.as_ref();
    let residency = residency.as_ref();
    let op = match rng.u8(..32) {
        _ if mix.is_some_and(|mix| rng.u8(..100) < mix.extra_patch_percent) => {
            Op::Patch(patch.as_ref())
        }
        0..5 => Op::Put { fields, residency },
        5..7 => Op::Invalidate { fields, residency },
        7..10 => Op::Delete,
        10 => Op::Forget { requestor: "request-1", basis: "consent" },
        11..14 => Op::Relocate(residency),
        14..16 => Op::Publish(fields),
        16 => Op::Truncate,
        _ => Op::Patch(patch.as_ref()),
    };
    let key = if op == Op::Truncate { &[] } else { write.key };
    let expires_at = write.expires_at.filter(|_| op.can_expire());
    for _ in 0..pick(rng, [1, 1, 1, 1, 2]) {
        transaction.push(Write { op, key, expires_at, ..write });
    }
}

fn choose_field_names(rng: &mut Rng) -> Vec<&'static str> {
    FIELDS.into_iter().filter(|_| rng.bool()).collect()
}

fn generate_edit(rng: &mut Rng, mix: Option<Mix>) -> Edit<'static> {
    let choice = match mix {
        Some(Mix { only_edit: Some(choice), .. }) if rng.u8(..40) > 0 => choice,
        Some(_) => rng.u8(..17),
        None => rng.u8(..14),
    };
    let token = RequestToken { hash: [rng.u8(..2); 16], until: rng.u64(..80).into() };
    match choice {
        0 => Edit::Set(generate_value(rng)),
        1 => Edit::Unset,
        2 => Edit::Add(pick(rng, [0, i64::MIN, i64::MAX]).into()),
        3 => Edit::Add(pick(rng, ["0.1", "-2.25", "0.9"]).parse::<Number>().unwrap().into()),
        4 | 5 => Edit::Add(Addend { amount: rng.i64(-1000..1000).into(), token: Some(token) }),
        10 | 11 => Edit::Max(generate_bound(rng)),
        12 | 13 => Edit::Min(generate_bound(rng)),
        14.. => Edit::Merge(generate_value(rng), (rng.u8(..4) == 0).then_some(token)),
        _ => Edit::Add(rng.i64(-1000..1000).into()),
    }
}

/// Often a number that ties with another in a different spelling.
fn generate_bound(rng: &mut Rng) -> Value<'static> {
    if rng.u8(..4) == 0 {
        return rng.i64(-1000..1000).into();
    }
    Value::json(pick(rng, ["0", "0.0", "1", "1.0", "1.00", "-0.5", "-0.50"])).unwrap()
}

fn generate_value(rng: &mut Rng) -> Value<'static> {
    match rng.u8(..5) {
        0 => vec![rng.u8(..); rng.usize(..3)].into(),
        1 => Value::json(pick(rng, ["0", "1.0", "-0.50", "true", "null", "\"7\"", "[1]"])).unwrap(),
        _ => rng.i64(-1000..1000).into(),
    }
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}
