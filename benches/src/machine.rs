//! Directories, commands and resource usage. Usage is read from `/proc`, which requires Linux.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::{Result, require};

const MEMORY_LIMIT_MIB: u64 = 256;
const MEMORY_INTERVAL: Duration = Duration::from_millis(2);
const IDLE_INTERVAL: Duration = Duration::from_millis(50);
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Cargo's directory for this profile, such as `target/release`.
fn get_profile_directory() -> Result<PathBuf> {
    let executable = env::current_exe()?;
    // The executable's depth below it depends on Cargo's version.
    let directory = executable.ancestors().find(|directory| directory.join(".cargo-lock").exists());
    Ok(directory.ok_or("the executable is not in Cargo's target directory")?.into())
}

/// Creates `target/tmp`, which is on disk. The system's temporary directory may be in memory.
pub fn create_work_directory() -> Result<PathBuf> {
    let directory = get_profile_directory()?.with_file_name("tmp");
    fs::create_dir_all(&directory)?;
    Ok(directory)
}

/// Creates a directory for stores, which is deleted on drop.
pub fn create_temp_directory() -> Result<TempDir> {
    Ok(tempfile::tempdir_in(create_work_directory()?)?)
}

/// Creates a command for the `applyonce` binary, which `scripts/bench` builds.
pub fn create_cli_command() -> Result<Command> {
    Ok(Command::new(get_profile_directory()?.join("applyonce")))
}

/// Runs `command`, and returns its stdout. A non-zero exit status is an error.
pub fn capture_stdout(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output();
    let program = command.get_program().display();
    let output = output.map_err(|cause| format!("{program}: {cause}"))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    require(output.status.success(), &format!("{program}: {}: {stderr}", output.status))?;
    Ok(output.stdout)
}

/// Runs `work`, and also returns the peak anonymous resident memory of process `pid` during it.
/// That excludes LMDB's map and the page cache.
pub fn measure_peak_mib<T>(pid: u32, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    let read_resident_kib = move || -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse().ok()
    };
    require(Path::new("/proc/self/status").exists(), "measuring memory needs Linux")?;
    let (stop_sender, stop_receiver) = mpsc::channel::<()>();
    let sampler = thread::spawn(move || {
        let mut peak = read_resident_kib();
        while stop_receiver.recv_timeout(MEMORY_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            peak = peak.max(read_resident_kib());
        }
        peak.unwrap_or(0).div_ceil(1024)
    });
    let value = work()?;
    drop(stop_sender);
    Ok((value, sampler.join().map_err(|_| "the memory sampler panicked")?))
}

/// Fails unless `peak_mib` is below the memory limit of a store with default settings.
pub fn check_memory_limit(peak_mib: u64) -> Result<()> {
    require(
        peak_mib < MEMORY_LIMIT_MIB,
        &format!("peak memory is {peak_mib} MiB; the limit is {MEMORY_LIMIT_MIB} MiB"),
    )
}

/// Sums the allocated bytes under `path`. A file that is deleted concurrently counts as 0.
pub fn measure_disk_bytes(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| measure_disk_bytes(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.blocks() * 512),
    }
}

/// Waits until this process is nearly idle, so that one store's compactions do not slow the next.
pub fn wait_until_idle() -> Result<()> {
    let read_cpu_ticks = || -> Result<u64> {
        let stat = fs::read_to_string("/proc/self/stat")?;
        let after_name = stat.rsplit_once(')').ok_or("/proc/self/stat has no name")?.1;
        let user_and_system = after_name.split_whitespace().skip(11).take(2);
        user_and_system.map(|ticks| Ok(ticks.parse::<u64>()?)).sum()
    };
    let started = Instant::now();
    loop {
        let before = read_cpu_ticks()?;
        thread::sleep(IDLE_INTERVAL);
        if read_cpu_ticks()? - before <= 1 || started.elapsed() > IDLE_TIMEOUT {
            return Ok(());
        }
    }
}
