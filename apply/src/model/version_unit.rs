//! The unit of a store's versions.

use std::time::Duration;

use applyonce_audit::Version;
use serde::{Deserialize, Serialize};

use super::clock::Time;

/// September 2001, in microseconds. A lower version is not a recent time in that unit.
pub const MIN_MICROSECOND_VERSION: Version = Version(1_000_000_000_000_000);
/// 2^36 milliseconds, in March 1972. Below it, a float version must be an integer.
const MIN_FLOAT_TIME: f64 = (1u64 << 36) as f64;
/// The number of `f64` values per millisecond, from November 2004 to September 2039.
const FLOATS_PER_MILLISECOND: u128 = 1 << 12;

/// The unit of a store's versions.
///
/// With a unit of time, local writes take the clock's reading, and a replicated version more than
/// 24 hours ahead of the clock is rejected.
// The order of the variants is part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Versions {
    /// Microseconds since 1970.
    #[default]
    Clock,
    /// Any other sequence. No version is too far ahead, and local writes take the next number.
    Sequence,
    /// Milliseconds since 1970.
    Milliseconds,
    /// Nanoseconds since 1970.
    Nanoseconds,
    /// Milliseconds since 1970 as an `f64`, as JavaScript hosts use. Convert versions and log keys
    /// with [`encode_float`](Self::encode_float). As in a store with no named unit, local writes
    /// take the next number while all replicated versions are small integers.
    FloatMilliseconds,
}

impl Versions {
    /// The unit's name: `microseconds`, `milliseconds`, `nanoseconds`, `float-milliseconds` or
    /// `sequence`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Clock => "microseconds",
            Self::Sequence => "sequence",
            Self::Milliseconds => "milliseconds",
            Self::Nanoseconds => "nanoseconds",
            Self::FloatMilliseconds => "float-milliseconds",
        }
    }

    /// How many versions `duration` spans; `None` for a sequence. Float milliseconds are counted
    /// at their precision until 2039, so afterwards the count spans more than `duration`.
    pub fn count_in(self, duration: Duration) -> Option<u64> {
        let count = match self {
            Self::Clock => duration.as_micros(),
            Self::Sequence => return None,
            Self::Milliseconds => duration.as_millis(),
            Self::Nanoseconds => duration.as_nanos(),
            Self::FloatMilliseconds => duration.as_nanos() * FLOATS_PER_MILLISECOND / 1_000_000,
        };
        Some(u64::try_from(count).unwrap_or(u64::MAX))
    }

    /// The version that corresponds to `time`; `None` for a sequence.
    pub fn version_at(self, time: Time) -> Option<Version> {
        if self == Self::FloatMilliseconds {
            let milliseconds = Self::encode_float(time.0 as f64 / 1000.0);
            return Some(Version(milliseconds.unwrap_or(time.0 / 1000)));
        }
        self.count_in(Duration::from_micros(time.0)).map(Version)
    }

    /// The version that is `duration` after `version`; `None` for a sequence.
    pub(crate) fn add_duration(self, version: Version, duration: Duration) -> Option<Version> {
        if self == Self::FloatMilliseconds
            && let Some(milliseconds) = Self::decode_float(version.0)
        {
            let sum = milliseconds + duration.as_secs_f64() * 1000.0;
            return Some(Version(Self::encode_float(sum).unwrap_or(sum as u64)));
        }
        Some(Version(version.0.saturating_add(self.count_in(duration)?)))
    }

    /// The version or log key for `number` in [`FloatMilliseconds`](Self::FloatMilliseconds). The
    /// mapping keeps order, and adjacent floats get adjacent numbers.
    ///
    /// An integer below 2^36 maps to itself, so that a sequence stays dense, and a larger number to
    /// its IEEE 754 bits. It is `None` for a fraction below 2^36, and for a negative or non-finite
    /// number.
    ///
    /// ```
    /// # use applyonce::Versions;
    /// let time = 1_700_000_000_000.5;
    /// let version = Versions::encode_float(time).ok_or("not a version")?;
    /// assert_eq!(Versions::decode_float(version + 1), Some(time.next_up()));
    /// assert_eq!(Versions::encode_float(7.0), Some(7));
    /// # Ok::<(), &str>(())
    /// ```
    pub fn encode_float(number: f64) -> Option<u64> {
        if (0.0..MIN_FLOAT_TIME).contains(&number) {
            return (number.fract() == 0.0).then_some(number as u64);
        }
        (MIN_FLOAT_TIME..f64::INFINITY).contains(&number).then(|| number.to_bits())
    }

    /// The inverse of [`encode_float`](Self::encode_float); `None` if no number maps to `encoded`.
    pub fn decode_float(encoded: u64) -> Option<f64> {
        let candidates = [encoded as f64, f64::from_bits(encoded)];
        candidates.into_iter().find(|number| Self::encode_float(*number) == Some(encoded))
    }
}
