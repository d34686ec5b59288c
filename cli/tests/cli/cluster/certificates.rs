//! Expiry, renewal and rotation of the members' certificates.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use applyonce_tests::{Engine, wait_until};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use serde_json::Value;

use super::nodes::Cluster;
use crate::shell::Shell;

const ALL_CONFIGS: &str = "c/n1/node.toml c/n2/node.toml c/n3/node.toml";
const DAY: Duration = Duration::from_hours(24);

fn get_tls_status(cluster: &Cluster, node: u16) -> Value {
    cluster.client(node).get("/v1/status").expect_ok()["tls"].take()
}

fn get_days_left(cluster: &Cluster, certificate: &str) -> i64 {
    let prefix = format!("applyonce_certificate_days_left{{certificate=\"{certificate}\"}} ");
    let metrics = cluster.client(1).get("/metrics").body;
    let value = metrics.lines().find_map(|line| line.strip_prefix(&prefix)).expect("the gauge");
    value.parse::<f64>().unwrap().round() as i64
}

/// Without expiry dates, as version 0.1 made it.
fn describe_authority() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "applyonce cluster authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params
}

/// Replaces a node's certificate, and keeps its key. Without `not_after` it is like version 0.1's.
fn issue_certificate(shell: &Shell, node: u16, authority: &KeyPair, not_after: Option<SystemTime>) {
    let mut params = CertificateParams::new([format!("n{node}")]).unwrap();
    params.not_after = not_after.map_or(params.not_after, Into::into);
    let key = KeyPair::from_pem(&shell.read_file(&format!("c/n{node}/node.key"))).unwrap();
    let certificate = params.signed_by(&key, &Issuer::new(describe_authority(), authority));
    shell.write_file("issued.pem", certificate.unwrap().pem());
    fs::rename(shell.path("issued.pem"), shell.path(&format!("c/n{node}/node.pem"))).unwrap();
}

fn load_authority_key(shell: &Shell) -> KeyPair {
    KeyPair::from_pem(&shell.read_file("c/authority.key")).unwrap()
}

#[test]
fn a_node_renews_an_expiring_certificate_or_else_warns() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 2, "");
    assert_eq!(get_days_left(&cluster, "member"), 1095);
    assert_eq!(get_days_left(&cluster, "authority"), 3650);
    let authority = load_authority_key(&shell);

    fs::rename(shell.path("c/authority.key"), shell.path("offline.key")).unwrap();
    issue_certificate(&shell, 1, &authority, Some(SystemTime::now() + 170 * DAY));
    wait_until("the node warns", || get_tls_status(&cluster, 1)["warnings"][0].is_string());
    assert_eq!(get_days_left(&cluster, "member"), 170);
    assert!(
        shell.run("status c/n1/node.toml").expect_ok().contains("member certificate expires at")
    );
    assert!(shell.contains_text("n1.log", "applyonce tls renew"));

    let old_key = shell.read_file("c/n1/node.key");
    shell.run("tls renew c/n1/node.toml").expect_error("authority.key");
    shell.run("tls renew c/n1/node.toml --authority-key offline.key").expect_ok();
    wait_until("the warning ends", || get_tls_status(&cluster, 1)["warnings"][0].is_null());
    assert_eq!(get_days_left(&cluster, "member"), 1095);
    assert_ne!(shell.read_file("c/n1/node.key"), old_key);

    issue_certificate(&shell, 1, &authority, Some(SystemTime::now() + 10 * DAY));
    wait_until("the node loads the certificate", || get_days_left(&cluster, "member") == 10);
    fs::rename(shell.path("offline.key"), shell.path("c/authority.key")).unwrap();
    wait_until("the node renews the certificate", || get_days_left(&cluster, "member") == 1095);

    // A node that was stopped until after the expiry renews as it starts.
    cluster.stop(2);
    cluster.wait_for_peers(1, 0);
    issue_certificate(&shell, 2, &authority, Some(SystemTime::now() - DAY));
    cluster.start(2);
    cluster.wait_for_peers(1, 1);
}

#[test]
fn a_node_keeps_its_certificate_when_the_new_files_are_unusable() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 2, "");
    issue_certificate(&shell, 1, &KeyPair::generate().unwrap(), None);
    wait_until("the node warns", || shell.contains_text("n1.log", "have not been loaded"));
    cluster.stop(2);
    cluster.wait_for_peers(1, 0);
    cluster.start(2);
    cluster.wait_for_peers(1, 1);

    // A renewal was killed between its two renames.
    cluster.stop(1);
    let old_certificate = shell.read_file("c/n1/node.pem");
    shell.run("tls renew c/n1/node.toml").expect_ok();
    fs::rename(shell.path("c/n1/node.pem"), shell.path("c/n1/node.pem.staged")).unwrap();
    shell.write_file("c/n1/node.pem", old_certificate);
    cluster.start(1);
    cluster.wait_for_peers(1, 1);
}

