//! Deciding whether a record has expired.

use std::sync::Arc;

use applyonce_audit::Version;
use applyonce_engine::Rows;

use crate::error::Result;
use crate::storage::{ExpiryWatermark, Meta, build_expiry_key};

/// The point in time of a read. It is consulted only for records that have an expiry.
pub trait ExpiryBound {
    /// Whether `expires_at`, the expiry of the record with key `record`, has been reached.
    fn has_reached(&self, expires_at: Version, record: &[u8]) -> Result<bool>;
}

/// The later of the clock and the horizon.
impl ExpiryBound for Version {
    fn has_reached(&self, expires_at: Version, _: &[u8]) -> Result<bool> {
        Ok(expires_at <= *self)
    }
}

/// The time of a view: a version, and the entries below an [`ExpiryWatermark`] if it has one.
pub struct ViewTime {
    pub now: Version,
    pub watermark: Option<Arc<[u8]>>,
}

impl ExpiryBound for ViewTime {
    fn has_reached(&self, expires_at: Version, record: &[u8]) -> Result<bool> {
        let is_reported = |watermark: &[u8]| *build_expiry_key(expires_at, record) < *watermark;
        Ok(expires_at <= self.now || self.watermark.as_deref().is_some_and(is_reported))
    }
}

/// The time of the hooks, which see a record expire only when the expirer tells them. So each
/// change's old record is the new one of the change before.
pub struct HookTime<'a, R>(pub &'a R);

impl<R: Rows> ExpiryBound for HookTime<'_, R> {
    fn has_reached(&self, expires_at: Version, record: &[u8]) -> Result<bool> {
        let ExpiryWatermark(watermark) = ExpiryWatermark::load(self.0)?;
        Ok(*build_expiry_key(expires_at, record) < *watermark)
    }
}
