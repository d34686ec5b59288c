//! The size limits of a transaction and its parts.

/// The maximum sizes of the parts of a transaction. They are the same on every engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The longest value; 64 MiB by default.
    pub value_bytes: usize,
    /// The longest encoded transaction; 256 MiB by default, and never above 1 GiB.
    pub transaction_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { value_bytes: 64 << 20, transaction_bytes: 256 << 20 }
    }
}

impl Limits {
    /// The longest name of an origin, table, field, node or hook.
    pub const NAME_BYTES: usize = 255;
    /// The longest key.
    pub const KEY_BYTES: usize = 1024;
    /// The highest log key or version.
    pub const HIGHEST_NUMBER: u64 = i64::MAX as u64;
    /// The most digits that the amount of an add has on either side of the point.
    pub const OPERAND_DIGITS: usize = 38;
    /// A field with more digits than this on either side of the point is not a number to `add`.
    pub const NUMBER_DIGITS: usize = 400;
    /// The upper bound of `transaction_bytes`.
    pub(crate) const MAX_TRANSACTION_BYTES: usize = 1 << 30;
}
