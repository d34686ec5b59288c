//! Local writes through the write queue, beside the same writes on the calling thread.

use std::time::{Duration, Instant};

use applyonce::{Draft, Store, key};
use applyonce_benches::BATCH_SIZE;
use applyonce_tests::block_on;
use criterion::Criterion;
use futures_util::{StreamExt, stream};

use crate::run_group;
use crate::typed_rows::{Fixture, TABLE};

/// The writes that `async_write` has in flight, each of which waits for its sync.
const CONCURRENT_WRITES: usize = 64;

type WriteAll = fn(&Store, Vec<usize>);

fn count_login(number: usize) -> impl FnOnce(&mut Draft) -> applyonce::Result<()> + Send {
    move |draft| draft.add(TABLE, key::encode(number), "logins", 1)
}

fn write_concurrently(store: &Store, numbers: Vec<usize>) {
    let writes = stream::iter(numbers).map(|number| store.submit_write(count_login(number)));
    let results: Vec<_> = block_on(writes.buffered(CONCURRENT_WRITES).collect());
    assert!(results.iter().all(Result::is_ok));
}

fn pipeline_through_queue(store: &Store, numbers: Vec<usize>) {
    let submit = |number| store.submit_write(count_login(number));
    let pending = Vec::from_iter(numbers.into_iter().map(submit));
    assert!(pending.into_iter().all(|commit| commit.wait().is_ok()));
}

fn pipeline_inline(store: &Store, numbers: Vec<usize>) {
    let write = |number| store.write_unsynced(count_login(number));
    let unsynced = Vec::from_iter(numbers.into_iter().map(write));
    assert!(unsynced.into_iter().all(|commit| commit.wait().is_ok()));
}

fn time_writes(fixture: &mut Fixture, write_all: WriteAll) -> Duration {
    let numbers = fixture.choose_numbers();
    let started = Instant::now();
    write_all(&fixture.store, numbers);
    started.elapsed()
}

pub fn bench_writes(criterion: &mut Criterion) {
    for (name, write_all) in [
        ("async_write", write_concurrently as WriteAll),
        ("queued_pipeline", pipeline_through_queue),
        ("inline_pipeline", pipeline_inline),
    ] {
        let time_iteration = |fixture: &mut Fixture| time_writes(fixture, write_all);
        run_group(criterion, name, Fixture::create, |_| BATCH_SIZE, time_iteration);
    }
}
