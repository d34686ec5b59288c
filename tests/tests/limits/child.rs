//! Runs the body of a test in a child process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use crate::write_fault::FaultInjector;

const DIRECTORY_VARIABLE: &str = "APPLYONCE_CHILD_DIRECTORY";

/// Runs `body` with an empty directory, after the shell command `setup`, such as a `ulimit`.
pub fn run_in_child(setup: &str, body: impl FnOnce(&Path)) {
    run_configured(setup, |_, _| (), |directory| body(&directory.join("data")));
}

/// Runs `body` with an empty directory, in a process whose I/O calls it can make fail.
pub fn run_with_faults(body: impl FnOnce(&Path, &FaultInjector)) {
    run_configured(
        "true",
        |command, directory| FaultInjector::new(directory).preload(command),
        |directory| body(&directory.join("data"), &FaultInjector::new(directory)),
    );
}

fn run_configured(
    setup: &str,
    configure: impl FnOnce(&mut Command, &Path),
    body: impl FnOnce(&Path),
) {
    if let Some(directory) = env::var_os(DIRECTORY_VARIABLE).map(PathBuf::from) {
        body(&directory);
        return fs::write(directory.join("completed"), "").unwrap();
    }
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("data")).unwrap();
    let test_name = thread::current().name().unwrap().to_owned();
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"{setup} && exec "$@""#), "sh"]);
    command.arg(env::current_exe().unwrap()).args(["--exact", &test_name, "--nocapture"]);
    command.env(DIRECTORY_VARIABLE, directory.path());
    configure(&mut command, directory.path());
    let output = command.output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "the child ended with {}", output.status);
    assert!(directory.path().join("completed").exists(), "the child did not run {test_name}");
}

/// A field of `/proc/self/status`, such as `VmHWM`, in bytes.
pub fn read_memory_bytes(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}
