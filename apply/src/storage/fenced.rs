//! Key ranges that accept local writes only with a permit. They are stored, so that a program
//! without the fencing layer cannot bypass them.

use applyonce_audit::Write;
use serde::{Deserialize, Serialize};

use super::metadata::Meta;
use crate::error::{Error, Result};

/// The keys of one shard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FencedRange {
    /// The name that [`Draft::permit`](crate::Draft::permit) takes.
    pub shard: String,
    /// Its table.
    pub table: String,
    /// The common prefix of its keys.
    pub prefix: Vec<u8>,
    /// The node that hosts it, if that is fixed. [`Error::Fenced`] reports it.
    pub host: Option<String>,
}

impl FencedRange {
    /// Whether the record is in the range.
    pub fn contains(&self, table: &str, key: &[u8]) -> bool {
        self.table == table && self.has_key(key)
    }

    /// Whether `key`, of the range's table, is in the range.
    #[inline]
    pub fn has_key(&self, key: &[u8]) -> bool {
        // Comparing with an empty vector can cost a quarter of a read: glibc does a masked load
        // from its dangling pointer, and suppressing that fault is slow.
        self.prefix.is_empty() || key.starts_with(&self.prefix)
    }

    /// Whether `write` is to a record in the range, as a truncate of its table is.
    pub fn is_affected_by(&self, write: &Write) -> bool {
        self.contains(write.table, write.key) || write.reaches(&self.table, &self.prefix)
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct FencedRanges(pub Vec<FencedRange>);

impl Meta for FencedRanges {
    const NAME: &str = "fenced";
}

impl FencedRanges {
    /// Fails if a write is to a shard that is not in `permits`. Forgets are exempt, so that erasure
    /// never depends on a lease.
    pub fn check<'a>(
        &self,
        writes: impl Iterator<Item = Write<'a>>,
        permits: &[String],
    ) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        for write in writes.filter(|write| !write.op.forgets()) {
            let lacks_permit = |range: &&FencedRange| {
                range.is_affected_by(&write) && !permits.contains(&range.shard)
            };
            if let Some(FencedRange { shard, host, .. }) = self.0.iter().find(lacks_permit) {
                metrics::counter!("applyonce_fence_refusals_total", "reason" => "lease_required")
                    .increment(1);
                return Err(Error::Fenced {
                    shard: shard.as_str().into(),
                    host: host.as_deref().map(Into::into),
                });
            }
        }
        Ok(())
    }
}
