//! A three-node cluster with compare-and-swap loses its leader, which rejoins through a snapshot.
//!
//!     cargo run -p applyonce-raft --example three_nodes

mod cluster;
mod command;
mod log;
mod network;

use std::sync::atomic::Ordering;

use applyonce::Store;

use cluster::{Cluster, NODE_IDS, Result};
use command::Request;

#[tokio::main]
async fn main() -> Result {
    let directory = tempfile::tempdir()?;
    let cluster = Cluster::bootstrap(directory.path(), |path| Store::builder(path)).await?;
    let swap = async |key, expected, new| -> Result {
        let reply = cluster.write(Request::swap(key, expected, new)).await??;
        println!("swap {key} from {expected:?} to {new:?}: {reply:?}");
        Ok(())
    };

    swap("lock", None, "ada").await?;
    swap("lock", None, "bob").await?;
    swap("u-17", None, "ada@example.org").await?;

    let stopped_id = *cluster.wait_for_leader().await?.raft.node_id();
    cluster.stop_node(stopped_id).await?;
    println!("node {stopped_id}, the leader, has stopped");
    println!("node {} is the new leader", cluster.wait_for_leader().await?.raft.node_id());

    swap("lock", Some("ada"), "bob").await?;
    cluster.write(Request::forget("u-17", "request-12")).await??;
    cluster.compact_logs().await?;
    println!("u-17 is forgotten, and the Raft logs are compacted");

    cluster.start_node(stopped_id).await?;
    cluster.wait_until_applied().await?;
    let received = cluster.get_node(stopped_id)?.received_snapshot_count.load(Ordering::SeqCst);
    println!("node {stopped_id} has rejoined; snapshots received: {received}");
    println!(
        "lock is {:?}, u-17 is {:?}",
        cluster.read("lock").await?,
        cluster.read("u-17").await?
    );

    for id in NODE_IDS {
        println!("digest of node {id}: {}", cluster.get_node(id)?.store.view().digest()?);
        cluster.stop_node(id).await?;
    }
    Ok(())
}
