//! The wall clock and its timestamp type.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use time::format_description::well_known::Rfc3339;
use time::{Duration, OffsetDateTime};

/// A reading of a [`Clock`], in microseconds since 1970. As text and in JSON it is RFC 3339,
/// written in UTC and read with any offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let since_epoch = Duration::microseconds(i64::try_from(self.0).unwrap_or(i64::MAX));
        // Saturates at the end of 9999, the last year that RFC 3339 can express.
        let time = OffsetDateTime::UNIX_EPOCH.saturating_add(since_epoch);
        let (hour, minute, second, millisecond) = time.to_hms_milli();
        write!(f, "{}T{hour:02}:{minute:02}:{second:02}.{millisecond:03}Z", time.date())
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            serializer.serialize_u64(self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return u64::deserialize(deserializer).map(Self);
        }
        let text = String::deserialize(deserializer)?;
        let time = OffsetDateTime::parse(&text, &Rfc3339).map_err(de::Error::custom)?;
        Ok(SystemTime::from(time).into())
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64))
    }
}

/// The wall clock. A store stays correct when it jumps or runs backwards.
pub trait Clock: Send + Sync + 'static {
    /// Microseconds since 1970.
    fn now_micros(&self) -> u64;
}

/// The operating system's clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now_micros(&self) -> u64 {
        Time::from(SystemTime::now()).0
    }
}

impl<F: Fn() -> u64 + Send + Sync + 'static> Clock for F {
    fn now_micros(&self) -> u64 {
        self()
    }
}
