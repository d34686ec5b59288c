//! Three nodes on loopback: quorum writes compared with a three-member etcd, and catch-up compared
//! with local applies. `scripts/bench mesh` builds and installs what it runs.

mod catch_up;
mod etcd;
mod load;
mod nodes;

use std::time::Duration;

use applyonce_benches::cluster::Cluster;
use applyonce_benches::{Engine, Result, create_temp_directory};
use applyonce_tests::Etcd;

use crate::load::{Samples, Server};

const CLIENTS: [usize; 3] = [1, 16, 128];
/// Trials alternate between the servers, so that all are exposed to the same noise.
const ROUNDS: usize = 3;
const TRIAL_DURATION: Duration = Duration::from_millis(1500);

fn main() -> Result<()> {
    if !applyonce_benches::is_benchmark_run() {
        return Ok(());
    }
    let parts: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if parts.iter().any(|part| part != "writes" && part != "catch-up") {
        return Err("the parts are `writes` and `catch-up`".into());
    }
    let is_selected = |part: &str| parts.is_empty() || parts.iter().any(|name| name == part);
    let seed = applyonce_benches::announce_seed()?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        if is_selected("writes") {
            compare_writes(seed).await?;
        }
        if is_selected("catch-up") {
            catch_up::compare(seed).await?;
        }
        Ok(())
    })
}

async fn compare_writes(seed: u64) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let directory = create_temp_directory()?;
    let etcd = Etcd::start(directory.path(), 3);
    let mut clusters = Vec::new();
    for &engine in Engine::ALL {
        let mut cluster = Cluster::init(engine, 3)?;
        cluster.start(&[0, 1, 2]).await?;
        clusters.push(cluster);
    }

    println!("\nclients  server     writes/s    p50 ms    p99 ms  to etcd");
    for clients in CLIENTS {
        let mut etcd_samples = Samples::default();
        let mut cluster_samples = vec![Samples::default(); clusters.len()];
        for _ in 0..ROUNDS {
            etcd_samples.measure(etcd.connect(clients).await?, TRIAL_DURATION, &mut random).await?;
            for (cluster, samples) in clusters.iter().zip(&mut cluster_samples) {
                samples
                    .measure(cluster.connect(clients).await?, TRIAL_DURATION, &mut random)
                    .await?;
            }
        }
        println!("{clients:>7}  {:<9}{etcd_samples}", "etcd");
        for (engine, samples) in Engine::ALL.iter().zip(cluster_samples) {
            let ratio = samples.rate() / etcd_samples.rate();
            println!("{clients:>7}  {:<9}{samples}{ratio:>8.2}x", engine.name());
        }
    }
    for cluster in &clusters {
        cluster.wait_for_replication().await?;
        cluster.check_digests().await?;
    }
    Ok(())
}
