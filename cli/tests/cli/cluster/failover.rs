//! A fenced shard whose witness is a real etcd cluster of three members.

use applyonce_tests::{Engine, Etcd, wait_until};

use super::fencing::{FENCE, issue_token, read_shard, with_bearer_token};
use super::http_client::HttpClient;
use super::nodes::Cluster;
use crate::shell::Shell;

fn add_witness(cluster: &Cluster, node: u16, etcd: &Etcd, settings: &str) {
    let endpoints = etcd.list_endpoints();
    let witness = format!("[fence.etcd]\nendpoints = {endpoints:?}\nprefix = 'test'\n{settings}");
    cluster.edit_config(node, |text| format!("{text}\n{FENCE}{witness}"));
}

/// Returns the generation that `node` knows.
fn wait_for_host(cluster: &Cluster, node: u16, host: &str) -> u64 {
    let get_shard = || cluster.client(node).get("/v1/shards").expect_ok()["shards"][0].take();
    wait_until("the shard has the expected host", || get_shard()["host"] == host);
    get_shard()["generation"].as_u64().unwrap()
}

/// Returns the lease's epoch, and a client that presents the lease.
fn acquire_lease(shell: &Shell, cluster: &Cluster, node: u16) -> (u64, HttpClient) {
    let lease =
        shell.run(&format!("lease acquire c/n{node}/node.toml t/v3 seller --json")).parse_json();
    let epoch = lease["epoch"].as_u64().unwrap();
    let client =
        cluster.client(node).with_header("Lease-Shard: t/v3").with_header("Lease-Holder: seller");
    (epoch, client.with_header(&format!("Lease-Epoch: {epoch}")))
}

#[test]
fn another_member_takes_over_with_tls_credentials_and_an_etcd_member_down() {
    const SETTINGS: &str = "authority_file = '../../etcd-authority.pem'\n\
        certificate_file = '../../etcd-client.pem'\nkey_file = '../../etcd-client.key'\n\
        user = 'root'\npassword_file = '../../password'\nterm_seconds = 20\n";
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "");
    let mut etcd = Etcd::start_with_auth(&shell.path(""), "SECRET");
    (1..=2).for_each(|node| add_witness(&cluster, node, &etcd, SETTINGS));

    shell.write_file("password", "SECRET but wrong\n");
    cluster.spawn(1);
    wait_until("the log gives the cause", || {
        shell.contains_text("n1.log", "authentication failed")
    });
    assert!(!shell.contains_text("n1.log", "SECRET"));
    cluster.stop(1);

    shell.write_file("password", "SECRET\n");
    etcd.kill_member(0);
    cluster.spawn(1);
    let first = wait_for_host(&cluster, 1, "n1");
    cluster.start(2);
    cluster.wait_for_health(1);
    wait_for_host(&cluster, 2, "n1");
    assert_eq!(cluster.client(2).send("PUT ~/k1", "{}").expect_json(409)["host"], "n1");
    cluster.stop(1);
    assert!(wait_for_host(&cluster, 2, "n2") > first);
    for log in ["n1.log", "n2.log"] {
        let text = shell.read_file(log);
        assert!(!text.contains("SECRET") && !text.contains("could not be claimed"), "{text}");
    }

    let config = shell.read_file("c/n1/node.toml");
    for (from, to, cause) in [
        ("user = 'root'", "", "both `user` and `password_file`"),
        ("key_file = '../../etcd-client.key'", "", "both `certificate_file` and `key_file`"),
        ("authority_file = '../../etcd-authority.pem'", "", "needs `authority_file`"),
        ("../../etcd-authority.pem", "../../password", "contains no certificate"),
        ("../../etcd-client.key", "../../password", "etcd endpoint"),
        ("https://", "https://root:SECRET@", "cannot contain credentials"),
    ] {
        cluster.edit_config(1, |_| config.replace(from, to));
        assert!(!shell.run("serve c/n1/node.toml").expect_error(cause).stderr.contains("SECRET"));
    }
}

#[test]
fn a_deposed_hosts_write_ends_the_new_epoch_and_overwrites_nothing() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "write_quorum = 1");
    let etcd = Etcd::start(&shell.path(""), 3);
    (1..=2).for_each(|node| add_witness(&cluster, node, &etcd, "term_seconds = 60"));
    cluster.edit_config(1, |text| format!("clock_offset_ms = 20000\n{text}"));
    cluster.spawn(1);
    wait_for_host(&cluster, 1, "n1");
    cluster.start(2);
    cluster.wait_for_health(1);
    cluster.wait_for_peers(2, 1);
    cluster.stop(2);

    let (_, old_holder) = acquire_lease(&shell, &cluster, 1);
    old_holder.send("PUT ~/k-both", r#"{"v":"old"}"#).expect_ok();
    old_holder.send("PUT ~/k-late", r#"{"v":"old"}"#).expect_ok();
    cluster.stop(1);

    cluster.start(2);
    wait_for_host(&cluster, 2, "n2");
    let (epoch, holder) = acquire_lease(&shell, &cluster, 2);
    holder.send("PUT ~/k-both", r#"{"v":"new"}"#).expect_ok();
    let key = shell.run("key generate seller.key --json").parse_json()["key"].take();
    shell
        .run(&format!("key trust c/n2/node.toml seller {} --may-grant t", key.as_str().unwrap()))
        .expect_ok();
    let build_delegate = |epoch| {
        with_bearer_token(
            cluster.client(2),
            &issue_token(&shell, &format!("--scope t --epoch {epoch}")),
        )
    };
    let (delegate, next_delegate) = (build_delegate(epoch), build_delegate(epoch + 1));
    assert_eq!(read_shard(&delegate, "records/k-late").expect_ok()["record"]["state"], "absent");

    cluster.start(1);
    cluster.wait_for_equal_digests();
    read_shard(&delegate, "records/k-late").expect_error(409, "epoch_fence_violation");
    holder.send("PUT ~/k-late", "{}").expect_error(409, "lease_lost");
    for (path, expected) in [("records/k-late", "old"), ("records/k-both", "new")] {
        assert_eq!(read_shard(&next_delegate, path).expect_ok()["record"]["fields"]["v"], expected);
    }
}
