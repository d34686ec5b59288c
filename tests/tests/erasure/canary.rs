//! Canaries: unique ten-byte strings, and searches for them in files.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, fs};

use applyonce::{Fields, fields};
use applyonce_tests::TestStore;
use memchr::memmem;

const BYTES: usize = 10;
const TEXT_PREFIX: [u8; 4] = *b"Qz#~";
/// With the high bits set, as in all but the last byte of an encoded integer.
const AMOUNT_PREFIX: [u8; 4] = [0xc7, 0xb3, 0xe9, 0x9d];

pub type Canaries = BTreeSet<Canary>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Canary([u8; BYTES]);

impl Canary {
    /// A canary that is valid as a value and as a field name.
    pub fn text(number: u32) -> Self {
        Self::new(TEXT_PREFIX, format!("{number:06}").as_bytes())
    }

    /// A canary that is the stored form of an integer.
    pub fn amount(number: u32) -> Self {
        let digits = format!("{number:05}").into_bytes().into_iter().map(|digit| digit | 0x80);
        Self::new(AMOUNT_PREFIX, &digits.chain([1]).collect::<Vec<_>>())
    }

    fn new(prefix: [u8; 4], rest: &[u8]) -> Self {
        Self([&prefix, rest].concat().try_into().unwrap())
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap()
    }

    /// The integer that is stored as these bytes: seven bits in each, and the sign lowest.
    pub fn as_int(&self) -> i64 {
        let bits = self.0.iter().rev().fold(0_u64, |bits, byte| bits << 7 | u64::from(byte & 0x7f));
        (bits >> 1) as i64 ^ -((bits & 1) as i64)
    }

    pub fn fields(&self) -> Fields {
        fields! { "secret": self.0.as_slice() }
    }

    /// A value with the canary at both ends and all through, so that any remnant of it shows.
    pub fn spread_over(&self, bytes: usize) -> Vec<u8> {
        let mut value = [self.0.as_slice(), &[b'.'; 54]].concat().repeat(bytes.div_ceil(64));
        value.truncate(bytes);
        if bytes >= 2 * BYTES {
            value[bytes - BYTES..].copy_from_slice(&self.0);
        }
        value
    }
}

impl fmt::Debug for Canary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.escape_ascii().to_string().fmt(f)
    }
}

/// Every whole canary in `bytes`, also in the hexadecimal in which RocksDB's LOG prints keys.
pub fn find_in_bytes(bytes: &[u8]) -> Canaries {
    let from_hex = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    let mut found = Vec::new();
    for prefix in [TEXT_PREFIX, AMOUNT_PREFIX] {
        let plain = memmem::find_iter(bytes, &prefix);
        found.extend(plain.filter_map(|at| bytes[at..].first_chunk::<BYTES>().copied()));
        let hex = format!("{:08X}", u32::from_be_bytes(prefix));
        found.extend(memmem::find_iter(bytes, &hex).filter_map(|at| {
            let pairs = bytes.get(at..at + 2 * BYTES)?.chunks(2);
            <[u8; BYTES]>::try_from(pairs.map(from_hex).collect::<Option<Vec<_>>>()?).ok()
        }));
    }
    found.dedup();
    let is_whole = |candidate: &[u8; BYTES]| {
        candidate[4..9].iter().all(|byte| (byte & 0x7f).is_ascii_digit())
            && if candidate.starts_with(&TEXT_PREFIX) {
                candidate[9].is_ascii_digit()
            } else {
                candidate[9] == 1
            }
    };
    found.into_iter().filter(is_whole).map(Canary).collect()
}

/// Finds the canaries in one file.
pub type Search = fn(&Path) -> Canaries;

pub fn find_in_file(path: &Path) -> Canaries {
    find_in_bytes(&fs::read(path).unwrap())
}

pub fn find_in_directory(directory: &Path, search: Search) -> Canaries {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(
            |path| if path.is_dir() { find_in_directory(&path, search) } else { search(&path) },
        )
        .collect()
}

/// The canaries in any file of the store, deleted ones that this process holds open included.
pub fn find_on_disk(node: &TestStore) -> Canaries {
    find_on_disk_by(node, find_in_file)
}

pub fn find_on_disk_by(node: &TestStore, search: Search) -> Canaries {
    let mut found = find_in_directory(node.copy().path(), search);
    // Only Linux lists open files in this way.
    for handle in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
        let is_ours = || {
            let target = fs::read_link(handle.path()).unwrap_or_default();
            target.starts_with(node.path()) && target.to_string_lossy().ends_with(" (deleted)")
        };
        // The number may be closed at any moment, and given to a file of another test.
        if is_ours()
            && let Ok(bytes) = fs::read(handle.path())
            && is_ours()
        {
            found.extend(find_in_bytes(&bytes));
        }
    }
    found
}

/// The canaries outside the log.
pub fn find_in_engine(node: &TestStore, search: Search) -> Canaries {
    let copy = node.copy();
    fs::remove_dir_all(copy.path().join("log")).unwrap();
    find_in_directory(copy.path(), search)
}

#[track_caller]
pub fn assert_same(found: &Canaries, expected: &Canaries, context: impl fmt::Display) {
    let unexpected = found - expected;
    let missing = expected - found;
    assert!(
        unexpected.is_empty() && missing.is_empty(),
        "{context}: unexpected {unexpected:?}, missing {missing:?}"
    );
}
