//! Operands: the edits whose result depends on the value before them. Each has a row of its own
//! until it is collected, so that a late write can recompute the value.

use applyonce_audit::{Addend, Edit, Limits, RequestToken, Stamp, StampRef, Value, Version, codec};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::model::mask_reference;

/// What an operand applies to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Slot<'a> {
    Field(&'a str),
    /// The record's expiry, whose value is an encoded `ExpiryState`.
    Expiry,
    /// The record's projected patches. It has no value.
    Gap,
}

/// The order of the variants is part of the stored format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Operand<'a> {
    Add(Addend),
    Max(#[serde(borrow)] Value<'a>),
    Min(#[serde(borrow)] Value<'a>),
    Merge(#[serde(borrow)] Value<'a>, Option<RequestToken>),
    Expiry(Version),
    Gap,
}

impl<'a> Operand<'a> {
    /// The operand of `edit`, or else the value that it sets.
    pub fn from_edit(edit: Edit<'a>) -> Result<Self, Option<Value<'a>>> {
        match edit {
            Edit::Set(value) => Err(Some(value)),
            Edit::Unset => Err(None),
            Edit::Add(addend) => Ok(Self::Add(addend)),
            Edit::Max(value) => Ok(Self::Max(value)),
            Edit::Min(value) => Ok(Self::Min(value)),
            Edit::Merge(value, token) => Ok(Self::Merge(value, token)),
        }
    }

    /// The edit that has this operand.
    pub fn into_edit(self) -> Option<Edit<'a>> {
        match self {
            Self::Add(addend) => Some(Edit::Add(addend)),
            Self::Max(value) => Some(Edit::Max(value)),
            Self::Min(value) => Some(Edit::Min(value)),
            Self::Merge(value, token) => Some(Edit::Merge(value, token)),
            Self::Expiry(_) | Self::Gap => None,
        }
    }

    pub fn token(&self) -> Option<RequestToken> {
        match self {
            Self::Add(addend) => addend.token,
            Self::Merge(_, token) => *token,
            _ => None,
        }
    }
}

/// An operand as its row stores it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredOperand<'a> {
    #[serde(borrow)]
    pub operand: Operand<'a>,
    /// Whether a later operand with the same request token has replaced it.
    pub is_cancelled: bool,
}

impl<'a> StoredOperand<'a> {
    /// A plain integer add is encoded alone, as in format 1. Any other is prefixed with a zero.
    pub fn encode(&self) -> Vec<u8> {
        if let Operand::Add(addend) = &self.operand
            && let Some(amount) = addend.as_plain_int()
        {
            return codec::encode(&amount);
        }
        codec::encode(&(0_i64, self))
    }

    pub fn decode(mut row: &'a [u8]) -> Result<Self> {
        let stored = match codec::take::<i64>(&mut row) {
            Some(amount) if row.is_empty() => {
                Some(Self { operand: Operand::Add(amount.into()), is_cancelled: false })
            }
            Some(0) => codec::decode(row),
            _ => None,
        };
        stored.ok_or(Error::DamagedRow("operand row"))
    }

    /// Checks an operand for `slot` that comes from a snapshot or is being verified.
    pub fn validate(&self, slot: Slot) -> Result<()> {
        let limits = Limits { value_bytes: usize::MAX, ..Limits::default() };
        let is_valid = match (&self.operand, slot) {
            (Operand::Merge(value, token), Slot::Field(_)) => {
                let value = mask_reference(value).unwrap_or_else(|| value.clone());
                limits.check_edit(&Edit::Merge(value, *token)).is_ok()
            }
            (operand, Slot::Field(_)) => {
                operand.clone().into_edit().is_some_and(|edit| limits.check_edit(&edit).is_ok())
            }
            (Operand::Expiry(expires_at), Slot::Expiry) => expires_at.0 <= Limits::HIGHEST_NUMBER,
            (Operand::Gap, Slot::Gap) => true,
            _ => false,
        };
        if is_valid && (self.operand.token().is_some() || !self.is_cancelled) {
            Ok(())
        } else {
            Err(Error::DamagedRow("operand row"))
        }
    }
}

/// The stamps above `after` and below `before`. `None` is no bound.
#[derive(Clone, Copy, Default)]
pub struct StampRange<'a> {
    pub after: Option<StampRef<'a>>,
    pub before: Option<StampRef<'a>>,
}

impl<'a> StampRange<'a> {
    pub fn above(after: Option<StampRef<'a>>) -> Self {
        Self { after, before: None }
    }
}

/// Operand rows in stamp order, still encoded.
pub type OperandPage = Vec<(Stamp, Vec<u8>)>;

/// Reads one record's operand rows, and keeps its *partial results*: the value of a slot after
/// some of its operands. Those are only a cache, from which a late operand resumes.
pub trait OperandReader {
    /// The first operands in `range`: at least one if there are any, and a bounded size.
    fn read_page(&self, slot: Slot, range: StampRange) -> Result<OperandPage>;

    fn contains(&self, slot: Slot, stamp: StampRef) -> Result<bool>;

    /// The store's effective horizon.
    fn read_horizon(&self) -> Result<Option<Version>>;

    fn get_partial_result(&self, slot: Slot, stamp: StampRef) -> Result<Option<Vec<u8>>>;

    fn find_last_partial_result(
        &self,
        slot: Slot,
        range: StampRange,
    ) -> Result<Option<(Stamp, Vec<u8>)>>;

    /// A reader whose merge is discarded ignores this.
    fn set_partial_result(&mut self, slot: Slot, stamp: StampRef, value: &[u8]) -> Result<()>;
}

/// The effect of request tokens on a new operand.
#[derive(Default)]
pub struct Deduplication {
    /// Whether a later operand replaces the new one.
    pub is_cancelled: bool,
    /// The earlier operands that the new one replaces, as they were stored before.
    pub cancelled: OperandPage,
}

/// Writes one record's operand rows.
pub trait OperandWriter: OperandReader {
    /// Stores an operand. Those at or below `counted_above` are no longer part of the slot.
    fn insert(
        &mut self,
        slot: Slot,
        stamp: StampRef,
        operand: &Operand,
        counted_above: Option<StampRef>,
    ) -> Result<Deduplication>;

    fn remove_gap(&mut self, stamp: StampRef) -> Result<()>;
}
