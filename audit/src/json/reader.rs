//! Parses the objects and arrays of the transaction format, with errors that quote no payload.
//!
//! A derived `Deserialize` would quote payloads in its type errors, and would copy each write
//! before knowing its op.

use std::borrow::Cow;

use super::error::truncate_name;
use super::{JsonError, Result};
use crate::json_syntax::{self, Tokenizer};
use crate::{Invalid, Limits};

pub struct Reader<'a> {
    tokens: Tokenizer<'a>,
    total_bytes: usize,
}

impl<'a> Reader<'a> {
    /// Parses `text` with `read`, which must consume all of it.
    pub fn parse_all<T>(text: &'a str, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut reader = Self { tokens: Tokenizer::new(text), total_bytes: text.len() };
        let value = read(&mut reader)?;
        if reader.peek().is_some() {
            Err(reader.build_token_error("nothing after the closing `}`"))
        } else {
            Ok(value)
        }
    }

    /// The next byte that is not white space.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        self.tokens.peek()
    }

    /// The text of the next value, of any type, with its syntax checked.
    pub fn read_raw_value(&mut self) -> Result<&'a str> {
        self.tokens.take_value().map_err(|error| self.convert_syntax_error(&error))
    }

    /// Calls `member` with each name, to read the value that follows.
    #[inline]
    pub fn read_object(
        &mut self,
        what: &'static str,
        mut member: impl FnMut(&mut Self, Cow<'a, str>) -> Result<()>,
    ) -> Result<()> {
        if !self.tokens.consume(b'{') {
            return Err(self.build_type_error(what, "an object"));
        }
        self.read_items(b'}', "`,` or `}`", |this| {
            if this.peek() != Some(b'"') {
                return Err(this.build_token_error("a member's name in double quotes"));
            }
            let name = this.read_string("a member's name")?;
            if this.tokens.consume(b':') {
                member(this, name)
            } else {
                Err(this.build_token_error("`:`"))
            }
        })
    }

    /// Calls `item` to read each item.
    #[inline]
    pub fn read_array(
        &mut self,
        what: &'static str,
        item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !self.tokens.consume(b'[') {
            return Err(self.build_type_error(what, "an array"));
        }
        self.read_items(b']', "`,` or `]`", item)
    }

    #[inline]
    fn read_items(
        &mut self,
        close: u8,
        expected_tokens: &str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.tokens.consume(close) {
            return Ok(());
        }
        item(self)?;
        while self.tokens.consume(b',') {
            item(self)?;
        }
        if self.tokens.consume(close) {
            Ok(())
        } else {
            Err(self.build_token_error(expected_tokens))
        }
    }

    #[inline]
    pub fn read_string(&mut self, what: &'static str) -> Result<Cow<'a, str>> {
        if let Some(contents) = self.tokens.take_short_string() {
            return Ok(contents.into());
        }
        if self.peek() != Some(b'"') {
            return Err(self.build_type_error(what, "a string"));
        }
        json_syntax::unquote(self.read_raw_value()?)
            .ok_or(JsonError::Type { what, expected: "Unicode text, with no lone surrogate" })
    }

    /// Reads a log key or version. `limit_name` names it in the error if it is too high.
    pub fn read_sequence_number(
        &mut self,
        what: &'static str,
        limit_name: &'static str,
    ) -> Result<u64> {
        let text = self.read_raw_value()?;
        match text.parse() {
            Ok(number @ ..=Limits::HIGHEST_NUMBER) => Ok(number),
            _ if text.bytes().all(|byte| byte.is_ascii_digit()) => {
                Err(Invalid::TooHigh(limit_name).into())
            }
            _ => Err(JsonError::Type {
                what,
                expected: "a whole number, with no quotes, sign or point",
            }),
        }
    }

    pub fn read_integer(&mut self, what: &'static str) -> Result<i64> {
        let expected = "a whole number from -2^63 to 2^63 - 1";
        self.read_raw_value()?.parse().map_err(|_| JsonError::Type { what, expected })
    }

    /// Reads the value of the member `name` into `member`.
    #[inline]
    pub fn read_member<T>(
        &mut self,
        member: &mut Member<T>,
        name: &str,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<()> {
        if std::mem::replace(&mut member.is_present, true) {
            return Err(JsonError::Repeated(truncate_name(name)));
        }
        if self.peek() == Some(b'n') {
            return self.read_raw_value().map(drop);
        }
        member.value = Some(read(self)?);
        Ok(())
    }

    #[cold]
    pub fn build_type_error(&mut self, what: &'static str, expected: &'static str) -> JsonError {
        // An opening bracket determines the type, even if the value continues on other lines.
        if !matches!(self.peek(), Some(b'[' | b'{'))
            && let Err(syntax_error) = self.read_raw_value()
        {
            return syntax_error;
        }
        JsonError::Type { what, expected }
    }

    #[cold]
    fn build_token_error(&self, expected: &str) -> JsonError {
        let ending = if self.tokens.remaining().is_empty() { ", but the text ends" } else { "" };
        self.build_syntax_error(1, &format!("expected {expected}{ending}"))
    }

    /// The messages of `serde_json` quote no input, but count lines and columns from the start of
    /// the value.
    #[cold]
    fn convert_syntax_error(&self, error: &serde_json::Error) -> JsonError {
        let lines_before =
            self.tokens.remaining().split_inclusive('\n').take(error.line().saturating_sub(1));
        let offset = lines_before.map(str::len).sum::<usize>() + error.column();
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        self.build_syntax_error(
            offset.max(1),
            if error.is_eof() { "the text ends too soon" } else { cause },
        )
    }

    fn build_syntax_error(&self, offset: usize, cause: &str) -> JsonError {
        JsonError::Syntax {
            byte: self.total_bytes - self.tokens.remaining().len() + offset,
            cause: cause.into(),
        }
    }
}

/// One member of an object. A `null` is present, but has no value.
pub struct Member<T> {
    pub is_present: bool,
    pub value: Option<T>,
}

impl<T> Default for Member<T> {
    fn default() -> Self {
        Self { is_present: false, value: None }
    }
}

impl<T> Member<T> {
    pub fn require(&self, name: &'static str) -> Result<&T> {
        match &self.value {
            Some(value) => Ok(value),
            None => Err(JsonError::Missing(name)),
        }
    }
}
