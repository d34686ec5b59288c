//! Generates the transactions of every benchmark, which are encoded before timing starts.

use std::ops::Range;

use applyonce::{Fields, Header, LogKey, Patch, Transaction, Value, Version};
use fastrand::Rng;

/// The table that holds all records.
pub const TABLE: &str = "rows";
/// The default size of a record's value.
pub const SMALL_VALUE_BYTES: usize = 100;
/// The number of records that one scan reads.
pub const SCAN_RECORDS: usize = 100;
/// The field names of [`Shape::TenFields`].
pub const FIELDS: [&str; 10] = ["f0", "f1", "f2", "f3", "f4", "f5", "f6", "f7", "f8", "f9"];
const FIELD_BYTES: usize = SMALL_VALUE_BYTES / FIELDS.len();
const ORIGINS: &[&str] = &["node-a", "node-b", "node-c"];
/// With [`Writes::LatePuts`], the last two of these lag by `LAG_MICROS`.
const LATE_ORIGINS: &[&str] = &["node-d", "node-e", "node-f", "node-g"];
/// A time in microseconds, so that versions take as many bytes as real ones.
const FIRST_VERSION: u64 = 1_700_000_000_000_000;
const LAG_MICROS: u64 = 3_600_000_000;

/// A record's key.
pub type Key = [u8; 16];

/// What a record holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    /// One value of this many bytes.
    Opaque(usize),
    /// Ten fields of 10 bytes.
    TenFields,
    /// Ten fields, and the store keeps an index on the first.
    Indexed,
}

/// The writes of each transaction. Records are chosen uniformly unless a variant says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    /// One put.
    Puts,
    /// Puts that visit every record before any twice, so that threads do not race for one.
    PutsInRotation,
    /// This many puts in each transaction.
    ManyPuts(usize),
    /// Puts, of which every other pair has a version below those of all records.
    LatePuts,
    /// Puts whose versions are all below those of all records and tombstones.
    StalePuts,
    /// A put or a delete, with equal probability.
    PutsAndDeletes,
    /// Deletes that visit every record before any twice.
    DeletesInRotation,
    /// This many copies of one delete in each transaction.
    RepeatedDeletes(usize),
    /// A patch that sets two fields.
    Patches,
    /// An add to a counter.
    Adds,
    /// An add to a counter, which is chosen with a probability proportional to 1 / rank.
    ZipfianAdds,
}

/// An endless series of transactions on a fixed set of records, with rising versions.
#[derive(Clone, Copy, Debug)]
pub struct Series {
    /// Determines keys and values.
    pub seed: u64,
    /// The number of distinct keys.
    pub records: usize,
    /// The layout of each record.
    pub shape: Shape,
}

impl Series {
    /// Encodes the transactions with these `numbers`.
    pub fn build_stream(self, writes: Writes, numbers: Range<usize>) -> Stream {
        numbers.map(|number| self.build_transaction(writes, number)).collect()
    }

    /// Returns the key of the record with this index.
    pub fn get_key(self, record_index: usize) -> Key {
        self.create_rng(!record_index).u128(..).to_be_bytes()
    }

    /// Returns the keys of all records, in ascending order.
    pub fn build_sorted_keys(self) -> Vec<Key> {
        let mut keys: Vec<_> = (0..self.records).map(|index| self.get_key(index)).collect();
        keys.sort_unstable_by_key(|key| u128::from_be_bytes(*key));
        keys
    }

    /// Builds transaction `number` as a put that creates `key`.
    pub fn build_insert(self, number: usize, key: Key) -> Transaction {
        build_empty_transaction(ORIGINS, number, 0).put(
            TABLE,
            key,
            self.generate_fields(&mut self.create_rng(number)),
        )
    }

