//! Expiring the views that have been held too long.

use std::time::Duration;

use crate::inner::StoreInner;

/// The memory that outdated views may always hold, however small the write buffer.
const MIN_VIEW_BYTES: usize = 256 << 20;

pub fn expire_views(inner: &StoreInner) {
    let max_bytes = MIN_VIEW_BYTES.max(inner.settings.buffer_bytes);
    // An export reads one view for as long as it takes. Views expire oldest first, so it
    // suspends the lifetime of all, until it ends or stalls for a whole lifetime.
    let lifetime = inner.settings.view_lifetime;
    let max_age = if inner.transfers.is_exporting(lifetime) { Duration::MAX } else { lifetime };
    for views in inner.buffer.expire_views(max_age, max_bytes) {
        for location in views.taken_at {
            metrics::counter!("applyonce_views_expired_total").increment(1);
            tracing::warn!(taken_at = %location, age = ?views.age, "a view was held too long and has expired");
        }
    }
}
