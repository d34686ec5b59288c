//! Change capture: its cost for writes, and reading the feed.

use std::time::{Duration, Instant};

use applyonce::changes::{ChangeFeed, ChangePosition};
use applyonce::{Patch, Store, TableOptions, Transaction, fields};
use applyonce_benches::{BATCH_SIZE, Engine, configure_store, create_temp_directory};
use applyonce_tests::{apply_new, block_on};
use criterion::Criterion;
use fastrand::Rng;
use tempfile::TempDir;

use crate::{CACHE_BYTES, run_group};

const TABLE: &str = "users";

/// A store whose engine has `size` records, and as many changes if it captures them.
struct Fixture {
    store: Store,
    /// Declared after `store`, so that it is deleted after the store has closed.
    _directory: TempDir,
    size: usize,
    last_log_key: u64,
    rng: Rng,
    /// Where the next read begins; `None` for the oldest change.
    position: Option<ChangePosition>,
}

impl Fixture {
    fn create(engine: Engine, size: usize, captures_changes: bool) -> Self {
        let directory = create_temp_directory().unwrap();
        let options = TableOptions::new().set_capture_changes(captures_changes);
        let builder = configure_store(engine, directory.path(), CACHE_BYTES).table(TABLE, options);
        let store = builder.open().unwrap();
        let build_put = |number: usize| {
            let fields = fields! { "name": "x".repeat(200), "plan": "free", "logins": 0 };
            Transaction::new("a", number as u64 + 1).put(TABLE, format_key(number), fields)
        };
        apply_new(&store, &Vec::from_iter((0..size).map(build_put)));
        store.checkpoint().unwrap();
        let rng = Rng::with_seed(1);
        Self { store, _directory: directory, size, last_log_key: size as u64, rng, position: None }
    }

    /// Times one synced batch of replicated patches.
    fn time_patches(&mut self) -> Duration {
        let mut transactions = Vec::new();
        for _ in 0..BATCH_SIZE {
            self.last_log_key += 1;
            let patch = Patch::new().set("logins", self.last_log_key as i64);
            let key = format_key(self.rng.usize(..self.size));
            transactions.push(Transaction::new("a", self.last_log_key).patch(TABLE, key, patch));
        }
        let started = Instant::now();
        let outcomes = self.store.apply_batch(&transactions);
        let elapsed = started.elapsed();
        assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().is_applied()));
        elapsed
    }

    /// Times resuming the feed and reading `BATCH_SIZE` changes. It starts over at the end.
    fn time_read(&mut self, read: impl Fn(&mut ChangeFeed) -> usize) -> Duration {
        let changes = self.store.changes().table(TABLE);
        let end = changes.subscribe().unwrap().position();
        let started = Instant::now();
        let mut feed = match self.position {
            Some(position) if position < end => changes.read_from(position).unwrap(),
            _ => changes.read_retained().unwrap(),
        };
        let change_count: usize = (0..BATCH_SIZE).map(|_| read(&mut feed)).sum();
        let elapsed = started.elapsed();
        assert_eq!(change_count, BATCH_SIZE);
        self.position = Some(feed.position());
        elapsed
    }
}

fn format_key(number: usize) -> String {
    format!("{:016x}", (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

pub fn bench_writes(criterion: &mut Criterion) {
    for (name, captures_changes) in
        [("changes/patch", true), ("changes/patch_without_capture", false)]
    {
        let create = |engine, size| Fixture::create(engine, size, captures_changes);
        run_group(criterion, name, create, |_| BATCH_SIZE, Fixture::time_patches);
    }
}

pub fn bench_reads(criterion: &mut Criterion) {
    let create = |engine, size| Fixture::create(engine, size, true);
    run_group(
        criterion,
        "changes/read",
        create,
        |_| BATCH_SIZE,
        |fixture| fixture.time_read(|feed| feed.recv().unwrap().changes.len()),
    );
    run_group(
        criterion,
        "changes/read_async",
        create,
        |_| BATCH_SIZE,
        |fixture| fixture.time_read(|feed| block_on(feed.recv_async()).unwrap().changes.len()),
    );
}
