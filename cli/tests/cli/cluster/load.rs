//! A cluster with many origins, long commits or no pause in its writes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use applyonce_tests::{Engine, wait_until};

use super::http_client::{HttpClient, Response};
use super::nodes::Cluster;
use super::proxy::MeshProxy;
use crate::shell::Shell;

#[test]
fn an_idle_cluster_does_not_resend_its_receipts() {
    const IDLE_TIME: Duration = Duration::from_secs(3);
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 3, "");
    let proxy = MeshProxy::install(&cluster, 3);
    let line = |origin: &str, log_key| {
        format!("{{\"origin\":\"{origin}\",\"log_key\":{log_key},\"writes\":[]}}\n")
    };
    let origins = (0..10_000).map(|index| line(&format!("n1~{index:016x}"), 1));
    let sparse_keys = (1..=10_000).map(|index| line("sparse", 2 * index));
    shell.write_file("input", origins.chain(sparse_keys).collect::<String>());
    shell.run("apply c/n1/store input --node n1").expect_ok();
    cluster.start_all(3);
    cluster.client(1).send("PUT ~/k", "{}").expect_ok();

    // The first intervals may include catch-up traffic.
    wait_until("the cluster sends little while it is idle", || {
        let bytes_before = proxy.get_forwarded_bytes();
        let cpu_before = cluster.get_cpu_time(1);
        thread::sleep(IDLE_TIME);
        let sent_bytes = proxy.get_forwarded_bytes() - bytes_before;
        let cpu_share = (cluster.get_cpu_time(1) - cpu_before).div_duration_f64(IDLE_TIME);
        println!("idle: {sent_bytes} bytes, {:.1}% of a core on n1", 100.0 * cpu_share);
        sent_bytes < 100_000 && cpu_share < 0.1
    });
    cluster.client(2).send("PUT ~/k", "{}").expect_ok();
}

/// Fails if n1 seems unreachable to n2 before n1 has responded to `target`.
fn assert_reachable_during(cluster: &Cluster, target: &str, body: &str) {
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    thread::scope(|scope| {
        let request = scope.spawn(|| n1.send(target, body));
        while !request.is_finished() {
            let metrics = n2.get("/metrics").body;
            assert!(metrics.contains("peer_reachable{peer=\"n1\"} 1"), "during {target}");
            thread::sleep(Duration::from_millis(100));
        }
        request.join().unwrap().expect_ok();
    });
}

#[test]
fn a_long_commit_does_not_block_heartbeats() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "quorum_timeout_ms = 60000");
    let line = |index| {
        format!("{{\"table\":\"t\",\"key\":\"{index}\",\"state\":\"live\",\"fields\":{{}}}}\n")
    };
    shell.write_file("records", (0..200_000).map(line).collect::<String>());
    for node in 1..=2 {
        shell
            .run(&format!("import c/n{node}/store records --node n{node} --version 1"))
            .expect_ok();
    }
    cluster.start_all(2);
    let n2 = cluster.client(2);
    wait_until("the gauge is set", || {
        n2.get("/metrics").body.contains("peer_reachable{peer=\"n1\"} 1")
    });

    let truncate = r#"{"writes":[{"op":"truncate","table":"t"}]}"#;
    assert_reachable_during(&cluster, "POST /v1/transactions", truncate);
    n2.get("~/0").expect_error(404, "deleted");
    assert_reachable_during(
        &cluster,
        "PUT ~/large",
        &format!(r#"{{"v":"{}"}}"#, "x".repeat(60 << 20)),
    );
    n2.send("PUT ~/k", "{}").expect_ok();
}

fn write_until_stopped(client: &HttpClient, is_stopped: &AtomicBool) {
    while !is_stopped.load(Ordering::Relaxed) {
        let Response { status, body, .. } = client.send("PATCH ~/counter", r#"{"add":{"n":1}}"#);
        assert!(matches!(status, 200 | 202), "{body}");
    }
}

/// Sets its flag when dropped, so that a failed assertion also stops the writers.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn divergence_is_found_under_load_and_narrowed_to_its_keys() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 2, "digest_interval_ms = 500\nwrite_quorum = 1");
    for index in 0..50 {
        cluster.client(1).send(&format!("PUT ~/k{index}"), "{}").expect_ok();
    }
    cluster.wait_for_equal_digests();
    cluster.stop(2);
    let record = r#"{"table":"t","key":"imported","state":"live","fields":{}}"#;
    shell.run_with_stdin(record, "import c/n2/store --version 1").expect_ok();

    let is_stopped = AtomicBool::new(false);
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_stopped);
        scope.spawn(|| write_until_stopped(&n1, &is_stopped));
        cluster.start(2);
        scope.spawn(|| write_until_stopped(&n2, &is_stopped));
        let mut status = String::new();
        wait_until("status names the key", || {
            status = shell.run("status c/n1/node.toml").expect_ok();
            status.contains(r#""t" "imported""#)
        });
        assert!(status.contains("DIFFERS"), "{status}");
        assert!(!status.contains(r#""t" "counter""#) && !status.contains(r#""t" "k"#), "{status}");
    });
}
