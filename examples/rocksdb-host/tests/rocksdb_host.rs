//! The example as a process: its cut-over, and kills at arbitrary moments.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use ::rocksdb::{DB, IteratorMode, Options};
use applyonce::{Markers, Store, Transaction};
use applyonce_tests::{
    ChildGuard, Engine, create_temp_directory, on_each_engine, spawn_child, wait_until,
};
use fastrand::Rng;

on_each_engine!(
    each_change_is_applied_once_across_kills,
    a_forget_and_a_restore_reach_the_database
);

const ACCOUNT_COUNT: usize = 20;
const OPENING_BALANCE: i64 = 1000;
/// They share no substring, which compression would hide.
const FORGOTTEN_OWNER: &str = "Ada Lovelace";
const OTHER_OWNER: &str = "GRACE-HOPPER";
const KILL_COUNT: usize = 12;
const TRANSFERS_PER_RUN: usize = 150;
const FAMILIES: [&str; 2] = ["accounts", "meta"];

/// Each account's change count and balance.
type Accounts = BTreeMap<String, (u64, i64)>;

struct Host {
    store: PathBuf,
    database: PathBuf,
}

impl Host {
    /// Creates a database as it was before the cut-over, and imports it.
    fn create(engine: Engine, directory: &Path) -> Self {
        let host = Self { store: directory.join("store"), database: directory.join("database") };
        engine.builder(&host.store).open().unwrap().close().unwrap();
        let mut options = Options::default();
        options.create_if_missing(true);
        options.create_missing_column_families(true);
        let database = DB::open_cf(&options, &host.database, FAMILIES).unwrap();
        for index in 0..ACCOUNT_COUNT {
            let owner = if index == 0 { FORGOTTEN_OWNER } else { OTHER_OWNER };
            let row = [&[0; 8], &OPENING_BALANCE.to_be_bytes(), owner.as_bytes()].concat();
            database
                .put_cf(database.cf_handle("accounts").unwrap(), index.to_string(), row)
                .unwrap();
        }
        drop(database);
        assert!(!host.run("compare", &[]), "the store is still empty");
        assert!(!host.run("run", &[]), "it must not replace the rows before they are imported");
        assert!(host.run("import", &[]) && host.run("compare", &[]));
        host
    }

    fn spawn(&self, command: &str, input: &[Transaction]) -> ChildGuard {
        let mut process = Command::new(env!("CARGO_BIN_EXE_applyonce-rocksdb-host"));
        process.arg(command).args([&self.store, &self.database]);
        let mut child = spawn_child(process.stdin(Stdio::piped()).stdout(Stdio::null()));
        let mut lines = Vec::new();
        for transaction in input {
            transaction.write_json(&mut lines);
            lines.push(b'\n');
        }
        child.stdin.as_mut().unwrap().write_all(&lines).unwrap();
        child
    }

    fn run(&self, command: &str, input: &[Transaction]) -> bool {
        self.spawn(command, input).wait().unwrap().success()
    }

    /// It opens the database read-only, which fails if the host replaces a file meanwhile.
    fn read_accounts(&self) -> Result<Accounts, ::rocksdb::Error> {
        let database =
            DB::open_cf_for_read_only(&Options::default(), &self.database, FAMILIES, false)?;
        let rows =
            database.iterator_cf(database.cf_handle("accounts").unwrap(), IteratorMode::Start);
        rows.map(|row| {
            let (key, value) = row?;
            let change_count = u64::from_be_bytes(value[..8].try_into().unwrap());
            let balance = i64::from_be_bytes(value[8..16].try_into().unwrap());
            Ok((String::from_utf8(key.into()).unwrap(), (change_count, balance)))
        })
        .collect()
    }

    fn database_contains(&self, text: &str) -> bool {
        let files = fs::read_dir(&self.database).unwrap();
        let mut contents = files.map(|entry| fs::read(entry.unwrap().path()).unwrap());
        contents.any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    }
}

fn count_changes(accounts: &Accounts) -> u64 {
    accounts.values().map(|(change_count, _)| change_count).sum()
}

