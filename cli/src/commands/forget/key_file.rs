//! A file of keys. The whole file is validated before any key is forgotten.

use crate::error::{Error, Result};
use crate::input::Input;
use crate::lines::LineReader;
use crate::record::decode_valid_key;

/// Far above the key limit. It bounds the memory used for a file that is no key file.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Returns the distinct keys, in byte order.
pub fn read_keys(input: &Input, is_base64: bool) -> Result<Vec<Vec<u8>>> {
    let mut keys = Vec::new();
    let read = LineReader::open(input, MAX_LINE_BYTES)?.read_all(|_, line| {
        check_unambiguous(line)?;
        keys.push(decode_valid_key(line.as_bytes(), is_base64)?);
        Ok(())
    });
    read.map_err(|error| match error {
        Error::Line { input, line, cause } if matches!(*cause, Error::LineTooLong(_)) => {
            Error::Line { input, line, cause: Error::Message("it is too long to be a key").into() }
        }
        other => other,
    })?;
    if keys.is_empty() {
        return Err(Error::unusable(input, "it contains no key"));
    }
    keys.sort_unstable();
    keys.dedup();
    Ok(keys)
}

/// Rejects characters that may or may not be part of the key. A wrong guess would forget another
/// key, and keep the intended record.
fn check_unambiguous(line: &str) -> Result {
    if line.trim() != line {
        Err(Error::Message(
            "the key begins or ends with white space; remove it, or use --base64 to include it",
        ))
    } else if line.contains(|character: char| character.is_control() || character == '\u{feff}') {
        Err(Error::Message(
            "the key has a tab, a control character or a byte-order mark; save the file as UTF-8 \
             with one key per line, or use --base64 to include it",
        ))
    } else if line.starts_with('"') && line.ends_with('"') {
        Err(Error::Message("the key is in quotes; remove them, or use --base64 to include them"))
    } else {
        Ok(())
    }
}
