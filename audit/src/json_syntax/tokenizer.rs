//! Splits JSON text into tokens. `serde_json` checks whole values, and long or escaped strings.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

/// Up to this length, scanning a string here is faster than creating a `serde_json` deserializer.
const SHORT_STRING_BYTES: usize = 48;

/// A cursor in JSON text. Each method first skips white space.
pub struct Tokenizer<'a> {
    remaining: &'a str,
}

impl<'a> Tokenizer<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { remaining: text }
    }

    /// The text that has not been consumed.
    pub fn remaining(&self) -> &'a str {
        self.remaining
    }

    /// The first byte of the next token.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.remaining.as_bytes().first()? {
                b' ' | b'\t' | b'\r' | b'\n' => self.remaining = &self.remaining[1..],
                byte => return Some(byte),
            }
        }
    }

    /// Consumes the next token if it is `punctuation`, and returns whether it was.
    #[inline]
    pub fn consume(&mut self, punctuation: u8) -> bool {
        debug_assert!(punctuation.is_ascii());
        let is_match = self.peek() == Some(punctuation);
        if is_match {
            self.remaining = &self.remaining[1..];
        }
        is_match
    }

    /// Consumes the next token if it is a short string without escapes, and returns its contents.
    #[inline]
    pub fn take_short_string(&mut self) -> Option<&'a str> {
        self.peek();
        let contents = self.remaining.strip_prefix('"')?;
        let is_special = |byte| matches!(byte, b'"' | b'\\' | ..b' ');
        let end = contents.bytes().take(SHORT_STRING_BYTES).position(is_special)?;
        self.remaining = contents[end..].strip_prefix('"')?;
        Some(&contents[..end])
    }

    /// Consumes a number, `true`, `false` or `null`, without checking its syntax.
    #[inline]
    pub fn take_literal(&mut self) -> &'a str {
        self.peek();
        let is_delimiter = |byte| matches!(byte, b',' | b']' | b'}' | ..=b' ');
        let end = self.remaining.bytes().position(is_delimiter).unwrap_or(self.remaining.len());
        let (literal, remaining) = self.remaining.split_at(end);
        self.remaining = remaining;
        literal
    }

    /// Consumes a value of any type, checks its syntax, and returns its text. The line and column
    /// of an error are relative to [`remaining`](Self::remaining).
    pub fn take_value(&mut self) -> serde_json::Result<&'a str> {
        self.peek();
        let mut deserializer = serde_json::Deserializer::from_str(self.remaining);
        let text = <&RawValue>::deserialize(&mut deserializer)?.get();
        self.remaining = &self.remaining[text.len()..];
        Ok(text)
    }
}

/// Whether `text` is a JSON string without escapes, which is already canonical.
pub fn is_plain_string(text: &str) -> bool {
    // Folding, unlike `all`, has no early exit and so compiles to vector instructions.
    let is_plain =
        |plain: bool, &byte: &u8| plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\');
    let [b'"', inner @ .., b'"'] = text.as_bytes() else { return false };
    // The last block overlaps the others, so that no bytes are left for a scalar loop.
    let Some(last_block) = inner.last_chunk::<16>() else {
        return inner.iter().fold(true, is_plain);
    };
    let is_plain_block = |block: &[u8; 16]| block.iter().fold(true, is_plain);
    is_plain_block(last_block) && inner.as_chunks().0.iter().all(is_plain_block)
}

/// The contents of `text`, if it is a JSON string without a lone surrogate.
pub fn unquote(text: &str) -> Option<Cow<'_, str>> {
    if is_plain_string(text) {
        return Some(text[1..text.len() - 1].into());
    }
    serde_json::from_str::<String>(text).ok().map(Cow::Owned)
}
