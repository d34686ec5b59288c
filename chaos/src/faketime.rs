//! Clock offsets through libfaketime.

use std::fs;
use std::process::Command;

use applyonce_process::ChildGuard;

use crate::error::{Error, Result};
use crate::process::ProcessGroup;

/// The dynamic loader expands `$LIB`.
const LIBRARY_PATH: &str = "/usr/$LIB/faketime/libfaketimeMT.so.1";

/// Spawns processes under libfaketime. On drop, it removes the shared memory files that the library
/// leaks after an `exec` or SIGKILL.
pub struct Faketime {
    pids: Vec<u32>,
}

impl Faketime {
    /// Fails if the library is missing, for which the dynamic loader only prints a warning.
    pub fn new() -> Result<Self> {
        let mut command = Command::new("true");
        set_clock_offset(&mut command, 1);
        let output = command.output().map_err(Error::with_context("cannot run `true`"))?;
        if output.stderr.is_empty() {
            return Ok(Self { pids: Vec::new() });
        }
        let warning = String::from_utf8_lossy(&output.stderr).trim().to_owned();
        let error = Error::Io { context: "cannot load libfaketime".into(), source: warning.into() };
        Err(Error::Unprivileged(error.into()))
    }

    pub fn spawn(
        &mut self,
        group: &ProcessGroup,
        command: &mut Command,
        offset_seconds: i64,
    ) -> Result<ChildGuard> {
        set_clock_offset(command, offset_seconds);
        let process = group.spawn(command)?;
        self.pids.push(process.id());
        Ok(process)
    }
}

impl Drop for Faketime {
    fn drop(&mut self) {
        for pid in &self.pids {
            let _ = fs::remove_file(format!("/dev/shm/faketime_shm_{pid}"));
            let _ = fs::remove_file(format!("/dev/shm/sem.faketime_sem_{pid}"));
        }
    }
}

fn set_clock_offset(command: &mut Command, offset_seconds: i64) {
    command
        .env("LD_PRELOAD", LIBRARY_PATH)
        .env("FAKETIME", format!("{offset_seconds:+}"))
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
}
