//! Escaping the characters with which stored text could control a terminal or reorder a line.
//!
//! Output is escaped whether or not it goes to a terminal, since a pipe or a file may reach one.

use std::borrow::Cow;
use std::io::Write;

/// Writes control and bidirectional characters as `\uXXXX`, except the line feed. In compact JSON
/// they can occur only inside strings, so the JSON's value is unchanged.
pub fn escape_controls(text: &[u8]) -> Cow<'_, [u8]> {
    // Folding, unlike `any`, has no early exit and so compiles to vector instructions.
    if !text.iter().fold(false, |found, &byte| found | may_start_control(byte)) {
        return text.into();
    }
    let mut escaped = Vec::with_capacity(text.len());
    let text = String::from_utf8_lossy(text);
    let mut copied_to = 0;
    for (index, character) in text.char_indices().filter(|(_, character)| needs_escape(*character))
    {
        escaped.extend_from_slice(text[copied_to..index].as_bytes());
        // Writing to a vector cannot fail.
        let _ = write!(escaped, "\\u{:04x}", u32::from(character));
        copied_to = index + character.len_utf8();
    }
    escaped.extend_from_slice(text[copied_to..].as_bytes());
    escaped.into()
}

/// For text that must stay on one line. [`escape_controls`] handles the other characters later.
pub fn escape_line_feeds(text: &str) -> String {
    text.replace('\n', "\\n")
}

fn needs_escape(character: char) -> bool {
    character != '\n' && applyonce::json::is_control_character(character)
}

/// Whether `byte` is the first in the UTF-8 of any character for which [`needs_escape`] holds.
fn may_start_control(byte: u8) -> bool {
    ((byte < b' ') & (byte != b'\n')) | matches!(byte, 0x7f | 0xc2 | 0xd8 | 0xe2)
}
