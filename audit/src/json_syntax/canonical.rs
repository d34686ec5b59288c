//! The canonical form of JSON text whose syntax `serde_json` has already checked.
//!
//! Parsing into `serde_json::Value` would round numbers and silently drop repeated members.

use std::borrow::Cow;
use std::ops::Range;

use super::tokenizer::{Tokenizer, is_plain_string};

/// How many arrays and objects may nest in one value.
pub const MAX_NESTING: usize = 100;

/// Why text has no canonical form.
pub enum CanonicalError {
    Syntax,
    TooDeep,
    /// An object has two members with this name.
    RepeatedMember(String),
}

type Result<T> = std::result::Result<T, CanonicalError>;

/// The member's value, if canonical `text` is an object with only the member `quoted_name`.
pub fn get_only_member<'a>(text: &'a str, quoted_name: &str) -> Option<&'a str> {
    let rest = text.strip_prefix('{')?.strip_prefix(quoted_name)?.strip_prefix(':')?;
    let value = rest.strip_suffix('}')?;
    serde_json::from_str::<serde::de::IgnoredAny>(value).is_ok().then_some(value)
}

/// Whether `character` can control a terminal, or break or reorder a line. Printing it in a JSON
/// string as `\uXXXX`, in lower case, never changes the value's encoding.
pub fn is_control_character(character: char) -> bool {
    // Unicode's Bidi_Control property, and the line and paragraph separators.
    let affects_layout = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    affects_layout || character.is_control()
}

/// Removes white space, sorts members and minimizes escapes in `text`, which is trimmed, valid JSON.
pub fn canonicalize(text: &str) -> Result<Cow<'_, str>> {
    if !text.starts_with(['[', '{', '"']) || is_plain_string(text) {
        return Ok(text.into());
    }
    Ok(rewrite_value(text, true)?.into())
}

/// Whether `text`, which is valid JSON, is a string, array or object in the canonical form of
/// format 1. That did not escape the control characters of a string with a lone surrogate.
pub fn is_canonical_in_format_1(text: &str) -> bool {
    text.starts_with(['[', '{', '"'])
        && rewrite_value(text, false).is_ok_and(|output| output == text)
}

fn rewrite_value(text: &str, escapes_controls: bool) -> Result<String> {
    let output = String::with_capacity(text.len());
    let mut canonicalizer =
        Canonicalizer { tokens: Tokenizer::new(text), output, escapes_controls };
    canonicalizer.copy_value(0)?;
    Ok(canonicalizer.output)
}

struct Canonicalizer<'a> {
    tokens: Tokenizer<'a>,
    output: String,
    /// Whether control characters are escaped in a string with a lone surrogate.
    escapes_controls: bool,
}

/// The offsets of an object's member in the output.
struct MemberOffsets {
    quoted_name: Range<usize>,
    value_end: usize,
}

impl MemberOffsets {
    fn get_name<'a>(&self, output: &'a str) -> &'a str {
        &output[self.quoted_name.start + 1..self.quoted_name.end - 1]
    }
}

impl Canonicalizer<'_> {
    /// Copies the next token if it is `punctuation`, and returns whether it was.
    #[inline]
    fn copy_if_next(&mut self, punctuation: u8) -> bool {
        let is_match = self.tokens.consume(punctuation);
        if is_match {
            self.output.push(punctuation.into());
        }
        is_match
    }

    #[inline]
    fn copy_punctuation(&mut self, punctuation: u8) -> Result<()> {
        if self.copy_if_next(punctuation) { Ok(()) } else { Err(CanonicalError::Syntax) }
    }

    fn copy_value(&mut self, depth: usize) -> Result<()> {
        match self.tokens.peek().ok_or(CanonicalError::Syntax)? {
            b'[' | b'{' if depth == MAX_NESTING => Err(CanonicalError::TooDeep),
            b'[' => self.copy_items(b'[', b']', |this| this.copy_value(depth + 1)),
            b'{' => self.copy_object(depth + 1),
            b'"' => self.copy_string(),
            _ => {
                self.output.push_str(self.tokens.take_literal());
                Ok(())
            }
        }
    }

    fn copy_items(
        &mut self,
        open: u8,
        close: u8,
        mut copy_item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.copy_punctuation(open)?;
        if self.copy_if_next(close) {
            return Ok(());
        }
        loop {
            copy_item(self)?;
            if !self.copy_if_next(b',') {
                return self.copy_punctuation(close);
            }
        }
    }

    fn copy_object(&mut self, depth: usize) -> Result<()> {
        let object_start = self.output.len();
        let mut members = Vec::new();
        self.copy_items(b'{', b'}', |this| {
            let name_start = this.output.len();
            this.copy_string()?;
            let quoted_name = name_start..this.output.len();
            this.copy_punctuation(b':')?;
            this.copy_value(depth)?;
            members.push(MemberOffsets { quoted_name, value_end: this.output.len() });
            Ok(())
        })?;

        let output = self.output.as_str();
        if members.is_sorted_by(|left, right| left.get_name(output) < right.get_name(output)) {
            return Ok(());
        }
        members.sort_by_key(|member| member.get_name(output));
        for [left, right] in members.array_windows() {
            if left.get_name(output) == right.get_name(output) {
                return Err(CanonicalError::RepeatedMember(left.get_name(output).into()));
            }
        }
        let get_text = |member: &MemberOffsets| &output[member.quoted_name.start..member.value_end];
        let sorted_text = Vec::from_iter(members.iter().map(get_text)).join(",");
        self.output.replace_range(object_start + 1..self.output.len() - 1, &sorted_text);
        Ok(())
    }

    fn copy_string(&mut self) -> Result<()> {
        if let Some(contents) = self.tokens.take_short_string() {
            self.output.push('"');
            self.output.push_str(contents);
            self.output.push('"');
            return Ok(());
        }
        let token = self.tokens.take_value().map_err(|_| CanonicalError::Syntax)?;
        if !token.contains('\\') {
            self.output.push_str(token);
        } else if let Ok(text) = serde_json::from_str::<String>(token) {
            self.output.push_str(&serde_json::Value::String(text).to_string());
        } else {
            self.copy_string_with_lone_surrogate(token);
        }
        Ok(())
    }

    /// Such a string cannot be decoded, so its escapes are kept. Control characters are escaped as
    /// a printer escapes them, so that the printed string has the same canonical form.
    fn copy_string_with_lone_surrogate(&mut self, token: &str) {
        for character in token.chars() {
            if self.escapes_controls && is_control_character(character) {
                self.output.push_str(&format!("\\u{:04x}", u32::from(character)));
            } else {
                self.output.push(character);
            }
        }
    }
}
