//! Exact decimal numbers, as `add` uses them.

use std::cmp::Ordering;
use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use bigdecimal::{BigDecimal, ToPrimitive};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

use crate::{Invalid, Limits, Value};

/// Longer text or a larger exponent is rejected before any arithmetic, which bounds its cost. Sums
/// of numbers within the limits stay below this.
const MAX_PARSED_DIGITS: usize = 1024;

/// An exact decimal number. Its arithmetic never wraps or rounds.
///
/// ```
/// # use applyonce_audit::Number;
/// let sum = &"0.1".parse::<Number>()? + &"0.20".parse()?;
/// assert_eq!(sum.to_string(), "0.3");
/// # Ok::<(), applyonce_audit::Invalid>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Number(Representation);

/// Each number has one representation, so equality is that of the values.
#[derive(Clone, PartialEq, Eq)]
enum Representation {
    Int(i64),
    /// Not a 64-bit integer, and without trailing zeros.
    Decimal(Box<BigDecimal>),
}

impl Number {
    /// The number 0.
    pub const ZERO: Self = Self(Representation::Int(0));

    /// The number in `value`. Returns `None` for any other value, and for a number whose length or
    /// exponent exceeds 1024.
    pub fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::Int(number) => Some(Self::from(*number)),
            Value::Json(text) => Self::parse_json(text),
            Value::Bytes(_) => None,
        }
    }

    /// Parses `text`, which is valid JSON, if it is a number.
    pub(crate) fn parse_json(text: &str) -> Option<Self> {
        let is_number = text.starts_with(|first: char| first == '-' || first.is_ascii_digit());
        if !is_number || text.len() > MAX_PARSED_DIGITS {
            return None;
        }
        let decimal = BigDecimal::from_str(text).ok()?;
        let exponent = decimal.fractional_digit_count().unsigned_abs();
        (exponent <= MAX_PARSED_DIGITS as u64).then(|| Self::from_decimal(&decimal))
    }

    fn from_decimal(decimal: &BigDecimal) -> Self {
        let normalized = decimal.normalized();
        match normalized.to_i64() {
            Some(number) if normalized.is_integer() => Self::from(number),
            _ => Self(Representation::Decimal(Box::new(normalized))),
        }
    }

    fn to_decimal(&self) -> BigDecimal {
        match &self.0 {
            Representation::Int(number) => BigDecimal::from(*number),
            Representation::Decimal(decimal) => BigDecimal::clone(decimal),
        }
    }

    /// The number, if it is a 64-bit integer.
    pub fn as_int(&self) -> Option<i64> {
        match self.0 {
            Representation::Int(number) => Some(number),
            Representation::Decimal(_) => None,
        }
    }

    /// The number, if it is a 128-bit integer.
    pub fn to_i128(&self) -> Option<i128> {
        let decimal = self.to_decimal();
        if decimal.is_integer() { decimal.to_i128() } else { None }
    }

    /// Checks that the number is short enough to be the amount of an add.
    pub(super) fn check_operand(&self) -> Result<(), Invalid> {
        if self.digit_count() > Limits::OPERAND_DIGITS { Err(Invalid::Operand) } else { Ok(()) }
    }

    /// The number of digits on the longer side of the decimal point.
    pub fn digit_count(&self) -> usize {
        match &self.0 {
            Representation::Int(number) => {
                number.unsigned_abs().checked_ilog10().unwrap_or(0) as usize + 1
            }
            Representation::Decimal(decimal) => {
                let fraction_digits = decimal.fractional_digit_count();
                let integer_digits = decimal.digits() as i64 - fraction_digits;
                integer_digits.max(fraction_digits) as usize
            }
        }
    }
}

impl Default for Number {
    fn default() -> Self {
        Self::ZERO
    }
}

impl From<i64> for Number {
    fn from(number: i64) -> Self {
        Self(Representation::Int(number))
    }
}

/// The value is spelled without an exponent or trailing zeros.
impl From<Number> for Value<'_> {
    fn from(number: Number) -> Self {
        match number.0 {
            Representation::Int(number) => Self::Int(number),
            Representation::Decimal(decimal) => Self::Json(decimal.to_plain_string().into()),
        }
    }
}

/// Parses a JSON number, such as `-2.50` or `1e3`.
impl FromStr for Number {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let value = Value::json(text).map_err(|_| Invalid::Operand)?;
        let number = Self::from_value(&value).ok_or(Invalid::Operand)?;
        number.check_operand()?;
        Ok(number)
    }
}

impl Ord for Number {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self.as_int(), other.as_int()) {
            (Some(left), Some(right)) => left.cmp(&right),
            _ => self.to_decimal().cmp(&other.to_decimal()),
        }
    }
}

impl PartialOrd for Number {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Add for &Number {
    type Output = Number;

    #[inline]
    fn add(self, other: Self) -> Number {
        if let (Some(left), Some(right)) = (self.as_int(), other.as_int())
            && let Some(sum) = left.checked_add(right)
        {
            return Number::from(sum);
        }
        Number::from_decimal(&(self.to_decimal() + other.to_decimal()))
    }
}

impl Sub for &Number {
    type Output = Number;

    #[inline]
    fn sub(self, other: Self) -> Number {
        if let (Some(left), Some(right)) = (self.as_int(), other.as_int())
            && let Some(difference) = left.checked_sub(right)
        {
            return Number::from(difference);
        }
        Number::from_decimal(&(self.to_decimal() - other.to_decimal()))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Representation::Int(number) => number.fmt(f),
            Representation::Decimal(decimal) => f.write_str(&decimal.to_plain_string()),
        }
    }
}

impl fmt::Debug for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// In a typed row or in JSON, a number is a JSON number with all its digits. Otherwise it is encoded
/// as the [`Value`] that it converts to.
impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            let text = RawValue::from_string(self.to_string()).map_err(ser::Error::custom)?;
            return text.serialize(serializer);
        }
        Value::from(self.clone()).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let text = Box::<RawValue>::deserialize(deserializer)?;
            return Self::parse_json(text.get()).ok_or_else(|| {
                de::Error::invalid_type(de::Unexpected::Other("value"), &"a number")
            });
        }
        let value = Value::deserialize(deserializer)?;
        // The text is untrusted, so only the canonical spelling is accepted.
        let is_plain = |text: &str| text.bytes().all(|byte| b"-.0123456789".contains(&byte));
        let number = match &value {
            Value::Json(text) if !is_plain(text) => None,
            value => Self::from_value(value),
        };
        match number {
            Some(number) if Value::from(number.clone()) == value => Ok(number),
            _ => Err(de::Error::custom("not a number in canonical form")),
        }
    }
}
