//! Random writes of every kind that carry canaries, and the canaries that a purge must retain.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use applyonce::{Builder, Fields, Patch, Record, State, Store, Transaction, Value, fields};
use fastrand::Rng;

use crate::canary::{self, Canaries, Canary};

pub const INDEX: &str = "by_value";

/// Adds a hook whose keys, and values, are made from each field's name and first bytes.
pub fn add_index_hook(builder: Builder) -> Builder {
    builder.hook(INDEX, 1, |change, rows| {
        build_index_keys(change.old).iter().try_for_each(|key| rows.delete(key))?;
        Ok(build_index_keys(change.new).iter().try_for_each(|key| rows.put(key, key))?)
    })
}

fn build_index_keys(record: &Record) -> Vec<Vec<u8>> {
    let key = |(name, value): (&str, Value)| {
        let text = value.as_str().unwrap_or_default();
        let bytes = value.as_bytes().unwrap_or(text.as_bytes());
        let term = [name.as_bytes(), &bytes[..bytes.len().min(10)], record.key()].concat();
        // A table file leaves out what a key shares with the one before, which would hide it.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&term);
        [&hash.to_be_bytes(), term.as_slice()].concat()
    };
    record.fields().unwrap_or_default().iter().map(key).collect()
}

/// The canaries that reads of records and hook rows yield.
pub fn find_readable(store: &Store) -> Canaries {
    let view = store.view();
    let mut bytes = Vec::new();
    for record in view.records().map(Result::unwrap) {
        // The wire encoding shows names and integers as they are stored.
        for fields in record.fields().into_iter().chain(record.filled()) {
            let put = Transaction::new("a", 1).put("t", "k", fields.iter().collect::<Fields>());
            bytes.extend_from_slice(put.as_bytes());
        }
    }
    bytes.extend(view.hook_rows(INDEX).unwrap().flat_map(|row| row.unwrap().0));
    canary::find_in_bytes(&bytes)
}

pub struct ErasureWorkload {
    /// In order of version.
    pub writes: Vec<Transaction>,
    /// One for about half of the keys: above all of the key's writes, or among them.
    pub forgets: Vec<Transaction>,
    /// The key and version of each canary. A fill has version 0, as every forget drops it.
    planted: Vec<(Canary, String, u64)>,
    markers: BTreeMap<String, u64>,
    pub random: Rng,
}

impl ErasureWorkload {
    /// Generates writes to `key_count` keys, with values of up to `max_value_bytes`.
    pub fn new(seed: u64, key_count: u64, max_value_bytes: usize) -> Self {
        let mut workload = Self {
            writes: Vec::new(),
            forgets: Vec::new(),
            planted: Vec::new(),
            markers: BTreeMap::new(),
            random: Rng::with_seed(seed),
        };
        let last = 4 * key_count;
        for version in 1..=last {
            let origin = ["a", "b", "c"][workload.random.usize(..3)];
            let mut transaction = Transaction::new(origin, version);
            // Forgotten and live writes also share transactions.
            let first = workload.random.u64(..key_count);
            for key in (first..key_count).take(workload.random.usize(1..=2)) {
                transaction =
                    workload.add_random_write(transaction, &format!("k{key:03}"), max_value_bytes);
            }
            workload.writes.push(transaction);
        }
        for key in (0..key_count).map(|key| format!("k{key:03}")) {
            let version = [last + 1, workload.random.u64(1..=last)][workload.random.usize(..2)];
            if workload.random.bool() {
                workload
                    .forgets
                    .push(crate::forget(workload.forgets.len() as u64 + 1, &key).version(version));
                workload.markers.insert(key, version);
            }
        }
        workload
    }

    fn add_random_write(
        &mut self,
        transaction: Transaction,
        key: &str,
        max_value_bytes: usize,
    ) -> Transaction {
        let version = transaction.header().log_key.0;
        let kind = self.random.u8(..10);
        let bytes = self.choose_value_size(max_value_bytes);
        let mut plant = |make| self.plant(make, key, version);
        let mut value = || plant(Canary::text).spread_over(bytes);
        match kind {
            0 | 1 => transaction.put("t", key, fields! { "body": value() }),
            2 => transaction.invalidate("t", key, fields! { "kept": value() }),
            3 => transaction.patch("t", key, Patch::new().set("body", value())),
            4 => transaction.publish("t", key, fields! { "message": value() }),
            5 => {
                let [name, text, unset] = [(); 3].map(|()| plant(Canary::text));
                let patch = Patch::new().set(name.as_str(), text.as_str()).unset(unset.as_str());
                transaction.patch("t", key, patch)
            }
            6 | 7 => {
                let name = plant(Canary::text);
                let amount = plant(Canary::amount);
                transaction.add("t", key, name.as_str(), amount.as_int())
            }
            8 => transaction.delete("t", key),
            _ => transaction.relocate("t", key, &[["local", "far"][bytes % 2]]),
        }
    }

    /// Both limits, LMDB's largest inline values and smallest overflow pages, and all between.
    fn choose_value_size(&mut self, max_value_bytes: usize) -> usize {
        match self.random.u8(..40) {
            0 => max_value_bytes,
            1..=4 => 10,
            5..=20 => self.random.usize(1900..=4200).min(max_value_bytes),
            _ => (10.0 * (max_value_bytes as f64 / 10.0).powf(self.random.f64().powi(2))) as usize,
        }
    }

    fn plant(&mut self, make: fn(u32) -> Canary, key: &str, version: u64) -> Canary {
        let canary = make(self.planted.len() as u32 * 100 + self.random.u32(..100));
        self.planted.push((canary, key.into(), version));
        canary
    }

    /// Applies the writes, with checkpoints among them so that the engine holds outdated rows.
    pub fn apply_writes(&self, store: &Store) {
        for part in self.writes.chunks(self.writes.len().div_ceil(3)) {
            applyonce_tests::apply_new(store, part);
            store.checkpoint().unwrap();
        }
    }

    /// Caches a body for every stub, and returns how many there are.
    pub fn fill_stubs(&mut self, store: &Store) -> usize {
        let mut stubs = applyonce_tests::read_records(store);
        stubs.retain(|record| record.state() == State::Stub);
        for stub in &stubs {
            let canary = self.plant(Canary::text, str::from_utf8(stub.key()).unwrap(), 0);
            assert!(store.fill(stub, &fields! { "body": canary.spread_over(3000) }).unwrap());
        }
        stubs.len()
    }

    pub fn all_canaries(&self) -> Canaries {
        self.planted.iter().map(|(canary, ..)| *canary).collect()
    }

    /// The canaries that the forgets cover.
    pub fn expected_erased(&self) -> Canaries {
        let covered = self.planted.iter().filter(|(_, key, at)| self.markers.get(key) >= Some(at));
        let expected_erased: Canaries = covered.map(|(canary, ..)| *canary).collect();
        assert!(
            !expected_erased.is_empty() && expected_erased.len() < self.planted.len(),
            "choose another seed"
        );
        expected_erased
    }

    pub fn expected_retained(&self) -> Canaries {
        &self.all_canaries() - &self.expected_erased()
    }
}
