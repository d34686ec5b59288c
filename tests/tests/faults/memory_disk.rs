//! An in-memory file system that tracks what is synced, and simulates power losses.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use applyonce::fs::{File, FileSystem};
use fastrand::Rng;

use crate::injection::Backend;

/// The unit in which unsynced writes survive. It is smaller than a sector, so that small commits
/// tear too.
const CHUNK_BYTES: usize = 64;
pub const SECTOR_SIZES: [usize; 2] = [512, 4096];

/// What a power loss leaves in all of a sector that was being written.
#[derive(Clone, Copy, Debug)]
pub enum SectorFill {
    Zeros,
    Garbage,
}

pub const SECTOR_FILLS: [SectorFill; 2] = [SectorFill::Zeros, SectorFill::Garbage];

#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<Volume>>);

/// Each name's index in [`Volume::files`].
type Names = BTreeMap<PathBuf, usize>;

#[derive(Default)]
struct Volume {
    files: Vec<Contents>,
    names: Names,
    durable_names: Names,
    unsynced_names: Vec<DirectoryChange>,
    ignores_syncs: bool,
}

/// One atomic change of a directory.
struct DirectoryChange {
    removed: Option<PathBuf>,
    added: Option<(PathBuf, usize)>,
}

#[derive(Default)]
struct Contents {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<FileChange>,
    /// The offset and bytes of each sector that the next power loss destroys.
    torn_sectors: Vec<(usize, Vec<u8>)>,
}

enum FileChange {
    Write {
        offset: usize,
        bytes: Vec<u8>,
    },
    Resize(usize),
    /// A write that a failed sync dropped. The device may have begun it.
    Dropped {
        offset: usize,
    },
}

impl DirectoryChange {
    fn apply(&self, names: &mut Names) {
        if let Some(path) = &self.removed {
            names.remove(path);
        }
        names.extend(self.added.clone());
    }

    fn get_directory(&self) -> Option<&Path> {
        self.removed.as_ref().or(self.added.as_ref().map(|(path, _)| path))?.parent()
    }
}

impl FileChange {
    fn apply(&self, contents: &mut Vec<u8>) {
        match self {
            Self::Write { offset, bytes } => {
                contents.resize(contents.len().max(offset + bytes.len()), 0);
                contents[*offset..][..bytes.len()].copy_from_slice(bytes);
            }
            Self::Resize(bytes) => contents.resize(*bytes, 0),
            Self::Dropped { .. } => {}
        }
    }

    /// A file system rewrites the sector in which a truncated file ends.
    fn get_sector_index(&self, sector_bytes: usize) -> Option<usize> {
        match *self {
            Self::Resize(size) if size.is_multiple_of(sector_bytes) => None,
            Self::Write { offset, .. } | Self::Dropped { offset } | Self::Resize(offset) => {
                Some(offset / sector_bytes)
            }
        }
    }
}

impl Contents {
    fn change(&mut self, change: FileChange) {
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }

    fn persist(&mut self, mut survives: impl FnMut() -> bool) {
        for change in self.unsynced.drain(..) {
            if survives() {
                change.apply(&mut self.durable);
            }
        }
    }
}

impl Volume {
    fn find(&self, path: &Path) -> io::Result<usize> {
        self.names.get(path).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn rename(&mut self, from: Option<&Path>, to: Option<&Path>, file: usize) {
        let change = DirectoryChange {
            removed: from.map(Into::into),
            added: to.map(|to| (to.into(), file)),
        };
        change.apply(&mut self.names);
        self.unsynced_names.push(change);
    }
}

impl MemoryDisk {
    fn lock_volume(&self) -> MutexGuard<'_, Volume> {
        self.0.lock().unwrap()
    }

    /// From now on, a file's sync succeeds and does nothing.
    pub fn ignore_syncs(&self) {
        self.lock_volume().ignores_syncs = true;
    }

    /// Simulates a power loss. Only the unsynced chunks and names for which `survives` returns true
    /// are kept.
    pub fn lose_power(&self, mut survives: impl FnMut() -> bool) {
        let Volume { files, names, durable_names, unsynced_names, .. } = &mut *self.lock_volume();
        for change in unsynced_names.drain(..) {
            if survives() {
                change.apply(durable_names);
            }
        }
        names.clone_from(durable_names);
        for file in files {
            file.persist(&mut survives);
            for (offset, bytes) in file.torn_sectors.drain(..) {
                for (target, byte) in file.durable.iter_mut().skip(offset).zip(bytes) {
                    *target = byte;
                }
            }
            file.visible.clone_from(&file.durable);
        }
    }

