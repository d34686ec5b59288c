//! Comparing stores by what they hold, whatever their engine, name, history or horizon.

use std::fmt;
use std::sync::Arc;

use applyonce_audit::{Value, Version, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::view::View;
use crate::error::{Error, Result};
use crate::merge::Row;
use crate::model::{State, ValueReference};
use crate::storage::{
    FileReader, Keyed, Keyspace, Meta, PartialReplica, ValueFiles, ValuePin, decode_marker, keys,
    merge_join, scan_by_record,
};
use crate::table::Tables;

/// A 128-bit hash of a store's records and forget markers. It detects accidental divergence, and is
/// not collision-resistant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub u128);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// A key on which two views differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    /// The table.
    pub table: String,
    /// The key.
    pub key: Vec<u8>,
    /// Whether the first view has a record or forget marker for it.
    pub in_left: bool,
    /// Whether the second view has.
    pub in_right: bool,
}

/// One key's contribution to a [`Digest`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeyHash {
    /// The table.
    pub table: String,
    /// The key.
    #[serde(with = "crate::json::key")]
    pub key: Vec<u8>,
    /// The hash of its record and forget marker.
    pub hash: u128,
}

impl Difference {
    /// As [`View::diff`], from two sequences of [`View::key_hashes`], such as those of remote
    /// stores.
    pub fn between(
        left: impl Iterator<Item = Result<KeyHash>>,
        right: impl Iterator<Item = Result<KeyHash>>,
    ) -> impl Iterator<Item = Result<Self>> {
        let to_keyed = |entry: Result<KeyHash>| {
            let KeyHash { table, key, hash } = entry?;
            Ok((keys::build_record_key(&table, &key)?, hash))
        };
        find_differences(left.map(to_keyed), right.map(to_keyed))
    }
}

fn find_differences(
    left: impl Iterator<Item = Keyed<u128>>,
    right: impl Iterator<Item = Keyed<u128>>,
) -> impl Iterator<Item = Result<Difference>> {
    let differs = |pair: &Keyed<_>| !matches!(pair, Ok((_, (left, right))) if left == right);
    merge_join(left, right).filter(differs).map(|pair| {
        let (key, (left, right)): (_, (Option<u128>, Option<u128>)) = pair?;
        let (table, key) = keys::split_key(&key).ok_or(Error::DamagedRow("record key"))?;
        Ok(Difference {
            table,
            key: key.into(),
            in_left: left.is_some(),
            in_right: right.is_some(),
        })
    })
}

impl View {
    /// The digest of each record's table, key, live-or-stub, fields, residency and expiry, and of
    /// each forget marker's version. Records that have expired are left out.
    ///
    /// It leaves out the bodies in which nodes may differ: those in a cache table, and those with a
    /// residency, if their table has stub fields or the store is a
    /// [partial replica](crate::Store::declare_partial_replica). See
    /// [`compared_with`](Self::compared_with).
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn digest(&self) -> Result<Digest> {
        let mut sum = 0_u128;
        for entry in self.iter_hashes() {
            let (_, hash) = entry?;
            sum = sum.wrapping_add(hash);
        }
        Ok(Digest(sum))
    }

    /// The same view, whose digest also covers the bodies that both this node and `node` are
    /// residents for. Compare it with the digest that `node` computes for this one.
    #[must_use]
    pub fn compared_with(&self, node: &str) -> Self {
        let mut view = self.clone();
        view.compared_node = Some(node.into());
        view
    }

    /// The keys on which the two views differ, in order. It compares the bodies that both are
    /// residents for.
    pub fn diff(&self, other: &View) -> impl Iterator<Item = Result<Difference>> + Send + use<> {
        let now = self.now.max(other.now);
        let is_partial =
            self.is_partial_replica().and_then(|is| Ok(is || other.is_partial_replica()?));
        let left = self.expire_through(now).compared_with(&other.node.name);
        let right = other.expire_through(now).compared_with(&self.node.name);
        find_differences(left.iter_hashes_as(is_partial.clone()), right.iter_hashes_as(is_partial))
    }

    /// The parts of the digest, in byte order of table and key, for [`Difference::between`].
    pub fn key_hashes(&self) -> impl Iterator<Item = Result<KeyHash>> + Send + use<> {
        self.iter_hashes().map(|entry| {
            let (key, hash) = entry?;
            let (table, key) = keys::split_key(&key).ok_or(Error::DamagedRow("record key"))?;
            Ok(KeyHash { table, key: key.into(), hash })
        })
    }

