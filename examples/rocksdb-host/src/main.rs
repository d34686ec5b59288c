//! A host that keeps its own RocksDB, with its own column families and row format. applyonce
//! deduplicates and merges the transactions, and the host applies the resulting changes, each
//! exactly once. See docs/keeping-your-database.md.

mod database;

use std::time::{Duration, Instant};
use std::{env, io, thread};

use applyonce::changes::ChangeFeed;
use applyonce::{BoxError, Error, Receipts, Store, TableOptions, Transaction, fields};

use database::{Account, Database};

type Result<T = ()> = std::result::Result<T, BoxError>;

const USAGE: &str = "usage: applyonce-rocksdb-host import|run|compare STORE DATABASE";
const TABLE: &str = "accounts";
const CURSOR: &str = "rocksdb-host";
const CURSOR_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

fn main() -> Result {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [command, store, database] = arguments.as_slice() else { return Err(USAGE.into()) };
    let store = Store::builder(store).open()?;
    let database = Database::open(database)?;
    match command.as_str() {
        "import" => import_accounts(&store, &database),
        "run" => run_host(&store, &database),
        "compare" => compare_accounts(&store, &database),
        _ => Err(USAGE.into()),
    }
}

/// Loads the host's existing rows into the store, and starts the feed after them.
fn import_accounts(store: &Store, database: &Database) -> Result {
    if database.load_position()?.is_some() {
        return Err("the database already follows a store".into());
    }
    let mut import = store.import(TABLE)?;
    for row in database.scan_accounts() {
        let (key, Account { balance, owner, .. }) = row?;
        // A host that stores a version with each row gives it here.
        let stamp = Transaction::new("import", 1).version(0);
        import.add(&stamp.put(TABLE, key, fields! { "balance": balance, "owner": owner }))?;
    }
    import.finish(&Receipts::default())?;
    store.set_table_options(TABLE, TableOptions::new().capture_changes())?;
    database.save_position(store.changes().table(TABLE).subscribe()?.position())?;
    database.sync_and_erase()
}

/// Applies the JSON transactions on standard input, while the database follows the store.
fn run_host(store: &Store, database: &Database) -> Result {
    let mut feed = open_feed(store, database)?;
    let receiving_store = store.clone();
    let receiver = thread::spawn(move || -> Result {
        for line in io::stdin().lines() {
            receiving_store.apply(Transaction::from_json(&line?)?)?;
        }
        Ok(())
    });
    let mut cursor_saved_at = Instant::now();
    loop {
        let has_input_ended = receiver.is_finished();
        match feed.recv_timeout(POLL_INTERVAL) {
            Ok(Some(changes)) => database.apply_changes(&changes)?,
            Ok(None) if has_input_ended => break,
            Ok(None) => {}
            Err(Error::ChangesUnavailable { .. }) => feed = copy_accounts(store, database)?,
            Err(error) => return Err(error.into()),
        }
        if cursor_saved_at.elapsed() >= CURSOR_INTERVAL {
            save_cursor(store, database)?;
            cursor_saved_at = Instant::now();
        }
    }
    save_cursor(store, database)?;
    receiver.join().map_err(|_| "the receiver panicked")?
}

/// Resumes at the position in the database, which is the only record of what it has applied.
fn open_feed(store: &Store, database: &Database) -> Result<ChangeFeed> {
    let Some(position) = database.load_position()? else { return copy_accounts(store, database) };
    match store.changes().table(TABLE).read_from(position) {
        Err(Error::ChangesUnavailable { .. }) => copy_accounts(store, database),
        feed => Ok(feed?),
    }
}

/// Starts over, as after a restore of the store. It fails unless `import` has enabled capture.
fn copy_accounts(store: &Store, database: &Database) -> Result<ChangeFeed> {
    let (view, feed) = store.changes().table(TABLE).subscribe_with_view()?;
    database.replace_accounts(view.scan(TABLE), feed.position())?;
    Ok(feed)
}

/// The cursor holds back retention, and certificates list it until it has passed their forget. So
/// it moves only past what is durable and erased.
fn save_cursor(store: &Store, database: &Database) -> Result {
    let position = database.load_position()?.ok_or("the database has no position")?;
    database.sync_and_erase()?;
    match store.save_change_cursor(CURSOR, position) {
        // The feed's next read fails too, which starts a new copy.
        Err(Error::ChangesUnavailable { .. }) => Ok(()),
        saved => Ok(saved?),
    }
}

/// Prints the keys on which the database and the store differ, and fails if there are any.
fn compare_accounts(store: &Store, database: &Database) -> Result {
    let view = store.view();
    let mut difference_count = 0;
    let mut report = |key: &[u8]| {
        println!("{}", key.escape_ascii());
        difference_count += 1;
    };
    for row in database.scan_accounts() {
        let (key, account) = row?;
        let record = view.get(TABLE, &key)?;
        let expected = Account::from_record(&record, 0);
        if !record.exists()
            || (account.balance, account.owner) != (expected.balance, expected.owner)
        {
            report(&key);
        }
    }
    for record in view.scan(TABLE) {
        let record = record?;
        if database.get_account(record.key())?.is_none() {
            report(record.key());
        }
    }
    if difference_count == 0 {
        Ok(())
    } else {
        Err(format!("{difference_count} keys differ").into())
    }
}
