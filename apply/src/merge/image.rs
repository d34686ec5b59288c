//! Rows for the change feed's images, which hold only what a reader sees.

use applyonce_audit::{Fields, FieldsRef, codec};

use super::body::Gaps;
use super::row::{Extension, Row, StubFields};
use super::rules::Rules;

impl Row<'_> {
    /// Whether it has nothing but its stamps, fields and residency.
    pub fn is_plain(&self) -> bool {
        self.histories.is_empty() && self.fill.is_none() && self.extension.is_empty()
    }

    /// The row with its stamps, residency and expiry, and with `fields` as its only values.
    pub fn encode_image(&self, fields: FieldsRef, gaps: Gaps, are_stub_fields: bool) -> Vec<u8> {
        let stub = if are_stub_fields { StubFields::All } else { StubFields::None };
        let extension =
            Extension { expires_at: self.expires_at(), gaps, stub, ..Default::default() };
        let extension =
            if extension == Extension::default() { Vec::new() } else { codec::encode(&extension) };
        Row { fields, histories: &[], fill: None, extension: &extension, ..*self }.encode()
    }

    /// The image without its body, or `None` if it has only stub fields.
    pub fn strip_image_body(&self, rules: &Rules) -> Option<Vec<u8>> {
        if !self.holds_body(rules) {
            return None;
        }
        let stub: Fields =
            self.fields.iter().filter(|(name, _)| rules.is_stub_field(name)).collect();
        Some(self.encode_image(stub.as_ref(), Gaps { lacks_base: true, ..Gaps::default() }, true))
    }
}
