//! `cluster init`, and the validation of config files.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use applyonce_tests::{Engine, wait_until};
use serde_json::json;

use super::nodes::Cluster;
use crate::shell::Shell;

#[test]
fn init_reports_its_nodes_keeps_secrets_private_and_overwrites_nothing() {
    let shell = Shell::new(Engine::Lmdb);
    let report = shell.run("cluster init c --nodes 2 --base-port 9100 --json").parse_json();
    let directory = fs::canonicalize(shell.path("c/n2")).unwrap();
    let (config, store) = (directory.join("node.toml"), directory.join("store"));
    let url = "http://127.0.0.1:9102";
    assert_eq!(
        report["nodes"][1],
        json!({"name": "n2", "config": config, "url": url, "store": store})
    );
    for secret in ["c/authority.key", "c/n1/token", "c/n2/node.key"] {
        assert_eq!(fs::metadata(shell.path(secret)).unwrap().permissions().mode() & 0o777, 0o600);
    }

    shell.run("cluster init c").expect_error("never overwritten");
    fs::remove_file(shell.path("c/authority.key")).unwrap();
    shell.run("cluster init c").expect_error("never overwritten");
    assert!(shell.contains_text("c/n1/token", report["token"].as_str().unwrap()));
    assert!(!shell.path("c/n3").exists() && !shell.path("c/authority.key").exists());
    shell.run("cluster init d --base-port 65531").expect_error("too high");
    shell.run("cluster init d --nodes 0").expect_exit_code_2("--nodes");
    assert!(!shell.path("d").exists());
}

#[test]
fn an_invalid_config_is_refused_before_anything_is_served() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::init(&shell, 1, "");
    let valid_config = shell.read_file("c/n1/node.toml");
    shell.write_file("c/n1/short", "abc\n");
    for (from, to, cause) in [
        ("http = \"127.0.0.1", "http = \"0.0.0.0", "needs TLS"),
        ("node =", "quorum = 2\nnode =", "line 2: not a node's config: unknown field `quorum`"),
        ("node =", "write_quorum = 0\nnode =", "nonzero"),
        ("n1 = \"127.0.0.1:", "n1 = \"", "host:port"),
        ("\"token\"", "\"short\"", "at least 16"),
        ("\"node.key\"", "\"token\"", "TLS files"),
    ] {
        cluster.edit_config(1, |_| valid_config.replace(from, to));
        shell.run("serve c/n1/node.toml").expect_error(cause);
    }
    assert!(!shell.path("c/n1/store").exists());
    let stderr = shell.run("status c/n1/token").expect_error("not a node's config").stderr;
    assert!(!stderr.contains(&cluster.token[..8]), "{stderr}");
}

#[test]
fn with_tls_only_tls_is_served_and_the_commands_check_the_name() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "https = {}");
    cluster.spawn(1);
    wait_until("the node serves", || {
        shell.run("status c/n1/node.toml").expect_ok().contains("is serving")
    });
    let mut response = Vec::new();
    let _ = cluster.client(1).start_request("GET /health", "").read_to_end(&mut response);
    assert!(!response.starts_with(b"HTTP"));
    cluster.edit_config(1, |text| text.replace("{}", r#"{ server_name = "n2" }"#));
    shell.run("status c/n1/node.toml").expect_error("certificate");
}

#[test]
fn the_clock_offset_moves_the_versions() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "clock_offset_ms = -86400000");
    let version = cluster.client(1).send("PUT ~/k", "{}").expect_ok()["version"].as_u64().unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert_eq!((now - version / 1_000_000) / 3600, 24);
}