#[test]
fn the_authority_of_version_0_1_rotates_without_a_restart_or_a_missed_quorum() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 3, "write_quorum = 3\nquorum_timeout_ms = 30000");
    let old_authority = load_authority_key(&shell);
    let old_pem = describe_authority().self_signed(&old_authority).unwrap().pem();
    for node in 1..=3 {
        shell.write_file(&format!("c/n{node}/authority.pem"), &old_pem);
        issue_certificate(&shell, node, &old_authority, None);
        cluster.spawn(node);
    }
    (1..=3).for_each(|node| cluster.wait_for_health(node));
    assert!(get_tls_status(&cluster, 1)["certificate_expires_at"].as_str().unwrap() > "4000");
    shell.run("tls rotate-authority c/n1/node.toml c/n2/node.toml").expect_error("n3: this member");

    let client = cluster.client(1);
    let is_done = AtomicBool::new(false);
    let rotation = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                client.send("PUT ~/k", "{}").expect_ok();
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        let rotation = shell.run(&format!("tls rotate-authority {ALL_CONFIGS} --json"));
        is_done.store(true, Ordering::SeqCst);
        rotation
    });
    assert_eq!(rotation.parse_json()["remaining_steps"], 0);
    assert_eq!(get_days_left(&cluster, "authority"), 3650);
    assert!(!shell.contains_text("c", old_pem.trim()));

    // New connections use the new certificates, and refuse one from the old authority.
    cluster.stop(3);
    cluster.wait_for_peers(1, 1);
    issue_certificate(&shell, 3, &old_authority, None);
    let count_refusals = |cluster: &Cluster| {
        let metrics = cluster.client(1).get("/metrics").body;
        let prefix = "applyonce_mesh_connections_refused_total ";
        metrics.lines().find_map(|line| line.strip_prefix(prefix)?.parse::<u64>().ok())
    };
    let refusal_count = count_refusals(&cluster);
    cluster.spawn(3);
    wait_until("n1 refuses n3", || count_refusals(&cluster) > refusal_count);
    cluster.wait_for_peers(1, 1);
    shell.run("tls renew c/n3/node.toml").expect_ok();
    cluster.wait_for_peers(1, 2);
    cluster.client(1).send("PUT ~/k", "{}").expect_ok();
}

#[test]
fn each_step_of_a_rotation_connects_to_the_step_before() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "");
    let rotate = "tls rotate-authority c/n1/node.toml c/n2/node.toml";
    shell.run(rotate).expect_error("does not respond");
    let names = ["authority.pem", "node.pem", "node.key"].map(|name| format!("c/n2/{name}"));
    let swap_files = |texts: [String; 3]| {
        let previous = names.each_ref().map(|name| shell.read_file(name));
        names.iter().zip(texts).for_each(|(name, text)| shell.write_file(name, text));
        previous
    };
    for remaining_steps in [2, 1, 0] {
        let old_texts = names.each_ref().map(|name| shell.read_file(name));
        let report = shell.run(&format!("{rotate} --step --json")).parse_json();
        assert_eq!(report["remaining_steps"], remaining_steps);
        let new_texts = swap_files(old_texts);
        (1..=2).for_each(|node| cluster.spawn(node));
        (1..=2).for_each(|node| cluster.wait_for_peers(node, 1));
        (1..=2).for_each(|node| cluster.stop(node));
        swap_files(new_texts);
    }
}

#[test]
fn https_follows_a_rotation_without_the_old_key() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "https = {}");
    cluster.spawn(1);
    let old_pem = shell.read_file("c/n1/authority.pem");
    fs::remove_file(shell.path("c/authority.key")).unwrap();
    shell.run("tls rotate-authority c/n1/node.toml").expect_ok();
    assert!(!shell.contains_text("c", old_pem.trim()));
    shell.run("status c/n1/node.toml").expect_ok();
}

#[test]
fn a_renewal_keeps_the_permissions_of_the_files() {
    let shell = Shell::new(Engine::Lmdb);
    let _cluster = Cluster::init(&shell, 1, "");
    let modes = [("c/n1/node.pem", 0o644), ("c/n1/node.key", 0o640)];
    for (name, mode) in modes {
        fs::set_permissions(shell.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    shell.run("tls renew c/n1/node.toml").expect_ok();
    for (name, mode) in modes {
        let permissions = fs::metadata(shell.path(name)).unwrap().permissions();
        assert_eq!(permissions.mode() & 0o777, mode, "{name}");
    }
}
