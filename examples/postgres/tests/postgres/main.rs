//! The follower against real servers.

mod changes;
mod follower;
mod kills;
mod large_rows;
mod rejections;
mod retries;
mod rollbacks;
mod server;
mod settings;

use std::process::{Command, Stdio};

use applyonce_tests::{ChildGuard, spawn_child};
use follower::Follower;
use server::{Postgres, run_command};

/// Starts a server whose publication `everything` has the tables of `schema`, and any later ones.
/// `random_text(N)` returns N * 32 incompressible bytes, which are TOASTed from N = 100 on.
fn start_server(schema: &str) -> Postgres {
    // The follower must override DateStyle and TimeZone.
    let server = Postgres::start(
        "fsync = off\nshared_buffers = 32MB\nDateStyle = German\nTimeZone = 'Etc/GMT-9'",
    );
    server.run_sql(&format!(
        "CREATE FUNCTION random_text(count int) RETURNS text
             RETURN (SELECT string_agg(md5(random()::text), '') FROM generate_series(1, count));
         CREATE PUBLICATION everything FOR ALL TABLES;
         {schema}"
    ));
    server
}

/// Operations that the benchmark does not need.
impl Postgres {
    #[track_caller]
    fn require_version(&self, required: u32) {
        let version = self.run_sql("SHOW server_version_num").parse::<u32>().unwrap() / 10_000;
        assert!(
            version >= required,
            "this test requires PostgreSQL {required}, but found {version}; install micromamba and \
             run scripts/install-postgres, or set APPLYONCE_POSTGRES_BIN to its bin directory"
        );
    }

    /// Creates the superuser `reader`, whose session defaults are `settings`.
    fn create_reader(&self, settings: &[&str]) -> Follower<'_> {
        self.run_sql(&format!("CREATE ROLE reader LOGIN SUPERUSER PASSWORD '{}'", self.password));
        for setting in settings {
            self.run_sql(&format!("ALTER ROLE reader SET {setting}"));
        }
        let mut follower = Follower::new(self);
        follower.connection += " user=reader";
        follower
    }

    /// Opens a transaction that blocks slot creation until [`Self::unblock_slot_creation`].
    fn block_slot_creation(&self) -> ChildGuard {
        let mut psql = self.create_client_command(server::find_program("psql"));
        psql.args(["-Xc", "SELECT pg_current_xact_id(), pg_sleep(3600)"]);
        psql.arg(self.get_connection_string()).stdout(Stdio::null()).stderr(Stdio::null());
        let process = spawn_child(&mut psql);
        self.wait_for("SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
        process
    }

    fn is_slot_creation_blocked(&self) -> bool {
        let query = "SELECT count(*) = 1 FROM pg_stat_activity
            WHERE wait_event = 'transactionid' AND query_start < now() - interval '0.2 s'";
        self.run_sql(query) == "t"
    }

    fn unblock_slot_creation(&self) {
        self.run_sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'",
        );
    }

    /// Replaces `target` with a copy of `source` while the server is stopped.
    fn copy_while_stopped(&self, source: &str, target: &str) {
        self.run_pg_ctl("stop -mfast");
        run_command(Command::new("rm").arg("-rf").arg(self.get_path(target)));
        run_command(
            Command::new("cp").arg("-a").args([source, target].map(|name| self.get_path(name))),
        );
        self.run_pg_ctl("start");
    }
}
