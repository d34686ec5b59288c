//! Checks that a transaction is well formed and within its [`Limits`].

use super::named;
use crate::{
    Edit, Header, Invalid, Limits, LogKey, Number, Op, TransactionRef, Value, Write, json_syntax,
};

impl Limits {
    /// Decodes `encoded` if it is a well-formed transaction within the limits.
    ///
    /// # Errors
    ///
    /// The first malformed or oversized part of the transaction.
    pub fn validate<'a>(&self, encoded: &'a [u8]) -> Result<TransactionRef<'a>, Invalid> {
        self.check_size(encoded.len())?;
        let transaction = TransactionRef::decode(encoded)?;
        check_header(&transaction.header)?;
        for (index, write) in transaction.writes.iter().enumerate() {
            self.check_write(write)
                .map_err(|cause| Invalid::Write { index, cause: cause.into() })?;
        }
        Ok(transaction)
    }

    /// Checks the length of an encoded transaction.
    ///
    /// # Errors
    ///
    /// [`Invalid::TooLong`] if `bytes` exceeds `transaction_bytes` or 1 GiB.
    pub fn check_size(&self, bytes: usize) -> Result<(), Invalid> {
        check_length("transaction", bytes, self.transaction_bytes.min(Self::MAX_TRANSACTION_BYTES))
    }

    /// Checks one write.
    ///
    /// # Errors
    ///
    /// The first malformed or oversized part of `write`.
    pub fn check_write(&self, write: &Write) -> Result<(), Invalid> {
        Self::check_name("table name", write.table)?;
        match write.op {
            Op::Truncate => check_length("key of a truncate", write.key.len(), 0)?,
            _ => Self::check_key(write.key)?,
        }
        check_number("version", write.version.unwrap_or_default().0)?;
        if let Some(expires_at) = write.expires_at {
            check_number("expires_at version", expires_at.0)?;
            if !write.op.can_expire() {
                return Err(Invalid::Expiry(write.op.name()));
            }
        }
        if write.is_projected && !write.op.has_payload() {
            return Err(Invalid::Projection(write.op.name()));
        }
        let check_node = |node, ()| Self::check_name("node name", node);
        let check_field = |name: &str, value: Option<Value>| {
            check_length("field name", name.len(), Self::NAME_BYTES)?;
            value.map_or(Ok(()), |value| self.check_value(&value))
        };
        match write.op {
            Op::Put { fields, residency } | Op::Invalidate { fields, residency } => {
                named::check(fields.0, |name, value| check_field(name, Some(value)))?;
                named::check(residency.0, check_node)
            }
            Op::Publish(fields) => {
                named::check(fields.0, |name, value| check_field(name, Some(value)))
            }
            Op::Patch(patch) => named::check(patch.0, |name, edit| {
                check_field(name, None)?;
                self.check_edit(&edit)
            }),
            Op::Relocate(residency) => named::check(residency.0, check_node),
            Op::Erased { forgotten_at } => check_number("forgotten_at version", forgotten_at.0),
            Op::Delete | Op::Forget { .. } | Op::Truncate => Ok(()),
        }
    }

    /// Checks one edit of a patch.
    ///
    /// # Errors
    ///
    /// Fails if its value, operand or request token is malformed or oversized.
    pub fn check_edit(&self, edit: &Edit) -> Result<(), Invalid> {
        if let Some(token) = edit.token() {
            check_number("until version", token.until.0)?;
        }
        match edit {
            Edit::Set(value) | Edit::Merge(value, _) => self.check_value(value),
            Edit::Unset => Ok(()),
            Edit::Add(addend) => Self::check_operand(&addend.amount),
            Edit::Max(value) | Edit::Min(value) => {
                self.check_value(value)?;
                Self::check_operand(&Number::from_value(value).ok_or(Invalid::Operand)?)
            }
        }
    }

    /// Checks a name that must not be empty; `what` names it in the error.
    ///
    /// # Errors
    ///
    /// Fails if `name` is empty or longer than [`NAME_BYTES`](Self::NAME_BYTES).
    pub fn check_name(what: &'static str, name: &str) -> Result<(), Invalid> {
        check_present(what, name.len(), Self::NAME_BYTES)
    }

    /// Checks a key.
    ///
    /// # Errors
    ///
    /// Fails if `key` is empty or longer than [`KEY_BYTES`](Self::KEY_BYTES).
    pub fn check_key(key: &[u8]) -> Result<(), Invalid> {
        check_present("key", key.len(), Self::KEY_BYTES)
    }

    /// Checks the operand of an add, max or min.
    ///
    /// # Errors
    ///
    /// [`Invalid::Operand`] if it has more than [`OPERAND_DIGITS`](Self::OPERAND_DIGITS) digits.
    pub fn check_operand(amount: &Number) -> Result<(), Invalid> {
        amount.check_operand()
    }

    /// Checks one value.
    ///
    /// # Errors
    ///
    /// Fails if `value` is longer than `value_bytes`, or is JSON that is invalid or not canonical.
    pub fn check_value(&self, value: &Value) -> Result<(), Invalid> {
        match value {
            Value::Int(_) => Ok(()),
            Value::Bytes(bytes) => check_length("value", bytes.len(), self.value_bytes),
            Value::Json(text) => {
                check_length("value", text.len(), self.value_bytes)?;
                let is_canonical = json_syntax::is_plain_string(text)
                    || match Value::json(text)? {
                        Value::Json(canonical) => {
                            canonical == *text || json_syntax::is_canonical_in_format_1(text)
                        }
                        Value::Int(_) | Value::Bytes(_) => false,
                    };
                if is_canonical { Ok(()) } else { Err(Invalid::NotCanonical) }
            }
        }
    }
}

fn check_header(header: &Header) -> Result<(), Invalid> {
    Limits::check_name("origin", header.origin)?;
    check_number("log key", header.log_key.0)?;
    check_number("version", header.version.unwrap_or_default().0)?;
    match (header.prev, header.log_key) {
        (_, LogKey(0)) => Err(Invalid::ZeroLogKey),
        (Some(prev), log_key) if prev >= log_key => Err(Invalid::Prev { prev, log_key }),
        _ => Ok(()),
    }
}

fn check_present(what: &'static str, bytes: usize, limit: usize) -> Result<(), Invalid> {
    if bytes == 0 { Err(Invalid::Empty(what)) } else { check_length(what, bytes, limit) }
}

fn check_length(what: &'static str, bytes: usize, limit: usize) -> Result<(), Invalid> {
    if bytes > limit { Err(Invalid::TooLong { what, bytes, limit }) } else { Ok(()) }
}

fn check_number(what: &'static str, number: u64) -> Result<(), Invalid> {
    if number > Limits::HIGHEST_NUMBER { Err(Invalid::TooHigh(what)) } else { Ok(()) }
}
