//! Edits to single fields.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::named::{self, named_list};
use crate::{Number, Value, Version};

named_list! {
    /// Edits to the fields of one record. Each field may be named once.
    ///
    /// Chain [`set`](Self::set), [`add`](Self::add) and the other methods for a few edits; collect
    /// pairs of name and [`Edit`] for many.
    Patch, PatchRef
}

/// What a [`Patch`] does to one field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit<'a> {
    /// Sets the field to this value.
    Set(Value<'a>),
    /// Removes the field.
    Unset,
    /// Adds to it, exactly. A missing or null field takes the amount, and any other field that is
    /// not a number stays as it is.
    Add(Addend),
    /// Keeps the larger of the field and this number, as it is spelled, and the field on a tie.
    /// Other fields are treated as by [`Add`](Self::Add).
    Max(Value<'a>),
    /// As [`Max`](Self::Max), but keeps the smaller.
    Min(Value<'a>),
    /// Passes the field and this operand to the table's merge function.
    Merge(Value<'a>, Option<RequestToken>),
}

impl Edit<'_> {
    /// The request token of an add or a merge.
    pub fn token(&self) -> Option<RequestToken> {
        match self {
            Self::Add(addend) => addend.token,
            Self::Merge(_, token) => *token,
            _ => None,
        }
    }

    /// Replaces the request token of an add or a merge. The other edits are idempotent, and have
    /// none.
    pub fn with_token(self, token: Option<RequestToken>) -> Self {
        match self {
            Self::Add(addend) => Self::Add(Addend { token, ..addend }),
            Self::Merge(operand, _) => Self::Merge(operand, token),
            edit => edit,
        }
    }
}

/// The operand of an [`Edit::Add`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addend {
    /// The number to add.
    pub amount: Number,
    /// Identifies the request that made the add, if it may have been repeated on another replica.
    pub token: Option<RequestToken>,
}

/// Makes a repeated add or merge count once: it is cancelled by a later one on the same field that
/// has the same `hash` and a version below this one's `until`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestToken {
    /// The hash of the request's idempotency key.
    pub hash: [u8; 16],
    /// The version from which the same hash belongs to a new request.
    pub until: Version,
}

impl<N: Into<Number>> From<N> for Addend {
    fn from(amount: N) -> Self {
        Self { amount: amount.into(), token: None }
    }
}

impl Addend {
    /// The amount, if it is a 64-bit integer and there is no token.
    pub fn as_plain_int(&self) -> Option<i64> {
        if self.token.is_none() { self.amount.as_int() } else { None }
    }
}

/// An [`Edit`] as it is encoded. The order of the variants is part of the wire format.
#[derive(Serialize, Deserialize)]
enum EncodedEdit<V, A> {
    Set(V),
    Unset,
    AddInt(i64),
    Add(A),
    Max(V),
    Min(V),
    Merge(V, Option<RequestToken>),
}

impl<'a> named::Item<'a> for Edit<'a> {}

impl Serialize for Edit<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encoded = match self {
            Self::Set(value) => EncodedEdit::Set(value),
            Self::Unset => EncodedEdit::Unset,
            Self::Add(addend) => match addend.as_plain_int() {
                Some(amount) => EncodedEdit::AddInt(amount),
                None => EncodedEdit::Add(addend),
            },
            Self::Max(value) => EncodedEdit::Max(value),
            Self::Min(value) => EncodedEdit::Min(value),
            Self::Merge(operand, token) => EncodedEdit::Merge(operand, *token),
        };
        encoded.serialize(serializer)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Edit<'a> {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match EncodedEdit::deserialize(deserializer)? {
            EncodedEdit::Set(value) => Self::Set(value),
            EncodedEdit::Unset => Self::Unset,
            EncodedEdit::AddInt(amount) => Self::Add(amount.into()),
            EncodedEdit::Add(addend) => Self::Add(addend),
            EncodedEdit::Max(value) => Self::Max(value),
            EncodedEdit::Min(value) => Self::Min(value),
            EncodedEdit::Merge(operand, token) => Self::Merge(operand, token),
        })
    }
}

impl Patch {
    /// A patch with no edits yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets `field` to `value`.
    pub fn set<'a>(self, field: &str, value: impl Into<Value<'a>>) -> Self {
        self.with_edit(field, Edit::Set(value.into()))
    }

    /// Removes `field`.
    pub fn unset(self, field: &str) -> Self {
        self.with_edit(field, Edit::Unset)
    }

    /// Adds the integer `amount` to `field`.
    pub fn add(self, field: &str, amount: i64) -> Self {
        self.add_number(field, amount.into())
    }

    /// Adds any decimal `amount` to `field`.
    pub fn add_number(self, field: &str, amount: Number) -> Self {
        self.with_edit(field, Edit::Add(amount.into()))
    }

    /// Raises `field` to `number`, if that is larger.
    pub fn max<'a>(self, field: &str, number: impl Into<Value<'a>>) -> Self {
        self.with_edit(field, Edit::Max(number.into()))
    }

    /// Lowers `field` to `number`, if that is smaller.
    pub fn min<'a>(self, field: &str, number: impl Into<Value<'a>>) -> Self {
        self.with_edit(field, Edit::Min(number.into()))
    }

    /// Passes `field` and `operand` to the table's merge function.
    pub fn merge<'a>(self, field: &str, operand: impl Into<Value<'a>>) -> Self {
        self.with_edit(field, Edit::Merge(operand.into(), None))
    }

    fn with_edit(self, field: &str, edit: Edit) -> Self {
        self.as_ref().iter().chain([(field, edit)]).collect()
    }
}

impl<'a, N: AsRef<str>> FromIterator<(N, Edit<'a>)> for Patch {
    fn from_iter<I: IntoIterator<Item = (N, Edit<'a>)>>(edits: I) -> Self {
        Self(named::encode(edits))
    }
}

impl<'a> PatchRef<'a> {
    /// The fields and their edits, in byte order of the names.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, Edit<'a>)> {
        named::iter(self.0)
    }
}
