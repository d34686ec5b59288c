//! Builds one page of a listing as JSON text.

use serde_json::Value;

pub struct Page<T> {
    /// An unterminated JSON object that ends with the last item of its array.
    text: Vec<u8>,
    pub last: Option<T>,
}

impl<T> Page<T> {
    /// Lists `items` under `name`, until they end or one takes the page past `page_bytes`.
    pub fn fill<E>(
        name: &str,
        page_bytes: usize,
        items: impl Iterator<Item = Result<T, E>>,
        write: impl Fn(&T, &mut Vec<u8>),
    ) -> Result<Self, E> {
        Self::try_fill(name, page_bytes, items, |item, out| {
            write(item, out);
            Ok(())
        })
    }

    /// As [`fill`](Self::fill), for a `write` that can fail.
    pub fn try_fill<E>(
        name: &str,
        page_bytes: usize,
        items: impl Iterator<Item = Result<T, E>>,
        write: impl Fn(&T, &mut Vec<u8>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut page = Self { text: format!(r#"{{"{name}":["#).into(), last: None };
        for item in items {
            if page.last.is_some() {
                page.text.push(b',');
            }
            write(page.last.insert(item?), &mut page.text)?;
            if page.text.len() >= page_bytes {
                break;
            }
        }
        Ok(page)
    }

    /// Closes the array, appends `members` and closes the object.
    pub fn finish(mut self, members: &[(&str, Value)]) -> Vec<u8> {
        self.text.push(b']');
        for (name, value) in members {
            self.text.extend(format!(r#","{name}":{value}"#).bytes());
        }
        self.text.push(b'}');
        self.text
    }
}
