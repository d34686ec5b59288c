//! Anonymous memory maps, for randomly accessed data that is far larger than the CPU caches.

use std::io;

use memmap2::MmapMut;

use crate::{Error, Result};

#[cfg(target_os = "linux")]
const HUGE_PAGE_THRESHOLD_BYTES: usize = 1 << 20;

/// Maps zeroed memory, which becomes resident only when it is touched. A large map uses huge pages
/// if the system has them, so that a cache miss is not also a TLB miss.
pub(super) fn allocate_zeroed(bytes: usize) -> Result<MmapMut> {
    let pages = MmapMut::map_anon(bytes.max(1)).map_err(|error| create_map_error(error, bytes))?;
    // Advice on only a part would split the mapping, which `mremap` rejects.
    #[cfg(target_os = "linux")]
    if bytes > HUGE_PAGE_THRESHOLD_BYTES {
        let _ = pages.advise(memmap2::Advice::HugePage);
    }
    Ok(pages)
}

/// Extends `pages` to `bytes`, without a second copy of their contents. An error changes nothing.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(super) fn grow(pages: &mut MmapMut, bytes: usize) -> Result<()> {
    // SAFETY: the mapping is anonymous, so all of its new length is backed, and `&mut` rules out
    // references to its old address.
    let remapped = unsafe { pages.remap(bytes, memmap2::RemapOptions::new().may_move(true)) };
    remapped.map_err(|error| create_map_error(error, bytes))
}

#[cfg(not(target_os = "linux"))]
pub(super) use grow_by_copying as grow;

/// Replaces `pages` with a copy of `bytes`. An error changes nothing.
pub(super) fn grow_by_copying(pages: &mut MmapMut, bytes: usize) -> Result<()> {
    let mut larger = allocate_zeroed(bytes)?;
    larger[..pages.len()].copy_from_slice(pages);
    *pages = larger;
    Ok(())
}

fn create_map_error(error: io::Error, bytes: usize) -> Error {
    let prefix = format!("cannot map {bytes} bytes for the write buffer (Builder::buffer_bytes)");
    Error::from(error).add_prefix(prefix)
}
