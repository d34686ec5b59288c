//! Admission control on versions: they must be above the horizon, and not far ahead of the clock.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use applyonce_audit::{TransactionRef, Version};

use crate::error::{Error, Result};
use crate::hook::Cause;
use crate::model::{OutcomeCounters, Time, Versions};
use crate::storage::Horizon;

/// A version up to this far ahead of the clock causes no warning.
pub const TOLERATED_SKEW: Duration = Duration::from_secs(30);

const MAX_SKEW: Duration = Duration::from_hours(24);
const WARNING_INTERVAL_MICROS: u64 = 60_000_000;

/// Checks versions against the horizon and the clock.
pub struct Admission {
    horizon: Horizon,
    /// The effective horizon, or 0, for readers that do not hold the commit lock.
    horizon_version: Arc<AtomicU64>,
    unit: Versions,
    now: Time,
    warned_of_skew_at: Option<Time>,
}

impl Admission {
    pub fn new(unit: Option<Versions>, now: Time) -> Self {
        Self {
            horizon: Horizon::default(),
            horizon_version: Arc::default(),
            unit: unit.unwrap_or_default(),
            now,
            warned_of_skew_at: None,
        }
    }

    pub fn now(&self) -> Time {
        self.now
    }

    pub fn set_now(&mut self, now: Time) {
        self.now = now;
    }

    pub fn horizon(&self) -> Horizon {
        self.horizon
    }

    pub fn set_horizon(&mut self, horizon: Horizon) {
        self.horizon = horizon;
        self.horizon_version.store(horizon.effective.unwrap_or_default().0, Ordering::Release);
    }

    pub fn share_horizon_version(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.horizon_version)
    }

    /// The later of the clock and the horizon.
    pub fn get_expiry_version(&self) -> Version {
        self.unit.version_at(self.now).max(self.horizon.effective).unwrap_or_default()
    }

    pub fn set_unit(&mut self, unit: Option<Versions>) {
        self.unit = unit.unwrap_or_default();
    }

    /// Checks the version of every write. Forgets are exempt from the horizon.
    pub fn admit(
        &mut self,
        transaction: &TransactionRef,
        cause: Cause,
        counters: &mut OutcomeCounters,
    ) -> Result<()> {
        let origin = transaction.header.origin;
        for index in 0..transaction.writes.len() {
            let stamp = transaction.stamp(index);
            if self.unit == Versions::Sequence && transaction.writes[index].expires_at.is_some() {
                return Err(Error::ExpiryWithoutClock);
            }
            if let Some(horizon) = self.horizon.effective
                && stamp.version <= horizon
                && !stamp.is_forget
            {
                return Err(Error::BelowHorizon { version: stamp.version, horizon });
            }
            // A local write must exceed its key's versions, however far ahead those are, and an
            // admitted one has passed this check on another store.
            if matches!(cause, Cause::Local | Cause::Admitted) {
                self.warn_if_ahead(origin, stamp.version, counters);
            } else {
                self.check_clock(origin, stamp.version, counters)?;
            }
        }
        Ok(())
    }

    /// Rejects a version that is more than [`MAX_SKEW`] ahead of the clock.
    pub fn check_clock(
        &mut self,
        origin: &str,
        version: Version,
        counters: &mut OutcomeCounters,
    ) -> Result<()> {
        if let Some(now) = self.get_clock_if_ahead(version, MAX_SKEW) {
            return Err(Error::VersionAhead { version, now, unit: self.unit });
        }
        self.warn_if_ahead(origin, version, counters);
        Ok(())
    }

    fn warn_if_ahead(&mut self, origin: &str, version: Version, counters: &mut OutcomeCounters) {
        let Some(clock) = self.get_clock_if_ahead(version, TOLERATED_SKEW) else { return };
        counters.unreported.ahead_of_clock += 1;
        let since_warning = self.warned_of_skew_at.map(|time| time.0.abs_diff(self.now.0));
        if since_warning.is_none_or(|micros| micros > WARNING_INTERVAL_MICROS) {
            self.warned_of_skew_at = Some(self.now);
            tracing::warn!(?origin, %version, %clock, "a version is ahead of the clock");
        }
    }

    /// The clock as a version, if `version` is more than `skew` ahead of it.
    #[inline]
    fn get_clock_if_ahead(&self, version: Version, skew: Duration) -> Option<Version> {
        let unit = self.unit;
        let now = unit.version_at(self.now)?;
        (version > now && version.0 - now.0 > unit.count_in(skew)?).then_some(now)
    }
}
