//! An empty node joins two that hold a backlog, which they had applied locally.

use std::time::{Duration, Instant};

use applyonce_benches::cluster::{Cluster, NodeLayout};
use applyonce_benches::{BATCH_SIZE, Engine, Puts, Result};

use crate::ROUNDS;

const BACKLOG: usize = 1_000_000;

pub async fn compare(seed: u64) -> Result<()> {
    let backlog = Puts { seed, records: BACKLOG }.build_stream(0..BACKLOG);
    let backlog = backlog.transactions();
    println!("\nengine     applied/s  caught up/s  to local");
    for &engine in Engine::ALL {
        let mut local = Vec::new();
        let mut remote = Vec::new();
        for _ in 0..ROUNDS {
            let mut cluster = Cluster::init(engine, 3)?;
            for layout in &cluster.layouts[..2] {
                local.push(apply_locally(engine, layout, &backlog)?);
            }
            cluster.start(&[0, 1]).await?;
            let start = Instant::now();
            cluster.start(&[2]).await?;
            cluster.wait_for_replication().await?;
            remote.push(start.elapsed());
            cluster.check_digests().await?;
        }
        let [local, remote] = [local, remote].map(|times| {
            (BACKLOG * times.len()) as f64 / times.iter().sum::<Duration>().as_secs_f64()
        });
        println!("{:<9}{local:>11.0}{remote:>13.0}{:>9.2}x", engine.name(), remote / local);
    }
    Ok(())
}

/// The time until the last transaction is synced, which is also what a peer acknowledges.
fn apply_locally(engine: Engine, node: &NodeLayout, backlog: &[&[u8]]) -> Result<Duration> {
    let store = applyonce_benches::configure_store(engine, &node.store, 256 << 20)
        .node(&node.name)
        .open()?;
    let start = Instant::now();
    for outcome in backlog.chunks(BATCH_SIZE).flat_map(|batch| store.apply_batch(batch)) {
        if !outcome?.is_applied() {
            return Err("a new transaction was reported as a duplicate".into());
        }
    }
    let elapsed = start.elapsed();
    store.close()?;
    Ok(elapsed)
}
