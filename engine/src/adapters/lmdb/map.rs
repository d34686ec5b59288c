//! LMDB's environment and its memory map, which moves when it grows.

use std::io;
use std::path::Path;

use heed::{Env, EnvOpenOptions, MdbError, WithoutTls};
use memmap2::MmapOptions;
use parking_lot::RwLock;

use crate::{Error, Result};

/// The unit of a map's size: a multiple of every page size.
const STEP_BYTES: usize = 1 << 16;
/// Address space that growth leaves to the rest of the process, where a failed allocation aborts.
const RESERVED_BYTES: usize = 64 << 20;
/// The smallest growth that is attempted first, because each growth repeats the whole write.
const SMALL_GROWTH_BYTES: usize = 16 << 20;

pub(super) struct MappedEnv {
    pub env: Env<WithoutTls>,
    /// Read-locked while a pointer into the map exists, and write-locked while the map moves.
    is_mapped: RwLock<bool>,
}

impl MappedEnv {
    /// Maps `initial_bytes`, or only the pages in use if the address space has no room for that.
    pub fn open(
        directory: &Path,
        mut options: EnvOpenOptions<WithoutTls>,
        initial_bytes: usize,
    ) -> Result<Self> {
        let mut open_env = |map_bytes| {
            // SAFETY: a mapped file must not be changed from outside. The directory is the engine's
            // alone, and the store that owns it holds a lock against other processes.
            unsafe { options.map_size(round_to_steps(map_bytes)).open(directory) }
        };
        let env = match open_env(initial_bytes) {
            Err(heed::Error::Io(error)) if error.kind() == io::ErrorKind::OutOfMemory => {
                open_env(STEP_BYTES)?
            }
            opened => opened?,
        };
        Ok(Self { env, is_mapped: RwLock::new(true) })
    }

    /// Runs `access` while the map cannot move.
    pub fn with_mapping<T>(&self, access: impl FnOnce() -> T) -> Result<T> {
        let is_mapped = self.is_mapped.read();
        if !*is_mapped {
            return Err(io::Error::new(
                io::ErrorKind::OutOfMemory,
                "LMDB's map is unmapped after a failed resize",
            )
            .into());
        }
        Ok(access())
    }

    pub fn get_size_bytes(&self) -> Result<usize> {
        self.with_mapping(|| self.env.info().map_size)
    }

    /// Whether the map is lost or a meta page could not be written. Only a reopen repairs either.
    pub fn has_failed(&self) -> bool {
        let is_fatal = || matches!(self.env.read_txn(), Err(heed::Error::Mdb(MdbError::Panic)));
        self.with_mapping(is_fatal).unwrap_or(true)
    }

    /// Grows the map to `map_bytes` if that takes at most a quarter of the free address space.
    /// Returns whether it did.
    pub fn try_grow_in_advance(&self, map_bytes: usize) -> Result<bool> {
        let map_bytes = round_to_steps(map_bytes);
        let extra_bytes = map_bytes.saturating_sub(self.get_size_bytes()?);
        if extra_bytes == 0 || !self.has_address_space(extra_bytes.saturating_mul(4))? {
            return Ok(false);
        }
        self.resize(map_bytes)?;
        Ok(true)
    }

    /// Grows a full map: fourfold if address space is plentiful, and otherwise by a small amount.
    pub fn grow_when_full(&self) -> Result<()> {
        let map_bytes = self.get_size_bytes()?;
        if self.try_grow_in_advance(map_bytes.saturating_mul(4))? {
            return Ok(());
        }
        let mut extra_bytes = (map_bytes / 4).max(SMALL_GROWTH_BYTES);
        while extra_bytes >= STEP_BYTES {
            if self.has_address_space(extra_bytes)? {
                return self.resize(round_to_steps(map_bytes + extra_bytes));
            }
            extra_bytes /= 2;
        }
        let message = format!("LMDB's map of {map_bytes} bytes is full, and cannot grow");
        Err(io::Error::new(io::ErrorKind::OutOfMemory, message).into())
    }

    /// Whether `bytes` more can be mapped, and still leave `RESERVED_BYTES`. LMDB unmaps before it
    /// maps, so a size must be probed before it is tried.
    fn has_address_space(&self, bytes: usize) -> Result<bool> {
        let file = self.env.try_clone_inner_file()?;
        let probe_bytes = bytes.saturating_add(RESERVED_BYTES);
        Ok(MmapOptions::new().len(probe_bytes).map_raw_read_only(&file).is_ok())
    }

    /// Resizes the map. The caller has no write transaction open.
    fn resize(&self, map_bytes: usize) -> Result<()> {
        let mut is_mapped = self.is_mapped.write();
        // SAFETY: LMDB requires that no transaction be active, because the map moves. An idle read
        // transaction holds page numbers only (`mdb_page_get` adds them to the map's current
        // address), and the lock keeps out every cursor and borrowed value.
        let resized = unsafe { self.env.resize(map_bytes) };
        *is_mapped = resized.is_ok();
        resized.map_err(|error| {
            Error::from(error).add_prefix(format!("cannot grow LMDB's map to {map_bytes} bytes"))
        })
    }
}

fn round_to_steps(bytes: usize) -> usize {
    bytes.clamp(1, usize::MAX / 2).next_multiple_of(STEP_BYTES)
}