/// Transfers between two accounts, and the accounts after all of them.
fn generate_transfers(rng: &mut Rng, count: usize) -> (Vec<Transaction>, Accounts) {
    let mut accounts: Accounts =
        (0..ACCOUNT_COUNT).map(|index| (index.to_string(), (0, OPENING_BALANCE))).collect();
    let mut transfers = Vec::new();
    for log_key in 1..=count as u64 {
        let from = rng.usize(..ACCOUNT_COUNT);
        let to = (from + rng.usize(1..ACCOUNT_COUNT)) % ACCOUNT_COUNT;
        let amount = rng.i64(1..100);
        let mut transfer = Transaction::new("bank", log_key);
        for (index, amount) in [(from, -amount), (to, amount)] {
            transfer = transfer.add("accounts", index.to_string(), "balance", amount);
            let (change_count, balance) = accounts.get_mut(&index.to_string()).unwrap();
            *change_count += 1;
            *balance += amount;
        }
        transfers.push(transfer);
    }
    (transfers, accounts)
}

fn each_change_is_applied_once_across_kills(engine: Engine) {
    let directory = create_temp_directory();
    let host = Host::create(engine, directory.path());
    let mut rng = Rng::with_seed(1);
    let (transfers, expected) = generate_transfers(&mut rng, KILL_COUNT * TRANSFERS_PER_RUN);
    let mut applied_count = 0_u64;
    for run in 1..=KILL_COUNT {
        let end = run * TRANSFERS_PER_RUN;
        if run % 2 == 0 {
            // A backlog, so that the host is also killed while it is behind the store.
            let store = Store::builder(&host.store).open().unwrap();
            for result in store.apply_batch(&transfers[..end - TRANSFERS_PER_RUN / 2]) {
                result.unwrap();
            }
        }
        // The source sends again whatever the last run may have missed.
        let mut child =
            host.spawn("run", &transfers[(applied_count / 2).saturating_sub(20) as usize..end]);
        wait_until("the host has applied a change", || {
            host.read_accounts().is_ok_and(|accounts| count_changes(&accounts) > applied_count)
        });
        thread::sleep(Duration::from_micros(rng.u64(..1000)));
        child.kill().unwrap();
        assert_eq!(child.wait().unwrap().code(), None, "the host exited before SIGKILL");

        let accounts = host.read_accounts().unwrap();
        let total: i64 = accounts.values().map(|(_, balance)| balance).sum();
        assert_eq!(total, ACCOUNT_COUNT as i64 * OPENING_BALANCE, "half of a transfer is missing");
        applied_count = count_changes(&accounts);
        println!("killed with {} of {end} transfers applied", applied_count / 2);
    }
    assert!(host.run("run", &transfers));
    assert_eq!(host.read_accounts().unwrap(), expected);
    assert!(host.run("compare", &[]));
}

fn a_forget_and_a_restore_reach_the_database(engine: Engine) {
    let directory = create_temp_directory();
    let host = Host::create(engine, directory.path());
    assert!(host.database_contains(FORGOTTEN_OWNER));
    let forget = Transaction::new("officer", 1).forget("accounts", "0", "request-1", "gdpr_art17");
    assert!(host.run("run", &[forget]));
    assert!(!host.database_contains(FORGOTTEN_OWNER) && host.database_contains(OTHER_OWNER));

    let store = Store::builder(&host.store).open().unwrap();
    let certificate = store.view().certificate("accounts", "0").unwrap().unwrap();
    assert!(certificate.lagging_cursors.is_empty());
    let mut backup = Vec::new();
    store.backup("nightly", &mut backup).unwrap();
    store.close().unwrap();
    let at_backup = host.read_accounts().unwrap();
    assert!(host.run("run", &[Transaction::new("bank", 1).add("accounts", "lost", "balance", 5)]));

    fs::remove_dir_all(&host.store).unwrap();
    drop(Store::builder(&host.store).restore(backup.as_slice(), Markers::Waived).unwrap());
    assert!(!host.run("compare", &[]));
    assert!(host.run("run", &[]));
    assert_eq!(host.read_accounts().unwrap(), at_backup);
}
