//! A file system and an engine that inject the faults of a [`FaultPlan`].

use std::path::{Path, PathBuf};
use std::{fs, io};

use applyonce::engine::{self, Batch, Driver, Snapshot};
use applyonce::fs::{Disk, File, FileSystem};
use applyonce_tests::Engine;

use crate::plan::{Call, Failure, Fault, FaultPlan};

/// The file system that a [`Faulty`] one wraps.
pub trait Backend: FileSystem + Clone {
    /// Records that a sync of this file failed.
    fn fail_sync(&self, _: &Path) {}
}

impl Backend for Disk {}

pub struct Faulty<T> {
    inner: T,
    plan: FaultPlan,
}

impl<T> Faulty<T> {
    pub fn new(inner: T, plan: &FaultPlan) -> Self {
        Self { inner, plan: plan.clone() }
    }
}

/// The real engine, without compression, so that a search of its files finds what they hold.
pub fn create_uncompressed_driver(engine: Engine) -> Box<dyn Driver> {
    match engine {
        Engine::Lmdb => Box::new(applyonce::Lmdb::default().max_readers(128)),
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => {
            let mut options = applyonce::RocksDb::recommended_options(1 << 20);
            options.set_compression_type(engine::rocksdb::DBCompressionType::None);
            // Preallocation is slow, and would hide a full disk.
            options.set_manifest_preallocation_size(0);
            options.set_max_file_opening_threads(1);
            Box::new(applyonce::RocksDb::with_options(options))
        }
    }
}

struct OpenFile<M> {
    file: Box<dyn File>,
    path: PathBuf,
    backend: M,
}

impl<M: Backend> Faulty<M> {
    fn wrap(&self, path: &Path, file: Box<dyn File>) -> Box<dyn File> {
        let file = OpenFile { file, path: path.into(), backend: self.inner.clone() };
        Box::new(Faulty::new(file, &self.plan))
    }
}

impl<M: Backend> FileSystem for Faulty<M> {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(self.wrap(path, self.plan.run(Call::Create, || self.inner.create(path))?))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(self.wrap(path, self.plan.run(Call::Open, || self.inner.open(path))?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.plan.run(Call::Rename, || self.inner.rename(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.plan.run(Call::Remove, || self.inner.remove(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        self.plan.run(Call::List, || self.inner.list(directory))
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.plan.run(Call::SyncDirectory, || self.inner.sync_directory(directory))
    }

    fn free_bytes(&self, directory: &Path) -> io::Result<u64> {
        let mut state = self.plan.state();
        let is_full = state.active_fault == Some(Fault::FullDisk);
        state.failed_calls += usize::from(is_full);
        if is_full { Ok(0) } else { self.inner.free_bytes(directory) }
    }
}

impl<M: Backend> File for Faulty<OpenFile<M>> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.plan.run(Call::Read, || self.inner.file.read_at(buffer, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let file = &self.inner.file;
        let Err(Failure { fault, error }) = self.plan.admit(Call::Write) else {
            return file.write_at(bytes, offset);
        };
        if matches!(fault, Fault::Partial | Fault::FullDisk) {
            file.write_at(&bytes[..bytes.len() / 2], offset)?;
        }
        Err(error)
    }

    fn size(&self) -> io::Result<u64> {
        self.plan.run(Call::Size, || self.inner.file.size())
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.plan.run(Call::Truncate, || self.inner.file.truncate(bytes))
    }

    fn drop_cache(&self) -> io::Result<()> {
        self.plan.run(Call::Read, || self.inner.file.drop_cache())
    }

    fn sync(&self) -> io::Result<()> {
        let OpenFile { file, path, backend } = &self.inner;
        self.plan.run(Call::Sync, || file.sync()).inspect_err(|_| {
            if !self.plan.has_crashed() {
                backend.fail_sync(path);
            }
        })
    }
}

impl Driver for Faulty<Box<dyn Driver>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn open(&self, directory: &Path) -> engine::Result<Box<dyn engine::Engine>> {
        let engine = self.plan.run(Call::EngineOpen, || self.inner.open(directory))?;
        Ok(Box::new(Faulty::new(engine, &self.plan)))
    }

    fn erase(&self, directory: &Path) -> engine::Result<()> {
        let Err(Failure { fault, error }) = self.plan.admit(Call::EngineErase) else {
            return self.inner.erase(directory);
        };
        if fault == Fault::Partial {
            fs::read_dir(directory)?
                .step_by(2)
                .try_for_each(|file| fs::remove_file(file?.path()))?;
        }
        Err(error.into())
    }
}

impl engine::Engine for Faulty<Box<dyn engine::Engine>> {
    fn write(&mut self, batch: &dyn Batch) -> engine::Result<()> {
        self.plan.run(Call::EngineWrite, || self.inner.write(batch))
    }

    fn snapshot(&self) -> engine::Result<Box<dyn Snapshot>> {
        self.plan.run(Call::EngineSnapshot, || self.inner.snapshot())
    }
}
