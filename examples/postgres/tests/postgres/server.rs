//! A real PostgreSQL server in a temporary directory, for the tests and the benchmark.
//! `scripts/install-postgres` installs it.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use applyonce_tests::{reserve_ports, wait_until};
use tempfile::TempDir;

/// PostgreSQL does not run as root.
const NOBODY_ID: u32 = 65534;

pub struct Postgres {
    directory: TempDir,
    pub address: SocketAddr,
    pub password: String,
    /// The database that clients connect to.
    pub database: &'static str,
}

impl Postgres {
    /// `settings` are lines of postgresql.conf.
    pub fn start(settings: &str) -> Self {
        let host = Ipv4Addr::LOCALHOST;
        let address = SocketAddr::from((host, reserve_ports(1)));
        let password = std::iter::repeat_with(fastrand::alphanumeric).take(24).collect();
        let directory = tempfile::tempdir().unwrap();
        let server = Self { directory, address, password, database: "postgres" };

        fs::write(server.get_path("password"), &server.password).unwrap();
        if is_root() {
            chown(server.get_path("password"), Some(NOBODY_ID), None).unwrap();
            chown(server.directory.path(), Some(NOBODY_ID), None).unwrap();
        }
        let arguments =
            "--no-sync --no-locale -EUTF8 -Upostgres -Ascram-sha-256 --pwfile=password data";
        run_command(server.create_owner_command("initdb").args(arguments.split(' ')));
        let settings = format!(
            "listen_addresses = '{host}'\nport = {}\nunix_socket_directories = ''\n\
             wal_level = logical\n{settings}\n",
            address.port()
        );
        fs::write(server.get_path("data/postgresql.auto.conf"), settings).unwrap();
        let access_rule = "host all all 127.0.0.0/8 scram-sha-256\n";
        fs::write(server.get_path("data/pg_hba.conf"), access_rule).unwrap();
        server.run_pg_ctl("start");
        server
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A command that runs as the owner of the data directory.
    fn create_owner_command(&self, program_name: &str) -> Command {
        let mut command = Command::new(find_program(program_name));
        command.current_dir(&self.directory);
        if is_root() {
            command.uid(NOBODY_ID).gid(NOBODY_ID);
        }
        command
    }

    /// Runs `pg_ctl` with space-separated `arguments`, and waits for it to complete.
    pub fn run_pg_ctl(&self, arguments: &str) {
        let mut pg_ctl = self.create_owner_command("pg_ctl");
        run_command(pg_ctl.args(["-Ddata", "-llog", "-t300"]).args(arguments.split(' ')));
    }

    /// A connection string without the password.
    pub fn get_connection_string(&self) -> String {
        let Self { address, database, .. } = self;
        format!("host={} port={} user=postgres dbname={database}", address.ip(), address.port())
    }

    /// A command whose only libpq environment variable is `PGPASSWORD`.
    pub fn create_client_command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(name);
            }
        }
        command.env("PGPASSWORD", &self.password).stdin(Stdio::null());
        command
    }

    /// Runs `statements` as one transaction, and returns their rows.
    #[track_caller]
    pub fn run_sql(&self, statements: &str) -> String {
        self.run_transactions(&[statements])
    }

    /// Runs `transactions` in order on one connection, and returns their rows.
    #[track_caller]
    pub fn run_transactions(&self, transactions: &[&str]) -> String {
        let mut psql = self.create_client_command(find_program("psql"));
        psql.env("PGCLIENTENCODING", "UTF8");
        psql.args(["-XqAt", "-vON_ERROR_STOP=1", &self.get_connection_string()]);
        for statements in transactions {
            psql.args(["-c", statements]);
        }
        run_command(&mut psql)
    }

    /// Waits until `query` returns true.
    #[track_caller]
    pub fn wait_for(&self, query: &str) {
        wait_until(query, || self.run_sql(query) == "t");
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let mut pg_ctl = self.create_owner_command("pg_ctl");
        let _ = pg_ctl.args(["-Ddata", "-mimmediate", "stop"]).output();
    }
}

fn is_root() -> bool {
    fs::metadata("/proc/self").unwrap().uid() == 0
}

/// Finds a PostgreSQL program in `APPLYONCE_POSTGRES_BIN`, the cache of `scripts/install-postgres`,
/// Debian's newest installation or the `PATH`, in that order.
pub fn find_program(name: &str) -> PathBuf {
    if let Some(directory) = env::var_os("APPLYONCE_POSTGRES_BIN") {
        return Path::new(&directory).join(name);
    }
    let cached = get_cache_directory().join("postgresql-18");
    if cached.join("ready").exists() {
        // It can be a link out of a directory that the server's user cannot enter.
        return cached.canonicalize().unwrap().join("bin").join(name);
    }
    let installations = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let directories = installations.map(|entry| entry.path().join("bin"));
    let newest = directories.filter(|directory| directory.join("initdb").exists()).max();
    newest.unwrap_or_default().join(name)
}

fn get_cache_directory() -> PathBuf {
    let read_path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(directory) = read_path("APPLYONCE_CACHE") {
        return directory;
    }
    let default_cache = read_path("HOME").unwrap_or_default().join(".cache");
    read_path("XDG_CACHE_HOME").unwrap_or(default_cache).join("applyonce")
}

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn run_command(command: &mut Command) -> String {
    let program = command.get_program().display().to_string();
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{program}: {error}; run scripts/install-postgres"));
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}
