//! Typed rows: local writes and scans, each beside the same work with `fields!` and `field`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use applyonce::{Draft, Store, fields, key};
use applyonce_benches::{BATCH_SIZE, Engine, configure_store, create_temp_directory};
use criterion::Criterion;
use fastrand::Rng;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{CACHE_BYTES, run_group};

pub const TABLE: &str = "users";

#[derive(Serialize, Deserialize)]
struct User {
    email: String,
    name: String,
    logins: u64,
    score: f64,
}

impl User {
    fn new(number: usize) -> Self {
        let email = format!("user-{number}@example.org");
        Self { email, name: format!("User {number}"), logins: 1, score: number as f64 / 7.0 }
    }
}

/// A store whose engine has `size` users, under integer keys.
pub struct Fixture {
    pub store: Store,
    /// Declared after `store`, so that it is deleted after the store has closed.
    _directory: TempDir,
    size: usize,
    rng: Rng,
}

type Put = fn(&mut Draft, usize, &User) -> applyonce::Result<()>;

impl Fixture {
    pub fn create(engine: Engine, size: usize) -> Self {
        let directory = create_temp_directory().unwrap();
        let store = configure_store(engine, directory.path(), CACHE_BYTES).open().unwrap();
        let put_all = |draft: &mut Draft| {
            (0..size).try_for_each(|number| put_typed(draft, number, &User::new(number)))
        };
        store.write(put_all).unwrap();
        store.checkpoint().unwrap();
        Self { store, _directory: directory, size, rng: Rng::with_seed(1) }
    }

    /// Chooses the numbers of a batch of users.
    pub fn choose_numbers(&mut self) -> Vec<usize> {
        (0..BATCH_SIZE).map(|_| self.rng.usize(..self.size)).collect()
    }

    /// Times one synced transaction with a batch of puts.
    fn time_puts(&mut self, put: Put) -> Duration {
        let numbers = self.choose_numbers().into_iter();
        let users = Vec::from_iter(numbers.map(|number| (number, User::new(number))));
        let started = Instant::now();
        let put_all = |draft: &mut Draft| {
            users.iter().try_for_each(|(number, user)| put(draft, *number, user))
        };
        self.store.write(put_all).unwrap();
        started.elapsed()
    }

    /// Times `count_rows`, which scans the whole table.
    fn time_scan(&self, count_rows: fn(&Store) -> usize) -> Duration {
        let started = Instant::now();
        let row_count = count_rows(&self.store);
        let elapsed = started.elapsed();
        assert_eq!(row_count, self.size);
        elapsed
    }
}

fn put_typed(draft: &mut Draft, number: usize, user: &User) -> applyonce::Result<()> {
    draft.put_row(TABLE, key::encode(number), user)
}

fn put_untyped(draft: &mut Draft, number: usize, user: &User) -> applyonce::Result<()> {
    let User { email, name, logins, score } = user;
    let fields = fields! { "email": email, "name": name, "logins": *logins, "score": *score };
    draft.put(TABLE, key::encode(number), fields)
}

/// Returns the number of `rows`, which the optimizer must still build.
fn consume_rows<T>(rows: impl Iterator<Item = T>) -> usize {
    rows.inspect(|row| _ = black_box(row)).count()
}

fn scan_typed(store: &Store) -> usize {
    let rows = store.view().scan(TABLE).into_rows::<usize, User>();
    consume_rows(rows.map(Result::unwrap))
}

fn scan_untyped(store: &Store) -> usize {
    let read_user = |record: applyonce::Record| User {
        email: record.field("email").unwrap().as_str().unwrap().into(),
        name: record.field("name").unwrap().as_str().unwrap().into(),
        logins: record.field("logins").unwrap().as_int().unwrap() as u64,
        score: record.field("score").unwrap().as_f64().unwrap(),
    };
    consume_rows(store.view().scan(TABLE).map(|record| read_user(record.unwrap())))
}

pub fn bench_rows(criterion: &mut Criterion) {
    for (name, put) in [("typed_put", put_typed as Put), ("untyped_put", put_untyped)] {
        let time_puts = |fixture: &mut Fixture| fixture.time_puts(put);
        run_group(criterion, name, Fixture::create, |_| BATCH_SIZE, time_puts);
    }
    for (name, scan) in
        [("typed_scan", scan_typed as fn(&Store) -> _), ("untyped_scan", scan_untyped)]
    {
        run_group(criterion, name, Fixture::create, |size| size, |fixture| fixture.time_scan(scan));
    }
}
