//! A file whose writes stay in memory, for reading a segment as recovery would leave it.

use std::io;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::fs::File;

pub(crate) struct OverlayFile {
    base: Arc<dyn File>,
    base_size: u64,
    /// The offset and bytes of each write, oldest first.
    writes: RwLock<Vec<(u64, Vec<u8>)>>,
}

impl OverlayFile {
    pub fn new(base: Arc<dyn File>) -> io::Result<Self> {
        Ok(Self { base_size: base.size()?, base, writes: RwLock::default() })
    }
}

impl File for OverlayFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        if end > self.size()? {
            // The base file's error names the path.
            return self.base.read_at(buffer, offset);
        }
        let base_bytes = end.min(self.base_size).saturating_sub(offset);
        let (stored, extension) = buffer.split_at_mut(base_bytes as usize);
        if !stored.is_empty() {
            self.base.read_at(stored, offset)?;
        }
        extension.fill(0);
        for (write_offset, bytes) in self.writes.read().iter() {
            let start = offset.max(*write_offset);
            let length = end.min(write_offset + bytes.len() as u64).saturating_sub(start) as usize;
            if length > 0 {
                let source = &bytes[(start - write_offset) as usize..][..length];
                buffer[(start - offset) as usize..][..length].copy_from_slice(source);
            }
        }
        Ok(())
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.writes.write().push((offset, bytes.into()));
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        let writes = self.writes.read();
        let ends = writes.iter().map(|(offset, bytes)| offset + bytes.len() as u64);
        Ok(ends.fold(self.base_size, u64::max))
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}
