//! A file system and an engine in which one kind of call can be blocked or made to fail.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use applyonce::Lmdb;
use applyonce::engine::{self, Batch, Direction, Driver, KeyRange, Snapshot, VisitRow};
use applyonce::fs::{Disk, File, FileSystem};
use applyonce_tests::{Engine, TestStore, wait_until};

/// Only a failing test waits for all of it.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    LogRead,
    LogSync,
    EngineRead,
    EngineWrite,
}

#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<GateState>, Condvar)>);

#[derive(Default)]
struct GateState {
    blocked_call: Option<Call>,
    failing_call: Option<Call>,
    waiting_count: usize,
}

impl Gate {
    pub fn open_store(&self, engine: Engine) -> TestStore {
        let gate = self.clone();
        engine.open_with(move |builder| {
            let driver: Box<dyn Driver> = match engine {
                Engine::Lmdb => Box::new(Lmdb::default()),
                #[cfg(feature = "rocksdb")]
                Engine::RocksDb => Box::new(applyonce::RocksDb::default()),
            };
            crate::configure(builder).engine(gate.wrap(driver)).file_system(gate.wrap(Disk))
        })
    }

    pub fn block(&self, call: Call) {
        self.0.0.lock().unwrap().blocked_call = Some(call);
    }

    pub fn set_failing_call(&self, call: Option<Call>) {
        self.0.0.lock().unwrap().failing_call = call;
    }

    pub fn wait_for_blocked_call(&self) {
        wait_until("a call is blocked", || self.0.0.lock().unwrap().waiting_count > 0);
    }

    pub fn release(&self) {
        self.0.0.lock().unwrap().blocked_call = None;
        self.0.1.notify_all();
    }

    fn pass(&self, call: Call) -> io::Result<()> {
        let mut state = self.0.0.lock().unwrap();
        if state.failing_call == Some(call) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        state.waiting_count += 1;
        let is_blocked = |state: &mut GateState| state.blocked_call == Some(call);
        let (mut state, wait) = self.0.1.wait_timeout_while(state, TIMEOUT, is_blocked).unwrap();
        state.waiting_count -= 1;
        if wait.timed_out() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(()) }
    }

    fn wrap<T>(&self, inner: T) -> Gated<T> {
        Gated { inner, gate: self.clone() }
    }
}

struct Gated<T> {
    inner: T,
    gate: Gate,
}

impl FileSystem for Gated<Disk> {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.gate.wrap(self.inner.create(path)?)))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.gate.wrap(self.inner.open(path)?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.inner.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.inner.remove(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        self.inner.list(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        self.inner.sync_directory(directory)
    }

    fn free_bytes(&self, directory: &Path) -> io::Result<u64> {
        self.inner.free_bytes(directory)
    }
}

impl File for Gated<Box<dyn File>> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.gate.pass(Call::LogRead)?;
        self.inner.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.inner.write_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.inner.truncate(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.gate.pass(Call::LogSync)?;
        self.inner.sync()
    }
}

impl Driver for Gated<Box<dyn Driver>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn open(&self, directory: &Path) -> engine::Result<Box<dyn engine::Engine>> {
        Ok(Box::new(self.gate.wrap(self.inner.open(directory)?)))
    }
}

impl engine::Engine for Gated<Box<dyn engine::Engine>> {
    fn write(&mut self, batch: &dyn Batch) -> engine::Result<()> {
        self.gate.pass(Call::EngineWrite)?;
        self.inner.write(batch)
    }

    fn snapshot(&self) -> engine::Result<Box<dyn Snapshot>> {
        Ok(Box::new(self.gate.wrap(self.inner.snapshot()?)))
    }
}

impl Snapshot for Gated<Box<dyn Snapshot>> {
    fn get(&self, key: &[u8]) -> engine::Result<Option<Vec<u8>>> {
        self.gate.pass(Call::EngineRead)?;
        self.inner.get(key)
    }

    fn scan(
        &self,
        range: &KeyRange,
        direction: Direction,
        visit: &mut VisitRow,
    ) -> engine::Result<()> {
        self.gate.pass(Call::EngineRead)?;
        self.inner.scan(range, direction, visit)
    }
}
