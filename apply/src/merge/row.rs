//! A record as the engine stores it.

use applyonce_audit::{FieldsRef, ResidencyRef, StampRef, Value, Version, codec};
use serde::{Deserialize, Serialize};

use super::body::Gaps;
use super::fold::{Field, Fold};
use super::history::History;
use super::operand::Slot;
use super::rules::Rules;
use crate::error::{Error, Result};
use crate::model::State;

/// The merged state of a key, with the stamps that a late write must be compared to.
#[derive(Clone, Copy, Default)]
pub struct Row<'a> {
    /// The last write that replaced everything.
    pub base: Option<Base<'a>>,
    /// The merged fields, ready to be read.
    pub fields: FieldsRef<'a>,
    pub residency: ResidencyRef<'a>,
    /// The latest relocate after the base.
    pub relocated: Option<StampRef<'a>>,
    /// The latest patch after the base.
    pub patched: Option<StampRef<'a>>,
    /// The concatenated name and [`History`] of each field that was edited after the base.
    pub histories: &'a [u8],
    /// A stub's body, cached on this node alone.
    pub fill: Option<FieldsRef<'a>>,
    /// An encoded [`Extension`], or nothing for the default one.
    pub extension: &'a [u8],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Base<'a> {
    pub kind: BaseKind,
    #[serde(borrow)]
    pub stamp: StampRef<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BaseKind {
    Put,
    Invalidate,
    Delete,
    Forget,
}

/// The part of a row that only some records have: those with an expiry, a residency or a gap, and
/// those of an update-only table.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Extension<'a> {
    /// The expiry that reads compare to the clock.
    pub expires_at: Option<Version>,
    /// Whether the patches were made to an update-only table.
    pub is_update_only: bool,
    #[serde(borrow)]
    pub retained: Option<Retained<'a>>,
    /// The value and the operands of [`Slot::Expiry`].
    #[serde(borrow)]
    pub expiry_value: Option<Value<'a>>,
    #[serde(borrow)]
    pub expiry_fold: Fold<'a>,
    pub gaps: Gaps,
    /// Whether it may hold writes that the store has yet to receive.
    pub may_be_ahead: bool,
    #[serde(borrow)]
    pub stub: StubFields<'a>,
}

/// What a node reads of a record whose body it lacks or may not serve.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum StubFields<'a> {
    #[default]
    None,
    /// The row's fields, which are all stub fields.
    All,
    Some(#[serde(borrow)] FieldsRef<'a>),
}

impl<'a> Extension<'a> {
    pub fn into_expiry(self) -> Field<'a> {
        Field { value: self.expiry_value, replaced: None, fold: self.expiry_fold }
    }
}

/// What the record would hold without its expiry tombstone.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Retained<'a> {
    #[serde(borrow)]
    pub tombstone: StampRef<'a>,
    #[serde(borrow)]
    pub fields: FieldsRef<'a>,
    #[serde(borrow)]
    pub residency: ResidencyRef<'a>,
}

impl<'a> Row<'a> {
    /// Decodes a stored row. `None` gives the default row, of an absent key.
    pub fn decode(stored: Option<&'a [u8]>) -> Result<Self> {
        Ok(Self::decode_with_offset(stored)?.0)
    }

    /// As [`decode`](Self::decode), and also returns the offset of the fields in `stored`.
    #[inline]
    pub fn decode_with_offset(stored: Option<&'a [u8]>) -> Result<(Self, usize)> {
        let Some(stored) = stored else { return Ok(Default::default()) };
        Self::take(stored).ok_or(Error::DamagedRow("record"))
    }

    #[inline]
    fn take(stored: &'a [u8]) -> Option<(Self, usize)> {
        let bytes = &mut { stored };
        let base = codec::take_option(bytes)?;
        let fields_offset = stored.len() - bytes.len();
        let row = Self {
            base,
            fields: FieldsRef::take(bytes)?,
            residency: ResidencyRef::take(bytes)?,
            relocated: codec::take_option(bytes)?,
            patched: codec::take_option(bytes)?,
            histories: codec::take_bytes(bytes)?,
            fill: codec::take_option(bytes)?,
            extension: bytes,
        };
        if !row.extension.is_empty() {
            codec::decode::<Extension>(row.extension)?;
        }
        Some((row, fields_offset))
    }

    #[inline]
    pub fn append_to(&self, out: &mut Vec<u8>) {
        let Self { base, fields, residency, relocated, patched, histories, fill, extension } = self;
        let histories = serde_bytes::Bytes::new(histories);
        codec::append(out, &(base, fields, residency, relocated, patched, histories, fill));
        out.extend_from_slice(extension);
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.append_to(&mut out);
        out
    }

