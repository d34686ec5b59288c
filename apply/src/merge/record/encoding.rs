//! Encoding a merged record as its row.

use applyonce_audit::{Fields, ResidencyRef, Version, codec};

use super::Merge;
use crate::error::Result;
use crate::merge::body::Gaps;
use crate::merge::expiry::VisibleFields;
use crate::merge::fold::Fold;
use crate::merge::row::{Extension, Retained, Row, StubFields};

impl Merge<'_> {
    /// Appends the record's row to `out`, and returns its expiry. No write may follow.
    pub fn encode(&mut self, out: &mut Vec<u8>) -> Result<Option<Version>> {
        let encoded =
            self.fields.take().map(|fields| fields.encode(self.row.histories.len() + 128));
        let mut row = self.row;
        if let Some((fields, histories)) = &encoded {
            row = Row { fields: fields.as_ref(), histories, ..row };
        }
        let has_no_record = self.rules.is_update_only && !self.state().exists();
        let is_update_only = has_no_record && row.patched.is_some();
        let has_stub = !self.gaps.is_empty()
            || (!row.residency.is_empty() && !self.rules.stub_fields.is_empty());
        let has_expiry = self.expiry.value.is_some() || self.expiry.fold != Fold::default();
        if !has_expiry && !is_update_only && !has_stub && !self.may_be_ahead {
            row.append_to(out);
            return Ok(None);
        }

        let pending = self.get_expiry_state()?.pending.filter(|_| self.state().exists());
        let mut extension = Extension {
            expires_at: pending.map(|(expires_at, _)| expires_at),
            is_update_only,
            retained: None,
            expiry_value: self.expiry.value.clone(),
            expiry_fold: self.expiry.fold.clone(),
            gaps: if self.gaps.is_empty() { Gaps::default() } else { self.gaps },
            may_be_ahead: self.may_be_ahead,
            stub: StubFields::None,
        };
        let visible_fields;
        if let Some(VisibleFields { tombstone, values }) = &self.visible {
            let tombstone = tombstone.as_ref();
            let Row { fields, residency, .. } = row;
            extension.retained = Some(Retained { tombstone, fields, residency });
            visible_fields = Fields::from_sorted(values.iter().map(|(name, value)| (*name, value)));
            row.fields = visible_fields.as_ref();
            if row.relocated <= Some(tombstone) {
                row.residency = ResidencyRef::default();
            }
        }
        let stub_fields: Fields;
        if has_stub && !self.rules.stub_fields.is_empty() {
            stub_fields =
                row.fields.iter().filter(|(name, _)| self.rules.is_stub_field(name)).collect();
            let is_all = stub_fields.as_ref() == row.fields;
            extension.stub =
                if is_all { StubFields::All } else { StubFields::Some(stub_fields.as_ref()) };
        }
        row.append_to(out);
        codec::append(out, &extension);
        Ok(extension.expires_at)
    }

    pub fn into_row(mut self) -> Result<Vec<u8>> {
        let mut row = Vec::new();
        self.encode(&mut row)?;
        Ok(row)
    }
}
