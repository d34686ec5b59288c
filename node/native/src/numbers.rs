//! Converting versions and log keys between JavaScript's numbers and the store's integers.

use applyonce::{Time, Version, Versions};
use serde::Deserialize;

use crate::failure::{Failure, Result};

pub const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// A version or log key as the caller gave it. In JSON the number is text, since `serde_json` does
/// not parse every float exactly.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum HostNumber {
    Number(f64),
    /// The store's integer itself.
    BigInt(u64),
    /// Milliseconds since 1970, whatever the store's unit.
    Date(f64),
}

impl HostNumber {
    /// The store's integer for this number. `name` is the argument, for the error message.
    pub fn encode(self, name: &str, unit: Versions) -> Result<u64> {
        let encoded = match self {
            Self::BigInt(number) => Some(number),
            Self::Date(milliseconds) if milliseconds >= 0.0 => {
                let time = Time((milliseconds as u64).saturating_mul(1000));
                unit.version_at(time).map(|version| version.0)
            }
            Self::Date(_) => None,
            Self::Number(number) if unit == Versions::FloatMilliseconds => {
                Versions::encode_float(number)
            }
            Self::Number(number) => {
                let is_safe = (0.0..=MAX_SAFE_INTEGER as f64).contains(&number);
                (is_safe && number.fract() == 0.0).then_some(number as u64)
            }
        };
        encoded.ok_or_else(|| {
            let expected = match (self, unit) {
                (Self::Date(_), Versions::Sequence) => "a number",
                (Self::Date(_), _) => "a valid Date since 1970",
                (_, Versions::FloatMilliseconds) => "a non-negative integer, or a time after 1972",
                _ => "a non-negative safe integer, or a BigInt",
            };
            Failure::invalid(format!(
                "{name} must be {expected}, as the store's versionUnit is {:?}",
                unit.name()
            ))
        })
    }

    pub fn encode_version(self, name: &str, unit: Versions) -> Result<Version> {
        self.encode(name, unit).map(Version)
    }

    /// The inverse of [`encode`](Self::encode): a `Number` wherever that is exact.
    pub fn decode(encoded: u64, unit: Versions) -> Self {
        let number = match unit {
            Versions::FloatMilliseconds => Versions::decode_float(encoded),
            _ => (encoded <= MAX_SAFE_INTEGER).then_some(encoded as f64),
        };
        number.map_or(Self::BigInt(encoded), Self::Number)
    }
}

impl TryFrom<String> for HostNumber {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parsed = match text.split_once(':') {
            Some(("number", digits)) => digits.parse().ok().map(Self::Number),
            Some(("bigint", digits)) => digits.parse().ok().map(Self::BigInt),
            Some(("date", digits)) => digits.parse().ok().map(Self::Date),
            _ => None,
        };
        parsed.ok_or("a version or log key must be a number, or a BigInt from 0 to 2^63 - 1")
    }
}
