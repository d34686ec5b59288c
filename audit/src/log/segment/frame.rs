//! The encoding of frames and entries.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Position, codec};

/// The target size of a frame. A reader holds a whole frame in memory to verify its checksum.
pub const FRAME_BYTES: usize = 256 << 10;

/// One entry of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// An encoded transaction, and the [trailer](crate::split_outcomes) that it may have.
    Transaction(&'a [u8]),
    /// Data that only this store needs for recovery. It is never relayed.
    Local(&'a [u8]),
}

/// The prefix of an entry is twice its length, plus one if it is local.
pub(crate) const ENTRY_PREFIX_BYTES: usize = 4;

impl<'a> Entry<'a> {
    pub(crate) fn bytes(self) -> &'a [u8] {
        let (Self::Transaction(bytes) | Self::Local(bytes)) = self;
        bytes
    }

    /// The prefix of this entry when `trailer` is appended to it.
    pub(crate) fn encode_prefix(self, trailer: &[u8]) -> [u8; ENTRY_PREFIX_BYTES] {
        let length = self.bytes().len() + trailer.len();
        let prefix = (length as u32) << 1 | u32::from(matches!(self, Self::Local(_)));
        prefix.to_le_bytes()
    }

    pub(crate) fn decode_length(prefix: [u8; ENTRY_PREFIX_BYTES]) -> usize {
        (u32::from_le_bytes(prefix) >> 1) as usize
    }

    /// Decodes the entry at the start of `bytes`.
    pub(crate) fn decode_first(bytes: &'a [u8]) -> Option<Self> {
        let (prefix, rest) = bytes.split_first_chunk()?;
        let bytes = rest.get(..Self::decode_length(*prefix))?;
        Some(if prefix[0] & 1 == 0 { Self::Transaction(bytes) } else { Self::Local(bytes) })
    }
}

/// A frame without entries is a *seal*. It is written after each synced group, and the next group
/// overwrites it. It distinguishes corruption in the last group from a torn write.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct FrameHeader {
    #[serde(with = "postcard::fixint::le")]
    pub first_position: u64,
    #[serde(with = "postcard::fixint::le")]
    pub entry_count: u32,
    #[serde(with = "postcard::fixint::le")]
    pub body_bytes: u32,
    /// The distance in bytes back to the start of this frame's group. All earlier bytes were
    /// synced.
    #[serde(with = "postcard::fixint::le")]
    pub group_offset: u32,
    #[serde(with = "postcard::fixint::le")]
    pub body_checksum: u32,
}

impl FrameHeader {
    /// The encoded length, including the checksum.
    pub const BYTES: usize = 28;

    /// The checksum starts from the segment's `salt`, so that a payload cannot forge a header.
    pub fn append_to(&self, out: &mut Vec<u8>, salt: u32) {
        append_checked(out, self, salt);
    }

    pub fn decode(bytes: &[u8], salt: u32) -> Option<Self> {
        decode_checked(bytes.get(..Self::BYTES)?, salt)
    }

    /// The valid headers in `bytes` whose first position is in `positions`, with their offsets.
    pub fn search(
        bytes: &[u8],
        positions: RangeInclusive<u64>,
        salt: u32,
    ) -> impl Iterator<Item = (usize, Self)> {
        bytes.windows(Self::BYTES).enumerate().filter_map(move |(offset, bytes)| {
            if !positions.contains(&u64::from_le_bytes(*bytes.first_chunk()?)) {
                return None;
            }
            Some((offset, Self::decode(bytes, salt)?))
        })
    }

    pub fn encode_seal(next: Position, salt: u32) -> Vec<u8> {
        let mut seal = Vec::with_capacity(Self::BYTES);
        Self { first_position: next.0, ..Self::default() }.append_to(&mut seal, salt);
        seal
    }
}

/// Appends `value` and a CRC-32 of it that starts from `salt`.
pub(crate) fn append_checked(out: &mut Vec<u8>, value: &impl Serialize, salt: u32) {
    let start = out.len();
    codec::append(out, value);
    out.extend(compute_checksum(&out[start..], salt));
}

pub(crate) fn decode_checked<'a, T: Deserialize<'a>>(bytes: &'a [u8], salt: u32) -> Option<T> {
    codec::decode(strip_checksum(bytes, salt)?)
}

/// `bytes` without the trailing checksum, if that checksum matches.
pub(crate) fn strip_checksum(bytes: &[u8], salt: u32) -> Option<&[u8]> {
    let (checked, stored) = bytes.split_last_chunk()?;
    (compute_checksum(checked, salt) == *stored).then_some(checked)
}

pub(crate) fn compute_checksum(bytes: &[u8], salt: u32) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}
