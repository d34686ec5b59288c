//! Forgets starve neither a backup nor a re-seed.

use std::io::Read;
use std::thread;
use std::time::Duration;

use applyonce_tests::{Engine, wait_until};

use super::nodes::{Cluster, FORGET_BODY};
use super::proxy::MeshProxy;
use crate::shell::{CommandOutput, Shell};

/// Of 100 kB each: more than the buffers of the sockets and pipes on the way can hold.
const RECORD_COUNT: usize = 200;

/// The log lacks imported records, so peers get them by snapshot.
fn import_records(shell: &Shell) {
    let value = "x".repeat(100_000);
    let line = |index| {
        format!(r#"{{"table":"t","key":"k{index}","state":"live","fields":{{"v":"{value}"}}}}"#)
    };
    shell.write_file("records", Vec::from_iter((0..RECORD_COUNT).map(line)).join("\n"));
    shell
        .run("import c/n1/store records --node n1 --version 1 --received old=1 ENGINE")
        .expect_ok();
}

#[test]
fn a_slow_backup_and_a_forget_both_finish() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "purge_timeout_ms = 1000");
    import_records(&shell);
    cluster.start(1);
    let client = cluster.client(1);
    let mut command = shell.spawn("backup c/n1/node.toml - --label slow");
    let mut stdout = command.stdout.take().unwrap();
    let mut backup = vec![0; 1000];
    stdout.read_exact(&mut backup).unwrap();

    client.send("POST ~/k0/forget", FORGET_BODY);
    client.get("~/k0").expect_error(404, "forgotten");
    stdout.read_to_end(&mut backup).unwrap();
    CommandOutput::from(command).expect_ok();
    wait_until("the forget completes", || client.get("~/k0/forget").status == 200);
    assert!(shell.run("certificate c/n1/node.toml t k0").expect_ok().contains("slow"));

    shell.write_file("slow.backup", backup);
    shell.run("markers c/n1/node.toml markers").expect_ok();
    shell.run("restore restored slow.backup --markers markers").expect_ok();
    assert_eq!(
        shell.run("digest restored").expect_ok(),
        shell.run("digest c/n1/node.toml").expect_ok()
    );
}

#[test]
fn a_slow_reseed_finishes_while_forgets_continue() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "barrier_timeout_ms = 300\npurge_timeout_ms = 300");
    let proxy = MeshProxy::install(&cluster, 2);
    import_records(&shell);
    cluster.start_all(2);
    cluster.wait_for_equal_digests();

    cluster.delete_store(2);
    proxy.throttle(4 << 20);
    cluster.spawn(2);
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    let mut forget_count = 0;
    wait_until("n2 has caught up", || {
        n1.send(&format!("POST ~/k{forget_count}/forget"), FORGET_BODY);
        forget_count += 1;
        thread::sleep(Duration::from_millis(500));
        n2.get("/health").status == 200 && n2.get(&format!("~/k{}", RECORD_COUNT - 1)).status == 200
    });
    assert!(forget_count > 1, "the forgets did not overlap the transfer");
    for index in 0..forget_count {
        wait_until("the forget completes", || n1.get(&format!("~/k{index}/forget")).status == 200);
        n2.get(&format!("~/k{index}")).expect_error(404, "forgotten");
    }
    cluster.wait_for_equal_digests();
}

#[test]
fn a_killed_export_leaves_no_file() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    cluster.client(1).send("PUT ~/k", &format!(r#"{{"v":"{}"}}"#, "x".repeat(10_000))).expect_ok();
    std::fs::create_dir(shell.path("out")).unwrap();

    // SIGXFSZ kills the command once it has written 4 KiB.
    let script = r#"ulimit -c 0; ulimit -f 8; exec "$0" backup c/n1/node.toml out/backup"#;
    let mut command = std::process::Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_applyonce")]).current_dir(shell.path(""));
    assert_eq!(command.status().unwrap().code(), None);
    assert_eq!(std::fs::read_dir(shell.path("out")).unwrap().count(), 0);
}
