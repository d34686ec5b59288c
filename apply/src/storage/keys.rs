//! The layout of the engine's keys. The first byte of a key selects its [`Keyspace`].

use applyonce_audit::{Limits, LogKey, RequestToken, Stamp, StampRef, Version, codec};
use applyonce_engine::KeyRange;
use smallvec::SmallVec;

use crate::error::{Error, Result};
use crate::merge::{Slot, StampRange};

pub type Key = SmallVec<u8, 48>;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Keyspace {
    /// One row per operand that a late write could still precede.
    Operands = b'a',
    /// Partial results of folds, under the keys of their operands.
    PartialResults = b'A',
    /// The records whose dropped body awaits a purge.
    DroppedBodies = b'D',
    /// The records whose body this node must fetch or release.
    Transfers = b'T',
    /// What each cached record, and each table in all, takes of the table's budget.
    CacheUsage = b'U',
    /// The cached records of each table with a budget, least recently used first.
    EvictionQueue = b'Q',
    /// The backups and snapshots that have been made, by number.
    Copies = b'b',
    Cursors = b'c',
    /// The operands that have a request token, by a hash of token and record.
    TokenUses = b'd',
    /// The records that have an expiry, in its order.
    Expiries = b'e',
    /// Forget requests, by number.
    Forgets = b'f',
    /// The number and log position of each record's forget requests.
    ForgetsByRecord = b'g',
    /// The host's own rows, by hook.
    HookRows = b'h',
    /// The resume points of unfinished imports.
    Imports = b'i',
    /// The entries of declared indexes, by index.
    IndexEntries = b'j',
    /// The host's metadata.
    Metadata = b'k',
    /// Node-local state of the layers above the store.
    NodeState = b'l',
    /// Forget markers. They are separate from records, so that a put can replace a record without
    /// reading it.
    Markers = b'm',
    /// Intervals of received log keys, by origin.
    Receipts = b'n',
    /// The store's own state.
    Meta = b'o',
    /// Purges, by the number of the last forget that each covers.
    Purges = b'p',
    /// The entries of the change feed, by number. No snapshot or backup contains them, and an install
    /// drops them.
    Changes = b'q',
    /// The owner of each large value, by its id.
    ValueOwners = b'V',
    /// The running size of the large values in the log, by position.
    LoggedValueBytes = b'L',
    /// Records. They sort last, so that ascending keys are appended to the engine. LMDB then fills
    /// its pages, where it would otherwise leave each half empty.
    Records = b'r',
}

impl Keyspace {
    /// The keyspaces that a snapshot contains.
    const REPLICATED: [Self; 5] =
        [Self::Operands, Self::Metadata, Self::Markers, Self::Receipts, Self::Records];

    /// The node-local keyspaces: an install keeps them, and only a backup contains them.
    pub const LOCAL: [Self; 14] = [
        Self::CacheUsage,
        Self::EvictionQueue,
        Self::DroppedBodies,
        Self::Transfers,
        Self::Copies,
        Self::Cursors,
        Self::Forgets,
        Self::ForgetsByRecord,
        Self::HookRows,
        Self::Imports,
        Self::IndexEntries,
        Self::NodeState,
        Self::Purges,
        Self::Meta,
    ];

    /// The keyspaces that no stream contains, as they are derived from the others.
    pub const DERIVED: [Self; 3] = [Self::TokenUses, Self::Expiries, Self::PartialResults];

    /// The keyspaces that describe the value files. An install keeps them, and no stream has them.
    pub const VALUE_FILES: [Self; 2] = [Self::ValueOwners, Self::LoggedValueBytes];

    pub fn from_key(key: &[u8]) -> Option<Self> {
        let all = Self::REPLICATED.into_iter().chain(Self::LOCAL).chain(Self::DERIVED);
        all.chain([Self::Changes])
            .chain(Self::VALUE_FILES)
            .find(|keyspace| keyspace.contains_key(key))
    }

    pub fn contains_key(self, key: &[u8]) -> bool {
        key.first() == Some(&(self as u8))
    }

    pub fn build_numbered_key(self, number: u64) -> Key {
        [self as u8].into_iter().chain(number.to_be_bytes()).collect()
    }

    pub fn full_range(self) -> KeyRange {
        KeyRange::prefix(&[self as u8])
    }