    /// Whether the store has been [declared](crate::Store::declare_partial_replica) a partial
    /// replica.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn is_partial_replica(&self) -> Result<bool> {
        Ok(PartialReplica::load(&self.rows)?.0)
    }

    fn iter_hashes(&self) -> impl Iterator<Item = Keyed<u128>> + Send + use<> {
        self.iter_hashes_as(self.is_partial_replica().map(|is| is || self.compared_node.is_some()))
    }

    fn iter_hashes_as(
        &self,
        is_partial: Result<bool>,
    ) -> impl Iterator<Item = Keyed<u128>> + Send + use<> {
        let records = scan_by_record(self.rows.clone(), Keyspace::Records);
        let markers = scan_by_record(self.rows.clone(), Keyspace::Markers);
        let mut hasher = is_partial.and_then(|is_partial| {
            Ok(RecordHasher {
                tables: self.load_tables()?,
                is_partial,
                nodes: self.compared_node.clone().map(|other| [Arc::clone(&self.node.name), other]),
                values: Arc::clone(&self.node.values),
                now: self.now,
                bytes: Vec::new(),
            })
        });
        merge_join(records, markers).filter_map(move |pair| {
            let hashed = pair.and_then(|(key, (row, marker))| {
                let hasher = hasher.as_mut().map_err(|error| error.clone())?;
                let hash = hasher.hash_record(&key, row.as_deref(), marker.as_deref())?;
                Ok(hash.map(|hash| (key, hash)))
            });
            hashed.transpose()
        })
    }
}

struct RecordHasher {
    tables: Tables,
    is_partial: bool,
    /// The two nodes that compare their bodies.
    nodes: Option<[Arc<str>; 2]>,
    values: Arc<ValueFiles>,
    now: Version,
    bytes: Vec<u8>,
}

impl RecordHasher {
    fn hash_record(
        &mut self,
        key: &[u8],
        row: Option<&[u8]>,
        marker: Option<&[u8]>,
    ) -> Result<Option<u128>> {
        let exists =
            |row: &Row| row.state().exists() && row.expires_at().is_none_or(|at| at > self.now);
        let row = Row::decode(row).map_err(|error| keys::add_table_context(error, key))?;
        let row = Some(row).filter(exists);
        let marker = marker.map(decode_marker).transpose()?;
        if row.is_none() && marker.is_none() {
            return Ok(None);
        }
        let bytes = &mut self.bytes;
        bytes.clear();
        let is_stub = row.map(|row| row.state() == State::Stub);
        codec::append(
            bytes,
            &(serde_bytes::Bytes::new(key), marker.map(|marker| marker.version), is_stub),
        );

        let row = row.unwrap_or_default();
        let rules = self.tables.get(key).rules();
        let residency = row.retained().residency;
        let are_residents =
            |nodes: &[Arc<str>; 2]| nodes.iter().all(|node| residency.includes(node));
        let is_everywhere =
            residency.is_empty() || (!self.is_partial && rules.stub_fields.is_empty());
        let covers_body =
            !rules.is_cache && (is_everywhere || self.nodes.as_ref().is_some_and(are_residents));
        // Hash the decoded items, so that the result does not depend on the sender's encoding.
        let mut stream: Option<Box<Xxh3Default>> = None;
        for (name, value) in row.fields.iter() {
            if !covers_body && !rules.is_stub_field(name) {
                continue;
            }
            match ValueReference::from_value(&value) {
                None => codec::append(bytes, &(0u8, name, value)),
                Some(reference) => {
                    codec::append(bytes, &(0u8, name));
                    hash_large_value(
                        stream.get_or_insert_default(),
                        bytes,
                        self.values.pin(reference),
                    )?;
                }
            }
        }
        row.residency.iter().for_each(|node| codec::append(bytes, &(1u8, node)));
        if let Some(expires_at) = row.expires_at() {
            codec::append(bytes, &(2u8, expires_at));
        }
        let Some(mut stream) = stream else { return Ok(Some(xxh3_128(bytes))) };
        stream.update(bytes);
        Ok(Some(stream.digest128()))
    }
}

/// Hashes `buffer`, and then a large value as it would be encoded inline. `buffer` is left empty.
fn hash_large_value(stream: &mut Xxh3Default, buffer: &mut Vec<u8>, pin: ValuePin) -> Result<()> {
    let empty =
        if pin.reference.is_json { Value::Json("".into()) } else { Value::from(Vec::new()) };
    codec::append(buffer, &empty);
    // The last byte is the length of the empty value.
    buffer.pop();
    codec::append(buffer, &pin.reference.size_bytes);
    stream.update(buffer);
    let mut reader = FileReader::new(pin);
    while reader.read_chunk(buffer)? {
        stream.update(buffer);
    }
    Ok(())
}
