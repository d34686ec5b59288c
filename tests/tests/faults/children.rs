//! Runs part of a test in a child process.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use crate::read_env;

const DIRECTORY_VARIABLE: &str = "APPLYONCE_CHILD_DIRECTORY";

/// Makes `command`, which runs this binary, run the calling test again in `directory`.
pub fn run_this_test<'a>(command: &'a mut Command, directory: &Path) -> &'a mut Command {
    let test = thread::current().name().expect("a test's thread has its name").to_owned();
    command.args(["--exact", &test, "--nocapture", "--quiet"]).env(DIRECTORY_VARIABLE, directory)
}

pub fn get_test_binary() -> PathBuf {
    env::current_exe().unwrap()
}

/// The working directory, if this process is such a child.
pub fn get_directory() -> Option<PathBuf> {
    read_env(DIRECTORY_VARIABLE)
}
