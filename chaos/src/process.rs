//! Child processes that cannot outlive the campaign.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use applyonce_process::ChildGuard;
use rustix::process::{Pid, Signal, kill_process};

use crate::error::{Error, Result};

/// A process group that is killed even if this process receives SIGKILL.
///
/// Its leader reads a pipe from this process, and kills the group at end of file.
pub struct ProcessGroup {
    leader: ChildGuard,
}

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "read -r line; kill -KILL 0"]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self { leader: spawn_child(&mut command)? })
    }

    pub fn spawn(&self, command: &mut Command) -> Result<ChildGuard> {
        spawn_child(command.process_group(self.leader.id().cast_signed()))
    }
}

fn spawn_child(command: &mut Command) -> Result<ChildGuard> {
    let result = command.spawn();
    result.map(ChildGuard).map_err(Error::with_context(command.get_program().display()))
}

/// Returns the exit status of `child`, or `None` if it is still running.
pub fn get_exit_status(child: &mut Child) -> Result<Option<ExitStatus>> {
    let context = format!("cannot wait for process {}", child.id());
    child.try_wait().map_err(Error::with_context(context))
}

pub fn send_signal(child: &mut Child, signal: Signal) -> Result {
    // The PID of a reaped process may have been reused.
    if get_exit_status(child)?.is_some() {
        return Ok(());
    }
    let context = format!("cannot signal process {}", child.id());
    kill_process(Pid::from_child(child), signal).map_err(Error::with_context(context))
}

/// Runs `command` to completion and returns its standard output. `input` must fit in a pipe buffer.
pub fn run_command(command: &mut Command, input: &str) -> Result<Vec<u8>> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let program = command.get_program().display().to_string();
    let mut child = command.spawn().map_err(Error::with_context(&program))?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the command exits without reading `input`, its standard error has the reason.
        let _ = stdin.write_all(input.as_bytes());
    }
    let output = child.wait_with_output().map_err(Error::with_context(&program))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let mut words = vec![program];
    words.extend(command.get_args().map(|argument| argument.display().to_string()));
    Err(Error::Command {
        command: words.join(" "),
        stderr: String::from_utf8_lossy(&output.stderr).trim().into(),
    })
}
