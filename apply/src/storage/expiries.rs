//! The index of records by expiry, and how much of it the hooks have been told of.
//!
//! A write that does not read the old row leaves its entry behind, so an entry counts only if its
//! record still has that expiry.

use applyonce_audit::Version;
use applyonce_engine::BufferWriter;
use serde::{Deserialize, Serialize};

use super::keys::{Key, Keyspace};
use super::metadata::Meta;
use crate::error::{Error, Result};

/// Hooks have seen a record expire if its entry's key is below this one.
#[derive(Default, Serialize, Deserialize)]
pub struct ExpiryWatermark(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Meta for ExpiryWatermark {
    const NAME: &str = "expiry watermark";
}

/// The key of the entry of `record`. With an empty `record` it is below every entry of that version.
pub fn build_expiry_key(expires_at: Version, record: &[u8]) -> Key {
    let mut key = Keyspace::Expiries.build_numbered_key(expires_at.0);
    key.extend(record);
    key
}

/// The expiry and the record's key.
pub fn parse_expiry_key(key: &[u8]) -> Result<(Version, &[u8])> {
    let parts = key.get(1..).and_then(<[u8]>::split_first_chunk);
    let (version, record) = parts.ok_or(Error::DamagedRow("expiry key"))?;
    Ok((Version(u64::from_be_bytes(*version)), record))
}

/// Moves the entry of `record`. That is not logged, since replay moves it again.
#[inline]
pub fn update_expiry_entry(
    buffer: &mut BufferWriter,
    record: &[u8],
    old: Option<Version>,
    new: Option<Version>,
) -> Result<()> {
    if old != new {
        if let Some(old) = old {
            buffer.set(&build_expiry_key(old, record), None)?;
        }
        if let Some(new) = new {
            buffer.set(&build_expiry_key(new, record), Some(&[]))?;
        }
    }
    Ok(())
}
