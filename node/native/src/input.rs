//! Decoding the buffer that `encoder.ts` writes. That file describes the layout.

use applyonce::{
    Edit, Fields, Header, Invalid, LogKey, Number, Op, Patch, Provenance, Residency, Transaction,
    Value, Version, Versions, Write, json,
};

use crate::failure::{Failure, Result};
use crate::numbers::HostNumber;

/// Is set in the op tag of a projected write.
const PROJECTED_FLAG: u8 = 0x80;

/// A cursor in an encoded buffer.
pub struct Input<'a> {
    remaining: &'a [u8],
    unit: Versions,
}

fn build_malformed_error() -> Failure {
    Failure::new("ERR_INTERNAL", "the addon cannot decode its input; rebuild the package")
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8], unit: Versions) -> Self {
        Self { remaining: bytes, unit }
    }

    pub fn is_empty(&self) -> bool {
        self.remaining.is_empty()
    }

    #[inline]
    fn take_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.remaining.split_first_chunk().ok_or_else(build_malformed_error)?;
        self.remaining = rest;
        Ok(*array)
    }

    #[inline]
    pub fn take_tag(&mut self) -> Result<u8> {
        self.take_array().map(u8::from_le_bytes)
    }

    #[inline]
    pub fn take_bytes(&mut self) -> Result<&'a [u8]> {
        let length = u32::from_le_bytes(self.take_array()?) as usize;
        self.remaining.split_off(..length).ok_or_else(build_malformed_error)
    }

    /// A cursor in the next length-prefixed section.
    #[inline]
    pub fn take_section(&mut self) -> Result<Self> {
        Ok(Self::new(self.take_bytes()?, self.unit))
    }

    #[inline]
    pub fn take_text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.take_bytes()?).map_err(|_| build_malformed_error())
    }

    #[inline]
    fn take_number(&mut self) -> Result<Option<HostNumber>> {
        Ok(Some(match self.take_tag()? {
            0 => return Ok(None),
            1 => HostNumber::Number(f64::from_le_bytes(self.take_array()?)),
            2 => HostNumber::BigInt(u64::from_le_bytes(self.take_array()?)),
            3 => HostNumber::Date(f64::from_le_bytes(self.take_array()?)),
            _ => return Err(build_malformed_error()),
        }))
    }

    /// An optional version or log key, which the caller knows as `name`.
    #[inline]
    fn take_encoded<T: From<u64>>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(number) = self.take_number()? else { return Ok(None) };
        Ok(Some(number.encode(name, self.unit)?.into()))
    }

    #[inline]
    fn take_value(&mut self) -> Result<Value<'a>> {
        Ok(match self.take_tag()? {
            0 => self.take_quoted_text()?,
            1 => Value::json(self.take_text()?)?,
            2 => self.take_bytes()?.into(),
            3 => Value::Int(f64::from_le_bytes(self.take_array()?) as i64),
            _ => return Err(build_malformed_error()),
        })
    }

    /// A string between quotes, which is borrowed as JSON unless it needs an escape.
    #[inline]
    fn take_quoted_text(&mut self) -> Result<Value<'a>> {
        let quoted = self.take_text()?;
        if json::is_plain_string(quoted) {
            return Ok(Value::Json(quoted.into()));
        }
        let text = quoted.get(1..quoted.len().saturating_sub(1));
        text.map(Value::from).ok_or_else(build_malformed_error)
    }

    fn take_edit(&mut self) -> Result<Edit<'a>> {
        Ok(match self.take_tag()? {
            0 => Edit::Set(self.take_value()?),
            1 => Edit::Unset,
            2 => Edit::Add(Number::from_value(&self.take_value()?).ok_or(Invalid::Operand)?.into()),
            3 => Edit::Max(self.take_value()?),
            4 => Edit::Min(self.take_value()?),
            5 => Edit::Merge(self.take_value()?, None),
            _ => return Err(build_malformed_error()),
        })
    }

    /// Collects the items of the next section.
    fn take_list<T, C: FromIterator<T> + Default>(
        &mut self,
        mut take_item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<C> {
        let mut section = self.take_section()?;
        if section.is_empty() {
            return Ok(C::default());
        }
        std::iter::from_fn(|| (!section.is_empty()).then(|| take_item(&mut section))).collect()
    }

    fn take_fields(&mut self) -> Result<Fields> {
        self.take_list(|section| Ok((section.take_text()?, section.take_value()?)))
    }

    fn take_residency(&mut self) -> Result<Residency> {
        self.take_list(Self::take_text)
    }

    /// The log key is 0 if the caller gave none.
    pub fn take_header(&mut self) -> Result<Header<'a>> {
        let origin = self.take_text()?;
        let log_key = self.take_encoded("logKey")?.unwrap_or(LogKey(0));
        let prev = self.take_encoded("prev")?;
        let version = self.take_encoded("version")?;
        let actor = if self.take_tag()? == 0 { None } else { Some(self.take_text()?) };
        let client_time = match self.take_tag()? {
            0 => None,
            _ => Some(f64::from_le_bytes(self.take_array()?) as i64),
        };
        Ok(Header { origin, log_key, prev, version, provenance: Provenance { actor, client_time } })
    }

    /// Decodes one write, and passes it to `consume`.
    pub fn take_write(&mut self, consume: impl FnOnce(Write) -> Result<()>) -> Result<()> {
        let flagged_tag = self.take_tag()?;
        let tag = flagged_tag & !PROJECTED_FLAG;
        let is_projected = flagged_tag != tag;
        let table = self.take_text()?;
        let key = self.take_bytes()?;
        let version = self.take_encoded("version")?;
        let expires_at = self.take_encoded("expiresAt")?;
        let (fields, residency, patch): (Fields, Residency, Patch);
        let op = match tag {
            0 | 1 => {
                fields = self.take_fields()?;
                residency = self.take_residency()?;
                let (fields, residency) = (fields.as_ref(), residency.as_ref());
                match tag {
                    0 => Op::Put { fields, residency },
                    _ => Op::Invalidate { fields, residency },
                }
            }
            2 => Op::Delete,
            3 => Op::Forget { requestor: self.take_text()?, basis: self.take_text()? },
            4 => {
                patch =
                    self.take_list(|section| Ok((section.take_text()?, section.take_edit()?)))?;
                Op::Patch(patch.as_ref())
            }
            5 => {
                residency = self.take_residency()?;
                Op::Relocate(residency.as_ref())
            }
            6 => {
                fields = self.take_fields()?;
                Op::Publish(fields.as_ref())
            }
            7 => {
                let forgotten_at: Option<Version> = self.take_encoded("forgottenAt")?;
                let missing = || Failure::invalid("an erased write needs forgottenAt");
                Op::Erased { forgotten_at: forgotten_at.ok_or_else(missing)? }
            }
            8 => Op::Truncate,
            _ => return Err(build_malformed_error()),
        };
        consume(Write { version, expires_at, is_projected, ..Write::new(table, key, op) })
    }

    /// Decodes the rest as a header and its writes.
    pub fn take_transaction(mut self) -> Result<Transaction> {
        let mut transaction = Transaction::with_header(&self.take_header()?);
        while !self.is_empty() {
            self.take_write(|write| {
                transaction.push(write);
                Ok(())
            })?;
        }
        Ok(transaction)
    }
}