    /// The key made of `name` and `suffix`. Keys sort by name first.
    pub fn build_key(self, name: &str, suffix: &[u8]) -> Key {
        let mut key = Key::with_capacity(name.len() + suffix.len() + 2);
        key.push(self as u8);
        push_name(&mut key, name);
        key.extend_from_slice_copy(suffix);
        key
    }

    /// The keys that begin with `name`.
    pub fn name_range(self, name: &str) -> KeyRange {
        KeyRange::prefix(&self.build_key(name, &[]))
    }
}

/// The key in `keyspace` that has the same name and suffix as `key`.
pub fn with_keyspace(key: &[u8], keyspace: Keyspace) -> Key {
    let mut converted = Key::from(key);
    converted[0] = keyspace as u8;
    converted
}

/// Appends `name` and a 0 terminator. Each byte is incremented, which preserves the order and
/// cannot overflow, since UTF-8 has no byte 255.
fn push_name(key: &mut Key, name: &str) {
    let start = key.len();
    key.extend_from_slice_copy(name.as_bytes());
    key[start..].iter_mut().for_each(|byte| *byte += 1);
    key.push(0);
}

/// The concatenated name and suffix that [`Keyspace::build_key`] was given, and the length of the
/// name.
pub fn decode_joined(key: &[u8]) -> Option<(Key, usize)> {
    let end = 1 + key.get(1..)?.iter().position(|&byte| byte == 0)?;
    let mut joined = Key::with_capacity(key.len());
    joined.extend_from_slice_copy(key.get(1..end)?);
    joined.iter_mut().for_each(|byte| *byte -= 1);
    joined.extend_from_slice_copy(&key[end + 1..]);
    Some((joined, end - 1))
}

/// The name and suffix that [`Keyspace::build_key`] was given.
pub fn split_key(key: &[u8]) -> Option<(String, &[u8])> {
    let (joined, name_bytes) = decode_joined(key)?;
    Some((str::from_utf8(&joined[..name_bytes]).ok()?.into(), get_suffix(key)))
}

/// The suffix of a key, without decoding its name.
pub fn get_suffix(key: &[u8]) -> &[u8] {
    key.get(1..).and_then(|key| key.splitn(2, |&byte| byte == 0).nth(1)).unwrap_or_default()
}

/// The key of the receipt interval that begins at `first`.
pub fn build_receipt_key(origin: &str, first: LogKey) -> Key {
    Keyspace::Receipts.build_key(origin, &first.0.to_be_bytes())
}

/// The key of a record's row. It fails if `table` or `key` exceeds the limits.
pub fn build_record_key(table: &str, key: &[u8]) -> Result<Key> {
    Limits::check_name("table name", table)?;
    Limits::check_key(key)?;
    Ok(Keyspace::Records.build_key(table, key))
}

/// The key of the table tombstone for `record`: the table's name with an empty suffix.
pub fn get_table_tombstone_key(record: &[u8]) -> &[u8] {
    &record[..record.len() - get_suffix(record).len()]
}

/// Makes `error`, from decoding the row under the key `record`, name the record's table.
#[cold]
pub fn add_table_context(error: Error, record: &[u8]) -> Error {
    match (&error, split_key(record)) {
        (Error::DamagedRow(_), Some((table, _))) => Error::DamagedRecord { table: table.into() },
        _ => error,
    }
}

pub fn is_table_tombstone(record: &[u8]) -> bool {
    get_suffix(record).is_empty()
}

/// The number that a key ends with.
pub fn parse_number(key: &[u8]) -> Result<u64> {
    key.last_chunk().map(|number| u64::from_be_bytes(*number)).ok_or(Error::DamagedRow("key"))
}

/// The prefix of one record's rows in `keyspace`. It is length-prefixed, so that no record's prefix
/// is a prefix of another's.
pub fn build_record_prefix(keyspace: Keyspace, record: &[u8]) -> Key {
    // The margin is for a field's name and a stamp.
    let mut key = Vec::with_capacity(record.len() + 96);
    key.push(keyspace as u8);
    codec::append(&mut key, serde_bytes::Bytes::new(record));
    key.into()
}

