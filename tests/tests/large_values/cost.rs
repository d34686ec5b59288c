//! What is read and written beside a large value, counted in bytes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use applyonce::fs::{Disk, File, FileSystem};
use applyonce::index::Index;
use applyonce::{Builder, Patch, Store, TableOptions, Transaction, fields};
use applyonce_tests::{Engine, apply_new, get_integer, on_each_engine};

use crate::{generate_bytes, list_value_files, read_body};

on_each_engine!(
    a_value_is_written_once_and_an_add_beside_it_touches_none_of_its_bytes,
    the_next_write_moves_an_inline_value_to_a_file,
);

const VALUE_BYTES: usize = 2 << 20;

/// Counts the bytes that are read and written.
#[derive(Clone)]
struct Counting<T> {
    inner: T,
    byte_count: Arc<AtomicUsize>,
}

impl Counting<Disk> {
    fn wrap(&self, inner: Box<dyn File>) -> Box<dyn File> {
        Box::new(Counting { inner, byte_count: Arc::clone(&self.byte_count) })
    }
}

impl FileSystem for Counting<Disk> {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(self.wrap(self.inner.create(path)?))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(self.wrap(self.inner.open(path)?))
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

impl File for Counting<Box<dyn File>> {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.byte_count.fetch_add(buffer.len(), SeqCst);
        self.inner.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.byte_count.fetch_add(bytes.len(), SeqCst);
        self.inner.write_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        self.inner.size()
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.inner.truncate(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.inner.sync()
    }
}

fn add_observers(builder: Builder) -> Builder {
    builder
        .table("t", TableOptions::new().capture_changes())
        .index(Index::new("by count", "t", ["count"]))
        .index(Index::new("by body", "t", ["body"]))
        .hook("counts", 1, |change, rows| {
            let count = change.new.field("count").and_then(|count| count.as_int());
            Ok(rows.put(change.new.key(), count.unwrap_or_default().to_be_bytes())?)
        })
}

/// Adds ten times, reads the counter each time, and checks that little has been staged.
fn add_and_read(store: &Store) {
    store.checkpoint().unwrap();
    let empty_bytes = store.status().unwrap().buffered_bytes;
    let initial = get_integer(store.get("t", "k"), "count").unwrap();
    for count in 1..=10 {
        store.write(|tx| tx.add("t", "k", "count", 1)).unwrap();
        assert_eq!(get_integer(store.get("t", "k"), "count"), Some(initial + count));
    }
    let staged_bytes = store.status().unwrap().buffered_bytes - empty_bytes;
    assert!(staged_bytes < VALUE_BYTES / 16, "{staged_bytes} bytes");
}

fn a_value_is_written_once_and_an_add_beside_it_touches_none_of_its_bytes(engine: Engine) {
    for has_observers in [false, true] {
        let disk = Counting { inner: Disk, byte_count: Arc::default() };
        let byte_count = Arc::clone(&disk.byte_count);
        let node = engine.open_with(move |builder| {
            let builder = builder.file_system(disk.clone()).manual_maintenance();
            if has_observers { add_observers(builder) } else { builder }
        });
        let body = generate_bytes(1, VALUE_BYTES);
        node.write(|tx| tx.put("t", "k", fields! { "body": &body, "count": 0 })).unwrap();
        node.checkpoint().unwrap();
        let stored_bytes: usize = node.files().values().map(Vec::len).sum();
        assert!((VALUE_BYTES..VALUE_BYTES * 3 / 2).contains(&stored_bytes), "{stored_bytes} bytes");

        byte_count.store(0, SeqCst);
        add_and_read(&node);
        assert!(byte_count.load(SeqCst) < VALUE_BYTES / 16, "{byte_count:?} bytes");
        assert!(read_body(&node.get("t", "k").unwrap()) == body);
    }
}

/// Format 1 stored every value inline.
fn the_next_write_moves_an_inline_value_to_a_file(engine: Engine) {
    let mut node = engine.open_with(|builder| builder.large_value_bytes(usize::MAX));
    let body = generate_bytes(1, VALUE_BYTES);
    let patch = Patch::new().set("body", &body).add("count", 1);
    apply_new(&node, &[Transaction::new("writer", 1).patch("t", "k", patch)]);
    node.reopen_with(add_observers);
    assert!(read_body(&node.get("t", "k").unwrap()) == body);
    assert_eq!(list_value_files(&node).len(), 0);

    node.write(|tx| tx.add("t", "k", "count", 1)).unwrap();
    node.crash();
    add_and_read(&node);
    assert_eq!(list_value_files(&node).len(), 1);
    assert!(read_body(&node.get("t", "k").unwrap()) == body);
    assert_eq!(node.verify().unwrap().problems, []);
}
