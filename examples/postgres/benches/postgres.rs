//! One backlog, drained by the follower and by each of PostgreSQL's own receivers.
//! docs/performance.md has the method.

#[path = "../tests/postgres/server.rs"]
mod server;

use std::fs;
use std::process::{Command, Stdio};
use std::time::Instant;

use applyonce::Store;
use applyonce_tests::{Engine, spawn_child, wait_until};

use crate::server::{Postgres, find_program, run_command};

const ROW_COUNT: u32 = 1_000_000;
const UPDATE_COUNT: u32 = 400_000;

/// The table fits in memory, no checkpoint interrupts, and the subscriber starts and reports promptly.
const SETTINGS: &str = "shared_buffers = 512MB\nmax_wal_size = 8GB\nautovacuum = off\n\
    wal_retrieve_retry_interval = 10ms\nwal_writer_delay = 100ms";
const TABLE: &str =
    "CREATE TABLE accounts (id int PRIMARY KEY, branch int, balance int, filler text)";
const SUM_QUERY: &str = "SELECT sum(balance) FROM accounts";

fn main() {
    let publisher = Postgres::start(SETTINGS);
    let subscriber = Postgres::start(SETTINGS);
    publisher.run_sql(&format!(
        "{TABLE}; CREATE PUBLICATION accounts FOR TABLE accounts;
         INSERT INTO accounts SELECT n, n % 10, 0, repeat('x', 84) FROM generate_series(1, {ROW_COUNT}) n"
    ));
    publisher.run_sql("VACUUM ANALYZE accounts");
    let stores = tempfile::tempdir().unwrap();
    let create_follower_command = |engine: &str| {
        let mut command = publisher.create_client_command(env!("CARGO_BIN_EXE_applyonce-postgres"));
        command
            .arg(stores.path().join(engine))
            .arg(publisher.get_connection_string())
            .stderr(Stdio::null());
        command.args(["--publication=accounts", "--once", "--engine", engine, "--slot", engine]);
        command
    };
    let create_recvlogical_command = |arguments: &str| {
        let mut command = publisher.create_client_command(find_program("pg_recvlogical"));
        command
            .args(["-Srecvlogical", "-d", &publisher.get_connection_string()])
            .args(arguments.split(' '));
        command
    };

    let source = format!("{} password={}", publisher.get_connection_string(), publisher.password);
    fs::write(
        subscriber.get_path("subscribe.sql"),
        format!("CREATE SUBSCRIPTION subscriber CONNECTION '{source}' PUBLICATION accounts"),
    )
    .unwrap();
    subscriber.run_transactions(&[
        TABLE,
        &format!(r"\i {}", subscriber.get_path("subscribe.sql").display()),
    ]);
    subscriber.wait_for("SELECT srsubstate = 'r' FROM pg_subscription_rel");
    subscriber.run_transactions(&[
        "ALTER SUBSCRIPTION subscriber DISABLE",
        "VACUUM ANALYZE",
        "CHECKPOINT",
    ]);
    for engine in Engine::ALL.iter().map(|engine| engine.name()) {
        run_command(&mut create_follower_command(engine));
    }
    run_command(&mut create_recvlogical_command("--create-slot -Ppgoutput"));

    let backlog = format!(
        "DO $$ DECLARE chosen int; BEGIN FOR n IN 1..{UPDATE_COUNT} LOOP
             chosen := 1 + floor(random() * {ROW_COUNT});
             UPDATE accounts SET balance = balance + n WHERE id = chosen; COMMIT;
         END LOOP; END $$"
    );
    let lsn_query = "SELECT pg_current_wal_flush_lsn()";
    let end_lsn = publisher.run_transactions(&[
        "SET synchronous_commit = off",
        &backlog,
        "CHECKPOINT",
        lsn_query,
    ]);
    let benchmark = Benchmark { publisher: &publisher, end_lsn };
    let expected_sum = publisher.run_sql(SUM_QUERY);

    println!(
        "{:<12}{:>9}{:>12}{:>14}{:>12}",
        "", "seconds", "a second", "receiver CPU", "sender CPU"
    );
    benchmark.measure_receiver("subscriber", || {
        let before = read_server_cpu_seconds(&subscriber);
        subscriber.run_sql("ALTER SUBSCRIPTION subscriber ENABLE");
        let subscriber = &subscriber;
        move || {
            subscriber.run_transactions(&["ALTER SUBSCRIPTION subscriber DISABLE", "CHECKPOINT"]);
            read_server_cpu_seconds(subscriber) - before
        }
    });
    assert_eq!(subscriber.run_sql(SUM_QUERY), expected_sum);
    for engine in Engine::ALL.iter().map(|engine| engine.name()) {
        benchmark.measure_receiver(engine, || spawn_receiver(create_follower_command(engine)));
        let store = Store::builder(stores.path().join(engine)).open_existing().unwrap();
        let records = store.view().records().map(Result::unwrap);
        let balances = records.map(|record| record.field("balance").unwrap().as_int().unwrap());
        assert_eq!(balances.sum::<i64>().to_string(), expected_sum);
    }
    let options = "--start -n -f/dev/null -oproto_version=1 -opublication_names=accounts";
    benchmark.measure_receiver("recvlogical", || {
        spawn_receiver(create_recvlogical_command(&format!("{options} -E{}", benchmark.end_lsn)))
    });
}