    /// Overwrites `percent` of the sectors that have unsynced changes, synced bytes included.
    /// It takes effect at the next [`lose_power`](Self::lose_power).
    pub fn tear_sectors(&self, sector_bytes: usize, fill: SectorFill, percent: u8, rng: &mut Rng) {
        for file in &mut self.lock_volume().files {
            let changes = file.unsynced.iter();
            let indexes: BTreeSet<_> =
                changes.filter_map(|change| change.get_sector_index(sector_bytes)).collect();
            for index in indexes {
                if rng.u8(..100) >= percent {
                    continue;
                }
                let mut bytes = vec![0; sector_bytes];
                if matches!(fill, SectorFill::Garbage) {
                    rng.fill(&mut bytes);
                }
                file.torn_sectors.push((index * sector_bytes, bytes));
            }
        }
    }

    /// As [`lose_power`](Self::lose_power), keeping nothing, everything or a random part, and
    /// tearing no, some or all sectors.
    pub fn lose_power_at_random(&self, rng: &mut Rng) {
        let sector_bytes = rng.choice(SECTOR_SIZES).unwrap();
        let fill = rng.choice(SECTOR_FILLS).unwrap();
        let torn_percent = rng.choice([0, 30, 60, 100]).unwrap();
        self.tear_sectors(sector_bytes, fill, torn_percent, rng);
        let percent = rng.choice([0, 50, 50, 90, 100]).unwrap();
        self.lose_power(|| rng.u8(..100) < percent);
    }

    /// The contents of each file that exists, or that a power loss could restore.
    pub fn read_files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        let Volume { files, names, durable_names, .. } = &*self.lock_volume();
        let visible = names.iter().map(|(path, &file)| (path, &files[file].visible));
        let durable = durable_names.iter().map(|(path, &file)| (path, &files[file].durable));
        visible.chain(durable).map(|(path, bytes)| (path.clone(), bytes.clone())).collect()
    }
}

impl Backend for MemoryDisk {
    /// As on Linux, the bytes can still be read, but no later sync writes them.
    fn fail_sync(&self, path: &Path) {
        let mut volume = self.lock_volume();
        if let Ok(file) = volume.find(path) {
            for change in &mut volume.files[file].unsynced {
                if let FileChange::Write { offset, .. } = *change {
                    *change = FileChange::Dropped { offset };
                }
            }
        }
    }
}

impl FileSystem for MemoryDisk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let mut volume = self.lock_volume();
        let file = volume.find(path).unwrap_or(volume.files.len());
        if file == volume.files.len() {
            volume.files.push(Contents::default());
            volume.rename(None, Some(path), file);
        }
        volume.files[file].change(FileChange::Resize(0));
        Ok(Box::new(Handle { disk: self.clone(), file }))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(Handle { disk: self.clone(), file: self.lock_volume().find(path)? }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let mut volume = self.lock_volume();
        volume.find(from).map(|file| volume.rename(Some(from), Some(to), file))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let mut volume = self.lock_volume();
        volume.find(path).map(|file| volume.rename(Some(path), None, file))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(self
            .lock_volume()
            .names
            .keys()
            .filter(|path| path.parent() == Some(directory))
            .cloned()
            .collect())
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        let Volume { durable_names, unsynced_names, .. } = &mut *self.lock_volume();
        let synced =
            unsynced_names.extract_if(.., |change| change.get_directory() == Some(directory));
        synced.for_each(|change| change.apply(durable_names));
        Ok(())
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(u64::MAX)
    }
}

struct Handle {
    disk: MemoryDisk,
    file: usize,
}

impl File for Handle {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let volume = self.disk.lock_volume();
        let mut rest = volume.files[self.file].visible.get(offset as usize..).unwrap_or_default();
        io::Read::read_exact(&mut rest, buffer)
    }

    fn write_at(&self, mut bytes: &[u8], offset: u64) -> io::Result<()> {
        let mut volume = self.disk.lock_volume();
        let mut offset = offset as usize;
        while !bytes.is_empty() {
            let length = bytes.len().min(CHUNK_BYTES - offset % CHUNK_BYTES);
            volume.files[self.file]
                .change(FileChange::Write { offset, bytes: bytes[..length].into() });
            bytes = &bytes[length..];
            offset += length;
        }
        Ok(())
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.lock_volume().files[self.file].visible.len() as u64)
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.disk.lock_volume().files[self.file].change(FileChange::Resize(bytes as usize));
        Ok(())
    }

    fn drop_cache(&self) -> io::Result<()> {
        let Contents { visible, durable, unsynced, .. } =
            &mut self.disk.lock_volume().files[self.file];
        visible.clone_from(durable);
        unsynced.iter().for_each(|change| change.apply(visible));
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut volume = self.disk.lock_volume();
        if !volume.ignores_syncs {
            volume.files[self.file].persist(|| true);
        }
        Ok(())
    }
}