    fn build_transaction(self, writes: Writes, number: usize) -> Transaction {
        let random = &mut self.create_rng(number);
        let key = self.get_key(match writes {
            Writes::PutsInRotation | Writes::DeletesInRotation => number % self.records,
            Writes::ZipfianAdds => (self.records as f64).powf(random.f64()) as usize - 1,
            _ => random.usize(..self.records),
        });
        let mut transaction = match writes {
            Writes::LatePuts => {
                build_empty_transaction(LATE_ORIGINS, number, number as u64 / 2 % 2 * LAG_MICROS)
            }
            Writes::StalePuts => build_empty_transaction(LATE_ORIGINS, number, LAG_MICROS),
            _ => build_empty_transaction(ORIGINS, number, 0),
        };
        match writes {
            Writes::Adds | Writes::ZipfianAdds => transaction.add(TABLE, key, "n", 1),
            Writes::PutsAndDeletes if random.bool() => transaction.delete(TABLE, key),
            Writes::Patches => {
                let first = random.usize(..FIELDS.len());
                let patch = Patch::new()
                    .set(FIELDS[first], generate_bytes(random, FIELD_BYTES))
                    .set(FIELDS[(first + 1) % FIELDS.len()], generate_bytes(random, FIELD_BYTES));
                transaction.patch(TABLE, key, patch)
            }
            Writes::ManyPuts(count) => {
                for _ in 0..count {
                    let key = self.get_key(random.usize(..self.records));
                    transaction = transaction.put(TABLE, key, self.generate_fields(random));
                }
                transaction
            }
            Writes::DeletesInRotation => transaction.delete(TABLE, key),
            Writes::RepeatedDeletes(count) => {
                for _ in 0..count {
                    transaction = transaction.delete(TABLE, key);
                }
                transaction
            }
            _ => transaction.put(TABLE, key, self.generate_fields(random)),
        }
    }

    fn generate_fields(self, random: &mut Rng) -> Fields {
        match self.shape {
            Shape::Opaque(length) => Fields::opaque(&generate_bytes(random, length)),
            Shape::TenFields | Shape::Indexed => {
                let values = generate_bytes(random, SMALL_VALUE_BYTES);
                FIELDS.into_iter().zip(values.chunks(FIELD_BYTES).map(Value::from)).collect()
            }
        }
    }

    /// Creates the deterministic generator of transaction `number`.
    pub fn create_rng(self, number: usize) -> Rng {
        Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(&number.to_le_bytes(), self.seed))
    }
}

/// Assigns `origins` round-robin, each with gapless log keys.
fn build_empty_transaction(origins: &[&str], number: usize, lag: u64) -> Transaction {
    Transaction::with_header(&Header {
        origin: origins[number % origins.len()],
        log_key: LogKey((number / origins.len()) as u64).next(),
        version: Some(Version(FIRST_VERSION + number as u64 - lag)),
        ..Header::default()
    })
}

fn generate_bytes(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

/// An endless series of one-put transactions from three origins, with rising versions. The first
/// `records` each create a record; every later one overwrites any of those uniformly.
#[derive(Clone, Copy, Debug)]
pub struct Puts {
    /// Determines keys and values.
    pub seed: u64,
    /// The number of distinct keys.
    pub records: usize,
}

impl Puts {
    /// Encodes the transactions with these `numbers`.
    pub fn build_stream(self, numbers: Range<usize>) -> Stream {
        let Self { seed, records } = self;
        let series = Series { seed, records, shape: Shape::Opaque(SMALL_VALUE_BYTES) };
        let writes = |number| if number < records { Writes::PutsInRotation } else { Writes::Puts };
        numbers.map(|number| series.build_transaction(writes(number), number)).collect()
    }
}

/// Encoded transactions in one contiguous buffer, as a network would deliver them.
#[derive(Debug)]
pub struct Stream {
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

impl Stream {
    /// Each transaction's bytes.
    pub fn transactions(&self) -> Vec<&[u8]> {
        self.offsets.windows(2).map(|offsets| &self.bytes[offsets[0]..offsets[1]]).collect()
    }

    /// Converts each transaction to a line of JSON.
    pub fn to_json(&self) -> crate::Result<Self> {
        let line = |encoded: &[u8]| {
            let mut line = Vec::with_capacity(2 * encoded.len() + 128);
            Transaction::decode(encoded.into())?.write_json(&mut line);
            line.push(b'\n');
            Ok(line)
        };
        self.transactions().into_iter().map(line).collect()
    }
}

impl AsRef<[u8]> for Stream {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<T: AsRef<[u8]>> FromIterator<T> for Stream {
    fn from_iter<I: IntoIterator<Item = T>>(transactions: I) -> Self {
        let mut stream = Self { bytes: Vec::new(), offsets: vec![0] };
        for transaction in transactions {
            stream.bytes.extend_from_slice(transaction.as_ref());
            stream.offsets.push(stream.bytes.len());
        }
        stream
    }
}
