//! A file system and an engine driver that call an interceptor before each change to the disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use applyonce::engine::{self, Batch, Driver, Snapshot};
use applyonce::fs::{Disk, File, FileSystem};
use applyonce::{Builder, Lmdb};
use applyonce_tests::Engine;

/// If this step fails, the file system reports 0 free bytes.
pub const FREE_BYTES: &str = "free bytes";

type Interceptor = Arc<dyn Fn(&'static str) -> io::Result<()> + Send + Sync>;

#[derive(Clone)]
struct Intercepted<T> {
    inner: T,
    intercept: Interceptor,
}

/// A store like [`crate::open`]'s, whose steps fail if `intercept` does.
pub fn intercept_steps(
    engine: Engine,
    intercept: impl Fn(&'static str) -> io::Result<()> + Send + Sync + 'static,
) -> impl Fn(Builder) -> Builder + Send + Sync {
    let disk = Intercepted { inner: Disk, intercept: Arc::new(intercept) };
    move |builder| {
        let driver: Box<dyn Driver> = match engine {
            Engine::Lmdb => Box::new(Lmdb::default()),
            #[cfg(feature = "rocksdb")]
            Engine::RocksDb => Box::new(crate::compressed::create_uncompressed_driver()),
        };
        let builder = crate::workload::add_index_hook(builder).manual_maintenance();
        builder.engine(disk.wrap(driver)).file_system(disk.clone())
    }
}

impl<T> Intercepted<T> {
    fn wrap<U>(&self, inner: U) -> Intercepted<U> {
        Intercepted { inner, intercept: Arc::clone(&self.intercept) }
    }

    fn intercept_step(&self, name: &'static str) -> io::Result<&T> {
        (self.intercept)(name).map(|()| &self.inner)
    }
}

impl FileSystem for Intercepted<Disk> {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.wrap(self.intercept_step("create")?.create(path)?)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.wrap(self.inner.open(path)?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.intercept_step("rename")?.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.intercept_step("remove")?.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        self.inner.list(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.intercept_step("sync directory")?.sync_directory(directory)
    }

    fn free_bytes(&self, directory: &Path) -> io::Result<u64> {
        self.intercept_step(FREE_BYTES).map_or(Ok(0), |disk| disk.free_bytes(directory))
    }
}

impl File for Intercepted<Box<dyn File>> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.inner.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.intercept_step("write")?.write_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.intercept_step("truncate")?.truncate(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.intercept_step("sync")?.sync()
    }
}

impl Driver for Intercepted<Box<dyn Driver>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn open(&self, directory: &Path) -> engine::Result<Box<dyn engine::Engine>> {
        Ok(Box::new(self.wrap(self.intercept_step("engine open")?.open(directory)?)))
    }

    /// File by file, so that a test also sees an engine that is half gone.
    fn erase(&self, directory: &Path) -> engine::Result<()> {
        for file in Disk.list(directory)? {
            self.intercept_step("engine erase")?;
            fs::remove_file(file)?;
        }
        self.intercept_step("engine erase")?.erase(directory)
    }
}

impl engine::Engine for Intercepted<Box<dyn engine::Engine>> {
    fn write(&mut self, batch: &dyn Batch) -> engine::Result<()> {
        self.intercept_step("engine write")?;
        self.inner.write(batch)
    }

    fn snapshot(&self) -> engine::Result<Box<dyn Snapshot>> {
        self.intercept_step("engine snapshot")?.snapshot()
    }
}
