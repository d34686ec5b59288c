//! Finding a logged transaction by its identity.

use smallvec::SmallVec;

use crate::log::index::memory::IndexEntry;
use crate::log::segment::frame::ENTRY_PREFIX_BYTES;
use crate::log::{Entry, Result, Writer};
use crate::{LogKey, Position, split_outcomes};

impl Writer {
    /// The origin's logged transaction with the lowest log key in `from..=to`.
    ///
    /// # Errors
    ///
    /// Fails if an index has to be rebuilt and its segment cannot be read.
    pub fn find_lowest(
        &mut self,
        origin: &str,
        from: LogKey,
        to: LogKey,
    ) -> Result<Option<IndexEntry>> {
        let recent =
            self.open_index.find_at_or_above(origin, from).filter(|slot| slot.log_key <= to);
        let recent = recent.map(|slot| IndexEntry { segment: self.open.first, slot });
        match recent {
            Some(found) if found.log_key() == from => Ok(recent),
            _ => {
                let to = recent.map_or(to, |found| found.log_key());
                Ok(self.full_indexes.find_lowest(origin, from, to)?.or(recent))
            }
        }
    }

    /// Whether the transaction logged under this identity has the bytes `encoded`. It compares
    /// keyed 96-bit fingerprints, and reads no entry.
    ///
    /// # Errors
    ///
    /// Fails if an index has to be rebuilt and its segment cannot be read.
    #[inline]
    pub fn contains(&mut self, origin: &str, log_key: LogKey, encoded: &[u8]) -> Result<bool> {
        let found = self.find_lowest(origin, log_key, log_key)?;
        Ok(found.is_some_and(|found| self.matches_fingerprint(&found, encoded)))
    }

    #[inline]
    fn matches_fingerprint(&self, found: &IndexEntry, encoded: &[u8]) -> bool {
        let fingerprinter = if found.segment == self.open.first {
            Some(&self.open_index.fingerprinter)
        } else {
            self.full_indexes.get_fingerprinter(found.segment)
        };
        fingerprinter.is_some_and(|hasher| hasher.compute(encoded) == found.slot.fingerprint)
    }

    /// Loads the index slots of `identities` into the CPU cache for [`find_lowest`](Self::find_lowest).
    /// Loading them together overlaps the cache misses.
    pub fn prefetch<'a>(&self, identities: impl Iterator<Item = (&'a str, LogKey)>) {
        let guess = |(origin, log_key)| {
            (self.open_index.guess_slot(origin, log_key))
                .or_else(|| self.full_indexes.guess_slot(origin, log_key))
        };
        let slots: SmallVec<_, 32> = identities.filter_map(guess).collect();
        // A slot may span two cache lines.
        let mut loaded_bits = 0;
        for slot in &slots {
            loaded_bits ^= slot.log_key.0 as u32 ^ slot.offset ^ u32::from(slot.fingerprint[11]);
        }
        std::hint::black_box(loaded_bits);
    }

    /// The first position of the oldest segment in which `is_selected` accepts an origin's range of
    /// log keys, or else of the open segment.
    ///
    /// # Errors
    ///
    /// As [`find_lowest`](Self::find_lowest).
    pub fn find_start_position(
        &mut self,
        is_selected: impl Fn(&str, LogKey, LogKey) -> bool,
    ) -> Result<Position> {
        let segments = self.full_indexes.find_segments(is_selected)?;
        Ok(segments.into_iter().min().unwrap_or(self.open.first))
    }

    /// Reads the transaction that the last call of [`find_lowest`](Self::find_lowest) found, without its
    /// trailer. It need not be synced.
    ///
    /// # Errors
    ///
    /// Fails if the segment cannot be read, or the entry does not match its fingerprint.
    pub fn read(&mut self, found: &IndexEntry) -> Result<Vec<u8>> {
        let offset = u64::from(found.slot.offset);
        let is_open = found.segment == self.open.first;
        let segment = if is_open {
            self.open.clone()
        } else {
            self.log.0.directory.open_segment(found.segment)?
        };
        let body_offset = self.body_offset();
        let is_submitted = !is_open || offset < body_offset;
        if is_open && is_submitted && offset >= self.log.0.state.lock().durable.offset {
            self.log.ticket().wait()?;
        }
        let end = if is_submitted {
            segment.file.size()?
        } else {
            body_offset + self.frame.get_body_bytes() as u64
        };
        let read_at = |output: &mut [u8], offset| {
            if is_submitted {
                segment.file.read_at(output, offset)
            } else {
                self.frame.read_at(&*segment.file, body_offset, output, offset)
            }
        };

        let mismatch = || segment.damaged(offset, "a transaction does not match its fingerprint");
        let start = offset + ENTRY_PREFIX_BYTES as u64;
        let available_bytes = end.checked_sub(start).ok_or_else(mismatch)?;
        let mut prefix = [0; ENTRY_PREFIX_BYTES];
        read_at(&mut prefix, offset)?;
        let mut entry = vec![0; Entry::decode_length(prefix).min(available_bytes as usize)];
        read_at(&mut entry, start)?;
        entry.truncate(split_outcomes(&entry).0.len());
        if !self.matches_fingerprint(found, &entry) {
            return Err(mismatch());
        }
        Ok(entry)
    }
}
