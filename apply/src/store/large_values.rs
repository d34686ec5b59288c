//! The methods of [`Store`] that write a value from a stream.

use std::io::Read;

use super::Store;
use crate::error::Result;
use crate::write::{StagedValue, ValueStager};

impl Store {
    /// Copies `input` into the store's directory, in bounded memory and without the commit lock.
    /// [`Draft::set_staged`](crate::Draft::set_staged) then makes it the value of a field.
    ///
    /// ```
    /// # let directory = tempfile::tempdir()?;
    /// # let store = applyonce::Store::builder(&directory).open()?;
    /// # use std::io::{self, Read};
    /// let video = store.stage_value(io::repeat(7).take(1 << 20))?;
    /// store.write(|tx| tx.set_staged("videos", "intro", "content", video))?;
    ///
    /// let mut reader = store.get("videos", "intro")?.open_field("content").ok_or("no content")?;
    /// assert_eq!(io::copy(&mut reader, &mut io::sink())?, 1 << 20);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) as soon as the value exceeds the limits,
    /// [`Error::ReadOnly`](crate::Error::ReadOnly), or an I/O error of `input` or the store.
    pub fn stage_value(&self, input: impl Read) -> Result<StagedValue> {
        StagedValue::from_reader(&self.inner, input)
    }

    /// As [`stage_value`](Self::stage_value), for a caller that supplies the chunks.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnly`](crate::Error::ReadOnly).
    pub fn create_value_stager(&self) -> Result<ValueStager> {
        ValueStager::new(&self.inner)
    }
}
