//! A record's changes of expiry, folded in stamp order.

use applyonce_audit::{StampRef, Value, Version, codec};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The value of `Slot::Expiry`: the result of a record's changes of expiry, in stamp order.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpiryState<'a> {
    /// The last expiry that was set, with the stamp above which a write finds the record deleted.
    #[serde(borrow)]
    pub pending: Option<(Version, StampRef<'a>)>,
    /// The last such stamp of an earlier expiry that was not renewed in time.
    #[serde(borrow)]
    tombstone: Option<StampRef<'a>>,
}

impl<'a> ExpiryState<'a> {
    pub fn decode(value: Option<&'a Value>) -> Result<Self> {
        match value {
            None => Ok(Self::default()),
            Some(Value::Bytes(bytes)) => codec::decode(bytes).ok_or(Error::DamagedRow("expiry")),
            Some(_) => Err(Error::DamagedRow("expiry")),
        }
    }

    pub fn encode(self) -> Option<Value<'static>> {
        (self != Self::default()).then(|| codec::encode(&self).into())
    }

    /// The state after the write at `stamp` has set the expiry.
    pub fn set_expiry(self, stamp: StampRef<'a>, expires_at: Version) -> Self {
        // No write has an empty origin, so this is below every write of that version.
        let deadline = stamp.max(StampRef { version: expires_at, ..StampRef::default() });
        let pending = (expires_at.0 > 0).then_some((expires_at, deadline));
        Self { pending, tombstone: self.advance_to(stamp).tombstone }
    }

    /// The state as the write at `stamp` finds it.
    pub fn advance_to(self, stamp: StampRef) -> Self {
        match self.pending {
            Some((_, deadline)) if deadline < stamp => {
                Self { pending: None, tombstone: Some(deadline) }
            }
            _ => self,
        }
    }

    pub fn tombstone(self) -> Option<StampRef<'a>> {
        self.tombstone
    }
}
