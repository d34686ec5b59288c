//! Runs the binary in a temporary directory.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

use applyonce_tests::{ChildGuard, Engine, spawn_child};
use serde_json::Value;
use tempfile::TempDir;

pub const SAMPLE: &str = include_str!("../../samples/redelivered.jsonl");

pub const FORGET_OPTIONS: &str = "--requestor request-7 --basis gdpr_art17";

/// A temporary working directory, and the engine of the stores in it.
pub struct Shell {
    directory: TempDir,
    pub engine: Engine,
}

/// The exit code and output of a finished command.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Shell {
    pub fn new(engine: Engine) -> Self {
        Self { directory: tempfile::tempdir().unwrap(), engine }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Starts the binary with `command` split at spaces. `ENGINE` expands to the `--engine` option.
    pub fn spawn(&self, command: &str) -> ChildGuard {
        let arguments = command.replace("ENGINE", &format!("--engine {}", self.engine.name()));
        let mut command = Command::new(env!("CARGO_BIN_EXE_applyonce"));
        command
            .args(arguments.split(' '))
            .current_dir(&self.directory)
            .env("TMPDIR", self.directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        spawn_child(&mut command)
    }

    pub fn run(&self, command: &str) -> CommandOutput {
        self.run_with_stdin("", command)
    }

    pub fn run_with_stdin(&self, input: &str, command: &str) -> CommandOutput {
        let mut child = self.spawn(command);
        // A command that fails need not read all of its input.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        CommandOutput::from(child)
    }

    /// The name of an engine other than this shell's, if the build has two.
    pub fn get_other_engine(&self) -> &'static str {
        Engine::ALL.iter().find(|engine| **engine != self.engine).unwrap_or(&self.engine).name()
    }

    pub fn get_state(&self, store: &str, key: &str) -> Value {
        self.run(&format!("get {store} t {key}")).parse_json()["state"].take()
    }

    /// Whether any file at or under `name` contains `text`.
    pub fn contains_text(&self, name: impl AsRef<Path>, text: &str) -> bool {
        let path = self.directory.path().join(name);
        assert!(path.exists(), "{} is missing", path.display());
        has_text(&path, text)
    }

    /// `name`, and every file and directory under it.
    pub fn list_tree(&self, name: impl AsRef<Path>) -> Vec<PathBuf> {
        let path = self.directory.path().join(name);
        let entries = fs::read_dir(&path).into_iter().flatten();
        entries.flat_map(|entry| self.list_tree(entry.unwrap().path())).chain([path]).collect()
    }

    /// The log keys in the store's log, in order.
    pub fn list_log_keys(&self, store: &str) -> Vec<u64> {
        let log_key = |line| serde_json::from_str::<Value>(line).unwrap()["log_key"].as_u64();
        let log = self.run(&format!("log {store}")).expect_ok();
        log.lines().map(|line| log_key(line).unwrap()).collect()
    }

    /// Asserts that `apply` fails with `cause` at `line`, and commits the line before but not after.
    pub fn assert_refuses_line(&self, line: impl AsRef<[u8]>, cause: &str) {
        let logged_count = if self.path("s").exists() { self.list_log_keys("s").len() } else { 0 };
        let next = logged_count as u64 + 1;
        let before = build_puts([next]);
        let after = build_puts([next + 1]);
        self.write_file(
            "in.jsonl",
            [before.as_bytes(), line.as_ref(), b"\n", after.as_bytes()].concat(),
        );
        let stderr = self.run("apply s in.jsonl ENGINE").expect_error(cause).stderr;
        assert!(stderr.starts_with("error: in.jsonl: line 2: "), "{stderr}");
        assert!(!stderr.contains("SECRET"), "{stderr}");
        assert_eq!(self.list_log_keys("s"), Vec::from_iter(1..=next), "{cause}");
    }
}

impl From<ChildGuard> for CommandOutput {
    /// Closes the child's standard input, and waits until it exits.
    fn from(mut child: ChildGuard) -> Self {
        drop(child.stdin.take());
        let stderr = child.stderr.take();
        let stderr_reader = thread::spawn(|| read_pipe(stderr));
        let stdout = read_pipe(child.stdout.take());
        let stderr = stderr_reader.join().unwrap();
        Self { code: child.wait().unwrap().code(), stdout, stderr }
    }
}

/// A running node can delete a file at any time.
fn has_text(path: &Path, text: &str) -> bool {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flatten().any(|entry| has_text(&entry.path(), text));
    }
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => false,
        bytes => memchr::memmem::find(&bytes.unwrap(), text.as_bytes()).is_some(),
    }
}

/// `pipe` is `None` if the test has taken it.
fn read_pipe(pipe: Option<impl Read>) -> String {
    pipe.map(|pipe| io::read_to_string(pipe).unwrap()).unwrap_or_default()
}

impl CommandOutput {
    /// The output of a command that must have succeeded with an empty standard error.
    #[track_caller]
    pub fn expect_ok(self) -> String {
        assert_eq!((self.code, &*self.stderr), (Some(0), ""));
        self.stdout
    }

    #[track_caller]
    pub fn parse_json(self) -> Value {
        serde_json::from_str(&self.expect_ok()).unwrap()
    }

    #[track_caller]
    pub fn parse_json_lines(self) -> Vec<Value> {
        self.expect_ok().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The output of a command that must have succeeded with this warning.
    #[track_caller]
    pub fn expect_warning(self, warning: &str) -> String {
        assert!(
            self.code == Some(0) && self.stderr.contains(warning),
            "expected {warning}: {self:?}"
        );
        self.stdout
    }

    #[track_caller]
    pub fn expect_exit_code_2(self, cause: &str) {
        assert!(self.code == Some(2) && self.stderr.contains(cause), "expected {cause}: {self:?}");
    }

    #[track_caller]
    pub fn expect_error(self, cause: &str) -> Self {
        assert!(self.code == Some(1) && self.stderr.contains(cause), "expected {cause}: {self:?}");
        self
    }
}

/// A line for each log key N, which puts the record `kN`.
pub fn build_puts(log_keys: impl IntoIterator<Item = u64>) -> String {
    let line = |key| {
        let write = format!(r#"{{"op":"put","table":"t","key":"k{key}","fields":{{"n":{key}}}}}"#);
        format!("{{\"origin\":\"a\",\"log_key\":{key},\"writes\":[{write}]}}\n")
    };
    log_keys.into_iter().map(line).collect()
}

/// A line with these members and no write.
pub fn build_line_with_header(members: &str) -> String {
    format!(r#"{{"writes":[],{members}}}"#)
}

/// A line whose first write is valid, and whose second has these members.
pub fn build_line_with_write(members: &str) -> String {
    let valid_write = r#"{"op":"put","table":"t","key":"SECRET","fields":{"v":"SECRET"}}"#;
    format!(r#"{{"origin":"z","log_key":1,"writes":[{valid_write},{{{members}}}]}}"#)
}

/// As [`build_line_with_write`], with a table and key supplied.
pub fn build_line_with_op(op: &str, members: &str) -> String {
    build_line_with_write(&format!(r#""table":"t","key":"k"{members},"op":"{op}""#))
}

/// A line that puts this value.
pub fn build_line_with_value(value: &str) -> String {
    build_line_with_op("put", &format!(r#","fields":{{"v":{value}}}"#))
}