    pub fn decode_extension(&self) -> Extension<'a> {
        // `decode` has checked it.
        codec::decode(self.extension).unwrap_or_default()
    }

    /// The row with the fields and residency that its histories describe.
    pub fn retained(self) -> Self {
        if !self.extension.is_empty()
            && let Some(Retained { fields, residency, .. }) = self.decode_extension().retained
        {
            return Self { fields, residency, ..self };
        }
        self
    }

    #[inline]
    pub fn gaps(&self) -> Gaps {
        if self.extension.is_empty() { Gaps::default() } else { self.decode_extension().gaps }
    }

    /// Its stub fields, if it has a residency or a gap.
    pub fn get_stub_fields(&self) -> Option<FieldsRef<'a>> {
        match self.decode_extension().stub {
            StubFields::None => None,
            StubFields::All => Some(self.fields),
            StubFields::Some(fields) => Some(fields),
        }
    }

    /// Whether it has any value or edit of a field that is not a stub field.
    pub fn holds_body(&self, rules: &Rules) -> bool {
        let names = self.retained().fields.iter().map(|(name, _)| name);
        names.chain(self.histories().map(|(name, _)| name)).any(|name| !rules.is_stub_field(name))
    }

    /// Whether it must not be collected: it has gaps, and may hold the only copy of a write, which
    /// other nodes can fetch only while that write has its stamp.
    pub fn is_pinned(&self, rules: &Rules) -> bool {
        !rules.is_cache && !self.gaps().is_empty() && self.holds_body(rules)
    }

    /// The expiry, if the record exists and has one.
    #[inline]
    pub fn expires_at(&self) -> Option<Version> {
        if self.extension.is_empty() { None } else { codec::take(&mut { self.extension })? }
    }

    /// The state on a node that is in the residency, before the expiry.
    #[inline]
    pub fn state(&self) -> State {
        if self.extension.is_empty() {
            return self.get_state(false, None);
        }
        let Extension { is_update_only, retained, .. } = self.decode_extension();
        self.get_state(is_update_only, retained.map(|retained| retained.tombstone))
    }

    #[inline]
    pub(super) fn get_state(&self, is_update_only: bool, expired: Option<StampRef>) -> State {
        let is_patched = !is_update_only && self.patched > expired;
        match self.base.map(|base| base.kind) {
            Some(BaseKind::Put) if expired.is_none() => State::Live,
            Some(BaseKind::Invalidate) if expired.is_none() => State::Stub,
            _ if is_patched => State::Live,
            Some(BaseKind::Forget) if is_update_only || expired.is_none() => State::Forgotten,
            None if is_update_only || expired.is_none() => State::Absent,
            _ => State::Deleted,
        }
    }

    pub fn base_stamp(&self) -> Option<StampRef<'a>> {
        self.base.map(|base| base.stamp)
    }

    /// The stamp of the latest write.
    pub fn stamp(&self) -> Option<StampRef<'a>> {
        self.base_stamp().max(self.patched).max(self.relocated)
    }

    /// Every stamp in the row, with repetitions.
    pub fn stamps(&self) -> impl Iterator<Item = StampRef<'a>> + use<'a> {
        let of_fields = self.histories().filter_map(|(_, history)| history.replaced);
        [self.base_stamp(), self.patched, self.relocated].into_iter().flatten().chain(of_fields)
    }

    /// The stamp of the delete that is the base, even if patches have followed it.
    pub fn tombstone(&self) -> Option<StampRef<'a>> {
        self.base.filter(|base| base.kind == BaseKind::Delete).map(|base| base.stamp)
    }

    /// Each slot that has operands, in the order of their keys, with the stamp above which its
    /// operand rows count.
    pub fn folds(&self) -> impl Iterator<Item = (Slot<'a>, Option<StampRef<'a>>)> + use<'a> {
        let base = self.base_stamp();
        let fields = self.histories().filter(|(_, history)| history.has_operands());
        let fields =
            fields.map(move |(name, history)| (Slot::Field(name), base.max(history.replaced)));
        let has_expiry_operands =
            !self.extension.is_empty() && self.decode_extension().expiry_fold.count > 0;
        let gaps = (self.gaps().patch_count > 0).then_some((Slot::Gap, base));
        fields.chain(has_expiry_operands.then_some((Slot::Expiry, base))).chain(gaps)
    }

    /// Whether the operand of `slot` at `stamp` is part of its value.
    pub fn counts_operand(&self, slot: Slot, stamp: StampRef) -> bool {
        self.folds().any(|(other, counted_above)| other == slot && counted_above < Some(stamp))
    }

    pub fn histories(&self) -> impl Iterator<Item = (&'a str, History<'a>)> + use<'a> {
        let mut remaining = self.histories;
        std::iter::from_fn(move || codec::take(&mut remaining))
    }
}
