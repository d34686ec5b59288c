//! HTML escaping, which failure messages need because they quote a node's output.

use std::fmt::{self, Write};

/// Displays a value with HTML's special characters escaped.
pub struct HtmlEscaped<T>(pub T);

impl<T: fmt::Display> fmt::Display for HtmlEscaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for character in self.0.to_string().chars() {
            match character {
                '<' | '>' | '&' | '"' | '\'' => write!(f, "&#{};", u32::from(character))?,
                _ => f.write_char(character)?,
            }
        }
        Ok(())
    }
}
