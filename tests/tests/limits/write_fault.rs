//! Injects I/O errors into a real process, through an `LD_PRELOAD` library. Linux only.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Which calls fail, and how.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    /// `write`, `sync`, `map`, or LMDB's `meta-write` and `meta-sync`.
    pub call: &'static str,
    /// The calls fail on files whose path contains this.
    pub path_part: &'static str,
    pub errno: i32,
}

impl Fault {
    /// ENOSPC on LMDB's meta page, which is fatal to the environment.
    pub const LMDB_META_PAGE: Self = Self { call: "meta-write", path_part: "data.mdb", errno: 28 };
    /// EDQUOT on the output of a RocksDB compaction, which is fatal to the database.
    pub const ROCKSDB_COMPACTION: Self = Self { call: "write", path_part: ".sst", errno: 122 };
}

/// Controls the faults of the processes that it has preloaded, through files in one directory.
pub struct FaultInjector {
    directory: PathBuf,
}

impl FaultInjector {
    pub fn new(directory: &Path) -> Self {
        Self { directory: directory.into() }
    }

    /// Compiles the library, and makes `command` load it.
    pub fn preload(&self, command: &mut Command) {
        let source = self.directory.join("fault.c");
        let library = self.directory.join("fault.so");
        fs::write(&source, include_str!("write_fault.c")).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-o"]).args([&library, &source]);
        assert!(compiler.status().unwrap().success(), "cc failed on {}", source.display());
        command.env("LD_PRELOAD", library);
        command.env("APPLYONCE_FAULT_RULE", self.directory.join("fault.rule"));
        command.env("APPLYONCE_FAULT_MATCHES", self.directory.join("fault.matches"));
        command.env("APPLYONCE_FAULT_HITS", self.directory.join("fault.hits"));
    }

    /// Fails every matching call until [`stop_fault`](Self::stop_fault).
    pub fn start_fault(&self, fault: Fault) {
        self.write_rule(fault, 0);
    }

    /// Fails the next matching call.
    pub fn inject_once(&self, fault: Fault) {
        self.write_rule(fault, 1);
    }

    /// Fails only the matching call with this `ordinal`, counting from 1.
    pub fn inject_at(&self, fault: Fault, ordinal: u32) {
        self.write_rule(fault, ordinal);
    }

    pub fn stop_fault(&self) {
        fs::write(self.directory.join("fault.rule"), "").unwrap();
    }

    /// The number of errors injected so far.
    pub fn get_hit_count(&self) -> u64 {
        fs::metadata(self.directory.join("fault.hits")).map_or(0, |metadata| metadata.len())
    }

    fn write_rule(&self, fault: Fault, ordinal: u32) {
        let Fault { call, path_part, errno } = fault;
        let rule = format!("{call} {path_part} {errno} {ordinal}");
        fs::write(self.directory.join("fault.matches"), "").unwrap();
        fs::write(self.directory.join("fault.rule"), rule).unwrap();
    }
}
