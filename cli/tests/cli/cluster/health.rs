//! `/health` during engine errors and on a full disk.

use std::io::{self, Read};
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use applyonce_tests::{Engine, on_each_engine, wait_until};

use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

#[expect(dead_code, reason = "the limits suite uses the rest")]
#[path = "../../../../tests/tests/limits/write_fault.rs"]
mod write_fault;

use write_fault::{Fault, FaultInjector};

on_each_engine!(a_node_is_unhealthy_during_an_engine_error_and_then_recovers);

fn a_node_is_unhealthy_during_an_engine_error_and_then_recovers(engine: Engine) {
    let shell = &Shell::new(engine);
    let injector = FaultInjector::new(&shell.path("."));
    let mut cluster = Cluster::init(shell, 1, "");
    cluster.spawn_with(1, |command| injector.preload(command));
    cluster.wait_for_health(1);
    let client = cluster.client(1);
    injector.start_fault(match engine {
        Engine::Lmdb => Fault::LMDB_META_PAGE,
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => Fault {
            call: "write",
            path_part: "MANIFEST",
            errno: rustix::io::Errno::DQUOT.raw_os_error(),
        },
    });

    // The engine is written only once half of the write buffer is full.
    let body = format!(r#"{{"v":"{}"}}"#, "x".repeat(4 << 20));
    let mut acknowledged_count = 0;
    wait_until("a checkpoint fails", || {
        let status = client.send(&format!("PUT ~/k{acknowledged_count}"), &body).status;
        assert!(matches!(status, 200 | 503), "{status}");
        acknowledged_count += u32::from(status == 200);
        injector.get_hit_count() > 0
    });
    wait_until("the node is unhealthy", || client.get("/health").status == 503);
    assert!(client.get("/v1/status").expect_ok()["write_failure"].is_string());

    injector.stop_fault();
    cluster.wait_for_health(1);
    client.send("PUT ~/after", "{}").expect_ok();
    // Its purge needs a checkpoint.
    client.send("POST ~/after/forget", FORGET_BODY).expect_ok();
    cluster.stop(1);
    for key in [0, acknowledged_count - 1] {
        assert_eq!(shell.get_state("c/n1/store", &format!("k{key}")), "live");
    }
}

/// Runs the calling test again in a mount namespace, and there returns a 32 MiB tmpfs. In the
/// parent process it returns `None` once the child has passed.
fn enter_small_disk() -> Option<PathBuf> {
    const VARIABLE: &str = "APPLYONCE_SMALL_DISK";
    if let Some(mount_point) = env::var_os(VARIABLE) {
        return Some(mount_point.into());
    }
    let mount_point = tempfile::tempdir().unwrap();
    let script = r#"mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@""#;
    let output = Command::new("unshare")
        .args(["--map-root-user", "--mount", "sh", "-c", script])
        .args([mount_point.path(), &env::current_exe().unwrap()])
        .args(["--exact", thread::current().name().unwrap()])
        .env(VARIABLE, mount_point.path())
        .output()
        .expect("this test needs `unshare`");
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    None
}

#[test]
fn a_node_with_a_full_disk_is_unhealthy_until_space_is_freed() {
    let Some(disk) = enter_small_disk() else { return };
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "");
    cluster.edit_config(1, |text| text.replace("\"store\"", &format!("{:?}", disk.join("store"))));
    cluster.start(1);
    let client = cluster.client(1);
    let body = format!(r#"{{"v":"{}"}}"#, "x".repeat(100_000));
    client.send("PUT ~/early", &body).expect_ok();

    let mut filler = tempfile::tempfile_in(&disk).unwrap();
    io::copy(&mut io::repeat(1).take(1 << 30), &mut filler).unwrap_err();
    client.send("PUT ~/late", &body).expect_error(503, "outcome_unknown");
    wait_until("status gives the cause", || client.get("/v1/status").body.contains("disk is full"));
    client.get("/health").expect_error(503, "unavailable");
    client.get("~/early").expect_ok();
    drop(filler);
    cluster.wait_for_health(1);
    client.send("PUT ~/late", &body).expect_ok();
}
