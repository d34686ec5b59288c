//! Fenced shards on the members of a mesh.

use std::time::Duration;

use applyonce_fence::{Error, Fence, Refusal, Shard};
use applyonce_tests::{Engine, assert_fails, on_each_engine};

use crate::cluster::{Cluster, ms};

on_each_engine!(a_host_that_is_rolled_back_while_it_runs_closes_its_shards);

fn a_host_that_is_rolled_back_while_it_runs_closes_its_shards(engine: Engine) {
    let mut cluster = Cluster::new(engine, 3);
    let snapshot = cluster.snapshot_machine("n1");
    cluster.run(ms(3000));
    cluster.roll_back_machine("n1", snapshot);
    // The state in the machine's memory snapshot.
    let fence = Fence::builder(cluster.store("n1")).shard(Shard::new("orders", "orders"));
    let fence = fence.open().unwrap();
    let lease = fence.acquire("orders", "seller", Duration::from_hours(1)).unwrap();

    cluster.run(ms(1000));
    let written = fence.write(&lease, |tx| tx.delete("orders", "k"));
    assert_fails!(written, Error::Refused(Refusal::ClosedAfterRestore));
}
