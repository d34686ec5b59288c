//! `applyonce import --table --key` into a new store, from the command's start to its exit.

use std::io::Write;
use std::time::{Duration, Instant};

use applyonce_benches::{
    Engine, capture_stdout, create_cli_command, create_temp_directory, create_work_directory,
};
use criterion::Criterion;
use fastrand::Rng;
use tempfile::NamedTempFile;

use crate::run_group;

/// A file of `line_count` objects with random keys, as `mongoexport` writes them.
struct Export {
    file: NamedTempFile,
    line_count: usize,
    engine: Engine,
}

impl Export {
    fn create(engine: Engine, line_count: usize) -> Self {
        let mut rng = Rng::with_seed(1);
        let mut lines = Vec::new();
        for number in 0..line_count {
            let id = format!(r#"{{"$oid":"{:024x}"}}"#, rng.u128(..1 << 96));
            let email = format!("user-{number}@example.org");
            writeln!(
                lines,
                r#"{{"_id":{id},"email":"{email}","logins":{number},"tags":["a","b"]}}"#
            )
            .unwrap();
        }
        let mut file = NamedTempFile::new_in(create_work_directory().unwrap()).unwrap();
        file.write_all(&lines).unwrap();
        Self { file, line_count, engine }
    }

    fn time_import(&mut self) -> Duration {
        let directory = create_temp_directory().unwrap();
        let mut command = create_cli_command().unwrap();
        command.arg("import").args([directory.path(), self.file.path()]);
        command.args(["--table", "users", "--key", "_id", "--engine", self.engine.name()]);
        let started = Instant::now();
        let report = capture_stdout(&mut command).unwrap();
        let elapsed = started.elapsed();
        assert_eq!(report, format!("{} lines imported\n", self.line_count).as_bytes());
        elapsed
    }
}

pub fn bench_import(criterion: &mut Criterion) {
    // Only `scripts/bench`, which enables this feature, builds the command first.
    if cfg!(feature = "long-benchmarks") {
        run_group(criterion, "plain_import", Export::create, |size| size, Export::time_import);
    }
}