/// The index key of forget `number` of `record`; for `None`, the prefix of all of them.
pub fn build_forget_index_key(record: &[u8], number: Option<u64>) -> Key {
    let mut key = build_record_prefix(Keyspace::ForgetsByRecord, record);
    key.extend(number.into_iter().flat_map(u64::to_be_bytes));
    key
}

/// These stand in place of a field's name, in which no byte is this high.
const EXPIRY_SLOT: [u8; 2] = [u8::MAX, 0];
const GAP_SLOT: [u8; 2] = [u8::MAX, 1];

/// The prefix of one slot's rows in `keyspace`.
pub fn build_slot_prefix(keyspace: Keyspace, record: &[u8], slot: Slot) -> Key {
    let mut key = build_record_prefix(keyspace, record);
    match slot {
        Slot::Field(name) => push_name(&mut key, name),
        Slot::Expiry => key.extend(EXPIRY_SLOT),
        Slot::Gap => key.extend(GAP_SLOT),
    }
    key
}

/// The rows of one slot that have a stamp in `stamps`.
pub fn build_slot_range(
    keyspace: Keyspace,
    record: &[u8],
    slot: Slot,
    stamps: StampRange,
) -> KeyRange {
    let mut range = KeyRange::prefix(&build_slot_prefix(keyspace, record, slot));
    if let Some(stamp) = stamps.after {
        range = range.above(&build_slot_key(keyspace, record, slot, stamp));
    }
    if let Some(stamp) = stamps.before {
        range = range.below(&build_slot_key(keyspace, record, slot, stamp));
    }
    range
}

/// The key of an operand or a partial result. The keys of one slot sort in stamp order.
pub fn build_slot_key(keyspace: Keyspace, record: &[u8], slot: Slot, stamp: StampRef) -> Key {
    let mut key = build_slot_prefix(keyspace, record, slot);
    key.extend_from_slice_copy(&stamp.version.0.to_be_bytes());
    key.push(stamp.is_forget.into());
    push_name(&mut key, stamp.origin);
    key.extend_from_slice_copy(&stamp.log_key.0.to_be_bytes());
    key.extend_from_slice_copy(&stamp.index.to_be_bytes());
    key
}

/// The row that lists the writes to `record` with `token`'s hash. Nothing of a payload, such as a
/// field's name, is in its key or value, so a forget need not erase it.
pub fn build_token_key(record: &[u8], token: &RequestToken) -> Key {
    let input = [record, &token.hash].concat();
    let mut key = Key::from([Keyspace::TokenUses as u8]);
    key.extend(xxhash_rust::xxh3::xxh3_128(&input).to_be_bytes());
    key
}

/// The parts of a key from [`build_slot_key`].
pub struct OperandKey<'a> {
    pub record: &'a [u8],
    /// The field's name, or else another slot.
    field: Result<String, Slot<'static>>,
    pub stamp: Stamp,
}

impl<'a> OperandKey<'a> {
    pub fn parse(key: &'a [u8]) -> Result<Self> {
        let parse = || {
            let mut remaining = key.get(1..)?;
            let record: &[u8] = codec::take(&mut remaining)?;
            // `split_key` skips one byte: here the record's last, and below `is_forget`.
            let (field, remaining) = match remaining.split_first_chunk()? {
                (&EXPIRY_SLOT, remaining) => (Err(Slot::Expiry), remaining),
                (&GAP_SLOT, remaining) => (Err(Slot::Gap), remaining),
                _ => {
                    let (field, remaining) = split_key(&key[key.len() - remaining.len() - 1..])?;
                    (Ok(field), remaining)
                }
            };
            let (version, remaining) = remaining.split_first_chunk()?;
            let (origin, remaining) = split_key(remaining)?;
            let (log_key, index) = remaining.split_first_chunk()?;
            let stamp = Stamp {
                version: Version(u64::from_be_bytes(*version)),
                is_forget: false,
                origin: origin.as_str().into(),
                log_key: LogKey(u64::from_be_bytes(*log_key)),
                index: u32::from_be_bytes(index.try_into().ok()?),
            };
            Some(Self { record, field, stamp })
        };
        parse().ok_or(Error::DamagedRow("operand key"))
    }

    pub fn slot(&self) -> Slot<'_> {
        match &self.field {
            Ok(name) => Slot::Field(name),
            Err(slot) => *slot,
        }
    }
}