struct Benchmark<'a> {
    publisher: &'a Postgres,
    /// The LSN after the backlog.
    end_lsn: String,
}

impl Benchmark<'_> {
    /// Times a receiver until it has confirmed the backlog. `start` returns a function that stops
    /// the receiver and returns its CPU seconds.
    fn measure_receiver<Finish: FnOnce() -> f64>(
        &self,
        slot: &str,
        start: impl FnOnce() -> Finish,
    ) {
        let before = read_server_cpu_seconds(self.publisher);
        let started_at = Instant::now();
        let finish = start();
        self.publisher.run_sql(&format!(
            "SET statement_timeout = '10min'; DO $$ BEGIN
             WHILE confirmed_flush_lsn < '{}' FROM pg_replication_slots WHERE slot_name = '{slot}'
             LOOP PERFORM pg_sleep(0.01); END LOOP; END $$",
            self.end_lsn
        ));
        let seconds = started_at.elapsed().as_secs_f64();
        let receiver_cpu = finish();
        self.publisher.wait_for("SELECT count(*) = 0 FROM pg_stat_replication");
        let rate = f64::from(UPDATE_COUNT) / seconds;
        let sender_cpu = read_server_cpu_seconds(self.publisher) - before;
        println!("{slot:<12}{seconds:>9.2}{rate:>12.0}{receiver_cpu:>14.2}{sender_cpu:>12.2}");
    }
}

/// Starts a receiver that exits by itself.
fn spawn_receiver(mut command: Command) -> impl FnOnce() -> f64 {
    let mut process = spawn_child(&mut command);
    move || {
        let pid = process.id().to_string();
        let exited = wait_until("the receiver exits", || {
            read_process_stat(&pid).filter(|stat| stat[0] == "Z")
        });
        assert!(process.wait().unwrap().success());
        sum_cpu_seconds(&exited)
    }
}

/// The CPU time of all of a server's processes, including those that have exited.
fn read_server_cpu_seconds(server: &Postgres) -> f64 {
    let lock_file = fs::read_to_string(server.get_path("data/postmaster.pid")).unwrap();
    let postmaster = lock_file.lines().next().unwrap();
    // A child's time moves to the postmaster when it is reaped, so retry if that happens.
    wait_until("the CPU total is consistent", || {
        let before = sum_cpu_seconds(&read_process_stat(postmaster)?);
        let entries = fs::read_dir("/proc").unwrap().flatten();
        let stats = entries.filter_map(|entry| read_process_stat(entry.file_name().to_str()?));
        let children: f64 =
            stats.filter(|stat| stat[1] == postmaster).map(|stat| sum_cpu_seconds(&stat)).sum();
        (sum_cpu_seconds(&read_process_stat(postmaster)?) == before).then_some(before + children)
    })
}

/// The fields of a process's `stat` that follow its name: state, parent and so on.
fn read_process_stat(pid: &str) -> Option<Vec<String>> {
    let line = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(line.rsplit_once(") ")?.1.split(' ').map(Into::into).collect())
}

/// User and system time, including that of reaped children.
fn sum_cpu_seconds(stat: &[String]) -> f64 {
    stat[11..15].iter().map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
}
