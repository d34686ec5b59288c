//! The lease that a write presents in its headers.

use applyonce::{Draft, Time};
use applyonce_fence::{Fence, Generation, Lease};
use hyper::HeaderMap;
use percent_encoding::percent_decode;

use super::app::App;
use super::error::{ApiError, Result};

const HEADERS: [&str; 3] = ["lease-shard", "lease-holder", "lease-epoch"];

/// A write's lease, if it has one.
pub struct PresentedLease(Option<(Fence, Lease)>);

impl PresentedLease {
    pub fn from_headers(app: &App, headers: &HeaderMap) -> Result<Self> {
        if !HEADERS.iter().any(|name| headers.contains_key(*name)) {
            return Ok(Self(None));
        }
        let lease = parse_lease(headers).ok_or_else(|| {
            ApiError::invalid(
                "send one each of Lease-Shard, Lease-Holder and Lease-Epoch, a number",
            )
        })?;
        Ok(Self(Some((app.get_fence()?, lease))))
    }

    /// Checks the lease against the writes in `draft`, so call it after adding them.
    pub fn admit(&self, draft: &mut Draft) -> applyonce::Result<()> {
        if let Some((fence, lease)) = &self.0 {
            fence.admit(lease, draft)?;
        }
        Ok(())
    }
}

fn parse_lease(headers: &HeaderMap) -> Option<Lease> {
    let [shard, holder, epoch] = HEADERS.map(|name| {
        let mut values = headers.get_all(name).iter();
        let (Some(value), None) = (values.next(), values.next()) else { return None };
        Some(percent_decode(value.as_bytes()).decode_utf8().ok()?.into_owned())
    });
    Some(build_lease(shard?, holder?, Generation(epoch?.parse().ok()?)))
}

/// `expires_at` is a placeholder, since the host uses its own record of the expiry.
pub fn build_lease(shard: String, holder: String, epoch: Generation) -> Lease {
    Lease { shard, holder, epoch, expires_at: Time(0) }
}
