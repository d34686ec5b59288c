//! Leader failover and snapshot catch-up, in the example's cluster.

use std::sync::atomic::Ordering;

use applyonce_tests::{Engine, create_temp_directory, index, on_each_engine};
use futures_util::future::join_all;
use openraft::type_config::TypeConfigExt;

use crate::cluster::{Cluster, NODE_IDS};
use crate::command::{Reply, Request, TABLE, Types};

on_each_engine!(no_swap_is_lost_with_the_leader_which_rejoins_through_a_snapshot);

const CLIENTS: [&str; 4] = ["a", "b", "c", "d"];

/// Appends `item` to the list by compare-and-swap, exactly once.
async fn append_item(cluster: &Cluster, item: String) {
    let mut current_list: Option<String> = None;
    // A swap may be committed although its response was lost.
    while !current_list.as_ref().is_some_and(|list| list.contains(&item)) {
        let new_list = current_list.clone().unwrap_or_default() + &item;
        let request = Request::swap("list", current_list.as_deref(), &new_list);
        match cluster.write(request).await.unwrap().unwrap() {
            Reply::Done => return,
            Reply::Found(list) => current_list = list,
        }
    }
}

/// Each client appends `numbers`, concurrently with the others.
async fn append_concurrently(cluster: &Cluster, numbers: std::ops::Range<u32>) {
    join_all(CLIENTS.map(async |client| {
        for number in numbers.clone() {
            append_item(cluster, format!("({client}{number})")).await;
        }
    }))
    .await;
}

fn no_swap_is_lost_with_the_leader_which_rejoins_through_a_snapshot(engine: Engine) {
    let directory = create_temp_directory();
    Types::run(async {
        let create_builder = move |path: &_| index::install(engine.builder(path));
        let cluster = Cluster::bootstrap(directory.path(), create_builder).await.unwrap();
        cluster.write(Request::swap("u", None, "secret")).await.unwrap().unwrap();
        append_concurrently(&cluster, 0..5).await;

        let stop_leader = async {
            append_item(&cluster, "(x)".into()).await;
            let id = *cluster.wait_for_leader().await.unwrap().raft.node_id();
            cluster.stop_node(id).await.unwrap();
            id
        };
        let ((), stopped_id) = tokio::join!(append_concurrently(&cluster, 5..20), stop_leader);
        cluster.write(Request::forget("u", "request")).await.unwrap().unwrap();
        assert!(cluster.write(Request::swap("", None, "v")).await.unwrap().is_err());
        cluster.compact_logs().await.unwrap();

        cluster.start_node(stopped_id).await.unwrap();
        cluster.wait_until_applied().await.unwrap();
        assert!(
            cluster.get_node(stopped_id).unwrap().received_snapshot_count.load(Ordering::SeqCst)
                > 0
        );

        // No quorum is now possible without the node that installed the snapshot.
        let other = (stopped_id + 1) % 3;
        cluster.stop_node(other).await.unwrap();
        append_concurrently(&cluster, 20..25).await;
        cluster.start_node(other).await.unwrap();
        cluster.wait_until_applied().await.unwrap();

        let list = cluster.read("list").await.unwrap().unwrap();
        let items: Vec<_> = list.trim_matches(['(', ')']).split(")(").collect();
        assert_eq!(items.len(), CLIENTS.len() * 25 + 1);
        for client in CLIENTS {
            let numbers = items.iter().filter_map(|item| item.strip_prefix(client));
            assert!(numbers.map(|number| number.parse::<u32>().unwrap()).eq(0..25), "{list}");
        }
        let digest = cluster.get_node(stopped_id).unwrap().store.view().digest().unwrap();
        for id in NODE_IDS {
            let store = cluster.get_node(id).unwrap().store;
            assert_eq!(store.view().digest().unwrap(), digest);
            assert!(store.view().forgotten_at(TABLE, "u").unwrap().is_some());
            index::assert_matches_records(&store);
            cluster.stop_node(id).await.unwrap();
        }
    });
}
