//! `ETag`, `If-Match` and `If-None-Match`, evaluated against this node's record.

use applyonce::integration::codec;
use applyonce::{Draft, Record};
use hyper::HeaderMap;
use hyper::header::{HeaderName, IF_MATCH, IF_NONE_MATCH};

use super::error::{ApiError, Result};

/// If a field has this size, the tag is computed from the fields' checksums, which needs no I/O.
const MIN_CHECKSUMMED_BYTES: u64 = 256 << 10;
/// Differs from the first byte of encoded optional fields.
const CHECKSUM_TAG: u8 = 2;

/// A strong entity tag, with its quotes.
///
/// `Record::revision` is not used, since collection changes it and it differs between members.
pub fn compute_etag(record: &Record) -> applyonce::Result<String> {
    let version = record.stamp().map(|stamp| stamp.version);
    let mut encoded = codec::encode(&(version, record.state().name()));
    if record.open_fields().any(|(_, value)| value.size_bytes() >= MIN_CHECKSUMMED_BYTES) {
        for (name, value) in record.open_fields() {
            codec::append(&mut encoded, &(CHECKSUM_TAG, name, value.is_json(), value.checksum()));
        }
    } else {
        codec::append(&mut encoded, &record.try_fields()?);
    }
    codec::append(&mut encoded, &record.residency());
    if let Some(expires_at) = record.expires_at() {
        codec::append(&mut encoded, &expires_at);
    }
    let hash = xxhash_rust::xxh3::xxh3_128(&encoded);
    Ok(format!("\"{hash:032x}\""))
}

/// The conditional headers of one request.
#[derive(Default)]
pub struct Conditions {
    if_match: Option<Vec<String>>,
    if_none_match: Option<Vec<String>>,
}

/// The header whose condition a record does not satisfy.
#[derive(PartialEq)]
pub enum FailedCondition {
    IfMatch,
    IfNoneMatch,
}

impl Conditions {
    pub fn parse(headers: &HeaderMap) -> Result<Self> {
        let if_match = parse_list(headers, IF_MATCH);
        let if_none_match = parse_list(headers, IF_NONE_MATCH);
        // A malformed tag matches nothing, which is safe for `If-Match` alone.
        if if_none_match.iter().flatten().any(|tag| !is_well_formed(tag)) {
            return Err(ApiError::invalid("If-None-Match must be `*`, or ETags in double quotes"));
        }
        Ok(Self { if_match, if_none_match })
    }

    /// For a route that cannot evaluate conditions, where ignoring one would be unsafe.
    pub fn reject_any(headers: &HeaderMap) -> Result<()> {
        if headers.contains_key(IF_MATCH) || headers.contains_key(IF_NONE_MATCH) {
            let message = "If-Match and If-None-Match apply only to writes of one record, and to a GET of it without fetch";
            return Err(ApiError::invalid(message));
        }
        Ok(())
    }

    /// `etag` is `None` if the record does not exist.
    pub fn find_failed(&self, etag: Option<&str>) -> Option<FailedCondition> {
        let matches = |tag: &str| etag.is_some_and(|etag| tag == "*" || tag == etag);
        if let Some(tags) = &self.if_match
            && !tags.iter().any(|tag| matches(tag))
        {
            return Some(FailedCondition::IfMatch);
        }
        let mut excluded = self.if_none_match.iter().flatten();
        excluded.any(|tag| matches(strip_weak_prefix(tag))).then_some(FailedCondition::IfNoneMatch)
    }

    /// Fails with `Error::Changed` if the record fails a condition. It runs inside the commit, so
    /// no other write can come between the check and the write.
    pub fn check_in_draft(
        &self,
        draft: &mut Draft,
        table: &str,
        key: &[u8],
    ) -> applyonce::Result<()> {
        if self.if_match.is_none() && self.if_none_match.is_none() {
            return Ok(());
        }
        let record = draft.get(table, key)?;
        let etag = record.exists().then(|| compute_etag(&record)).transpose()?;
        match self.find_failed(etag.as_deref()) {
            Some(_) => Err(applyonce::Error::Changed),
            None => Ok(()),
        }
    }
}

/// Returns the elements of every `name` header. A tag that contains a comma is split, which is
/// harmless since `compute_etag` never produces one.
fn parse_list(headers: &HeaderMap, name: HeaderName) -> Option<Vec<String>> {
    let mut tags = Vec::new();
    for value in headers.get_all(name) {
        let text = String::from_utf8_lossy(value.as_bytes());
        tags.extend(text.split(',').map(|tag| tag.trim().to_owned()));
    }
    (!tags.is_empty()).then_some(tags)
}

fn strip_weak_prefix(tag: &str) -> &str {
    tag.strip_prefix("W/").unwrap_or(tag)
}

fn is_well_formed(tag: &str) -> bool {
    tag == "*" || matches!(strip_weak_prefix(tag).as_bytes(), [b'"', .., b'"'])
}
