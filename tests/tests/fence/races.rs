//! Concurrent reads, writes and reclaims. `APPLYONCE_FENCE_READS` sets the number of reads.

use std::sync::RwLock;
use std::sync::atomic::AtomicBool;
use std::thread;

use applyonce::Op;
use applyonce_tests::{get_integer, on_each_engine, read_transactions};

use super::*;

on_each_engine!(no_read_sees_a_later_epoch_and_no_deposed_holder_commits);

const MIN_RECLAIMS: u64 = 50;

fn no_read_sees_a_later_epoch_and_no_deposed_holder_commits(engine: Engine) {
    let min_read_count =
        std::env::var("APPLYONCE_FENCE_READS").map_or(100_000, |text| text.parse().unwrap());
    let host = HostFixture::new(engine);
    let issue = |lease: Lease| (host.issue_grant(lease.epoch), lease);
    let current = RwLock::new(issue(host.acquire_lease()));
    let [read_count, served_count, commit_count, ended_epoch] = [(); 4].map(|()| AtomicU64::new(0));
    let load_counter = |counter: &AtomicU64| counter.load(Ordering::SeqCst);
    let is_stopped = AtomicBool::new(false);
    let is_running = || {
        !is_stopped.load(Ordering::SeqCst)
            && (load_counter(&read_count) < min_read_count
                || load_counter(&ended_epoch) < MIN_RECLAIMS)
    };

    // Each worker keeps using its grant or lease after that has been superseded.
    let read = || {
        while is_running() {
            let (grant, Lease { epoch, .. }) = current.read().unwrap().clone();
            for _ in 0..300 {
                let had_epoch_ended = load_counter(&ended_epoch) >= epoch.0;
                if let Ok(found) =
                    extract_refusal(host.fence.get(&Access::new(&grant, SHARD), b"k"))
                {
                    let write_epoch = get_integer(Ok(found.value), "epoch").unwrap_or(0) as u64;
                    assert!(
                        write_epoch <= epoch.0 && !had_epoch_ended,
                        "epoch {epoch} read a write of {write_epoch}"
                    );
                    served_count.fetch_add(1, Ordering::SeqCst);
                }
                read_count.fetch_add(1, Ordering::SeqCst);
            }
        }
    };
    let write = || {
        while is_running() {
            let lease = current.read().unwrap().1.clone();
            for _ in 0..10 {
                let had_epoch_ended = load_counter(&ended_epoch) >= lease.epoch.0;
                if extract_refusal(host.put_record(&lease, "k")).is_ok() {
                    assert!(!had_epoch_ended, "epoch {} wrote after it had ended", lease.epoch);
                    commit_count.fetch_add(1, Ordering::SeqCst);
                }
            }
        }
    };
    thread::scope(|scope| {
        let workers =
            [scope.spawn(read), scope.spawn(read), scope.spawn(write), scope.spawn(write)];
        while workers.iter().all(|worker| !worker.is_finished()) {
            // Wait for a served read and a commit, so that every epoch has both.
            let served_before = load_counter(&served_count);
            let commits_before = load_counter(&commit_count);
            while (load_counter(&served_count) == served_before
                || load_counter(&commit_count) == commits_before)
                && workers.iter().all(|worker| !worker.is_finished())
            {
                thread::yield_now();
            }
            host.fence.begin_reclaim(SHARD).unwrap();
            ended_epoch.store(host.get_generation().0, Ordering::SeqCst);
            let next = issue(host.fence.finish_reclaim(SHARD, "carrier", HOUR).unwrap());
            *current.write().unwrap() = next;
        }
        // Stops the other workers if one has panicked.
        is_stopped.store(true, Ordering::SeqCst);
    });

    let get_epoch =
        |transaction: &applyonce::Transaction| match transaction.writes().next().unwrap().op {
            Op::Put { fields, .. } => fields.get("epoch").and_then(|epoch| epoch.as_int()),
            _ => None,
        };
    let epochs: Vec<_> = read_transactions(&host.node).iter().map(get_epoch).collect();
    assert!(epochs.is_sorted(), "a write was committed after one of a later epoch");
    assert_eq!(epochs.len() as u64, load_counter(&commit_count));
    println!(
        "{} of {} reads served, {} commits, {} epochs",
        load_counter(&served_count),
        load_counter(&read_count),
        epochs.len(),
        host.get_generation()
    );
}
