//! The warning about keys that matched no record.

use std::fmt;

use crate::output::format_count;

pub fn warn_of_unknown_keys(f: &mut fmt::Formatter, key_count: u64) -> fmt::Result {
    if key_count > 0 {
        let keys = format_count(key_count, "key");
        write!(f, "{keys} matched no record in this store; check the table and the spelling")?;
    }
    Ok(())
}
