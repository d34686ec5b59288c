//! A change feed's position is refused after a restore or a re-seed of the store.

use applyonce_tests::{Engine, on_each_engine};

use super::http_client::HttpClient;
use super::nodes::Cluster;
use crate::shell::Shell;

on_each_engine!(
    a_position_from_before_a_restore_gets_410,
    a_position_from_before_a_reseed_gets_410
);

fn put_records(client: &HttpClient, prefix: &str, count: u32) {
    for index in 0..count {
        client.send(&format!("PUT ~/{prefix}{index}"), "{}").expect_ok();
    }
}

fn get_position(client: &HttpClient) -> u64 {
    client.get("~").expect_ok()["changes_from"].as_u64().unwrap()
}

/// Writes until the log has more entries than it had at `old_position`.
fn assert_only_new_positions_are_served(client: &HttpClient, old_position: u64) {
    let new_position = get_position(client);
    put_records(client, "after", 12);
    client.get(&format!("/v1/changes?from={old_position}")).expect_error(410, "needs_snapshot");
    let page = client.get(&format!("/v1/changes?from={new_position}")).expect_ok();
    assert_eq!(page["changes"].as_array().unwrap().len(), 12);
}

fn a_position_from_before_a_restore_gets_410(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 1, "");
    let client = cluster.client(1);
    put_records(&client, "saved", 3);
    shell.run("backup c/n1/node.toml n1.backup").expect_ok();
    put_records(&client, "lost", 5);
    let position = get_position(&client);
    cluster.delete_store(1);
    shell.run("restore c/n1/store n1.backup --without-markers").expect_ok();
    cluster.start(1);
    assert_only_new_positions_are_served(&client, position);
}

fn a_position_from_before_a_reseed_gets_410(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 2, "quorum_timeout_ms = 60000");
    let n2 = cluster.client(2);
    put_records(&cluster.client(1), "one", 3);
    put_records(&n2, "two", 3);
    let position = get_position(&n2);
    cluster.delete_store(2);
    cluster.start(2);
    assert_only_new_positions_are_served(&n2, position);

    let position = get_position(&n2);
    shell.run("resync c/n2/node.toml --from n1 --replace").expect_ok();
    cluster.wait_for_health(2);
    assert_only_new_positions_are_served(&n2, position);
}
