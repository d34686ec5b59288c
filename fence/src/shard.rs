//! The configuration of one shard.

use applyonce::Limits;
use applyonce::integration::FencedRange;

use crate::path::validate_path;
use crate::{Error, Result};

/// A table, or its keys with one prefix, that has one lease and one generation. Configure the same
/// shards on every node.
#[derive(Clone, Debug)]
#[must_use]
pub struct Shard {
    pub(crate) range: FencedRange,
    pub(crate) max_stale_gap: u64,
    pub(crate) shares_epoch_authority: bool,
}

impl Shard {
    /// Creates a shard of all of `table`. `name` is a path, such as `orders/v3`, which scopes match
    /// by segment.
    pub fn new(name: &str, table: &str) -> Self {
        let range =
            FencedRange { shard: name.into(), table: table.into(), prefix: Vec::new(), host: None };
        Self { range, max_stale_gap: 0, shares_epoch_authority: false }
    }

    /// Restricts the shard to the keys that begin with `prefix`.
    pub fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.range.prefix = prefix.as_ref().into();
        self
    }

    /// Allows only `node` to host the shard. Otherwise the witness decides. The default witness
    /// lets every node host, so stores that replicate to each other need either this setting or an
    /// external witness.
    pub fn host(mut self, node: &str) -> Self {
        self.range.host = Some(node.into());
        self
    }

    /// Sets how many `generations` old the token of a [stale read](crate::Access::reconciling) may
    /// be. The default is 0. A host records the end of its last 64 epochs, and refuses older ones.
    pub fn max_stale_gap(mut self, generations: u64) -> Self {
        self.max_stale_gap = generations;
        self
    }

    /// Also serves tokens whose epoch is above the generation, for issuers that get their epochs
    /// from the shard's witness and may learn of one before the host does.
    pub fn shares_epoch_authority(mut self) -> Self {
        self.shares_epoch_authority = true;
        self
    }

    pub(crate) fn name(&self) -> &str {
        &self.range.shard
    }

    /// Checks the names, and that no shard in `others` has the same name or a key in common.
    pub(crate) fn validate(&self, others: &[Shard]) -> Result<()> {
        validate_path(self.name())?;
        let FencedRange { shard, table, prefix, .. } = &self.range;
        Limits::check_name("table name", table).map_err(applyonce::Error::from)?;
        for Shard { range: other, .. } in others {
            if other.shard == *shard
                || other.contains(table, prefix)
                || self.range.contains(&other.table, &other.prefix)
            {
                return Err(Error::Invalid(format!(
                    "shards {:?} and {shard:?} have the same name or overlapping keys",
                    other.shard
                )));
            }
        }
        Ok(())
    }
}
