//! A store that the command may not write: another user's for root, else a write-protected one.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use applyonce_tests::{Engine, on_each_engine};
use rustix::process::geteuid;

use crate::shell::{FORGET_OPTIONS, Shell, build_puts};

const NOBODY: u32 = 65534;

on_each_engine!(a_protected_store_is_read_and_backed_up_but_never_changed);

fn set_protected(shell: &Shell, name: &str, is_protected: bool) {
    for path in shell.list_tree(name) {
        if geteuid().is_root() {
            chown(path, Some(if is_protected { NOBODY } else { 0 }), None).unwrap();
        } else {
            let mode = if is_protected { 0o500 } else { 0o700 };
            fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        }
    }
}

fn a_protected_store_is_read_and_backed_up_but_never_changed(engine: Engine) {
    let shell = &Shell::new(engine);
    shell.run("cluster init c --nodes 1 ENGINE").expect_ok();
    shell.run_with_stdin(&build_puts([1, 2]), "apply c/n1/store --node n1 ENGINE").expect_ok();
    shell.run("snapshot create c/n1/store snapshot").expect_ok();
    let run = |command: &str| shell.run(&command.replace('@', "c/n1/store"));
    let reads =
        ["dump @", "log @", "get @ t k1", "history @ t k1", "digest @", "verify @", "forgets @"];
    let expected = reads.map(|command| run(command).expect_ok());
    set_protected(shell, "c/n1", true);
    let read_tree = || {
        let read = |path| (fs::metadata(&path).unwrap().uid(), fs::read(&path).ok(), path);
        Vec::from_iter(shell.list_tree("c/n1").into_iter().map(read))
    };
    let tree_before = read_tree();

    for command in [
        &format!("forget @ t k1 {FORGET_OPTIONS}"),
        "put @ t k {}",
        "delete @ t k1",
        "compact @",
        "retention @ --bytes 0",
        "cursor set @ reader 1",
        "horizon @ --advance 1",
        "snapshot install @ snapshot",
        "serve c/n1/node.toml",
    ] {
        let stderr = run(command).expect_error("read-only").stderr;
        assert!(stderr.contains("c/n1/store"), "{command}: {stderr}");
    }
    assert_eq!(reads.map(|command| run(command).expect_ok()), expected);
    assert!(run("status @").expect_ok().contains("read only"));
    run("markers @ markers").expect_ok();
    assert!(read_tree() == tree_before, "a command changed the node's directory");
    set_protected(shell, "c/n1", false);

    set_protected(shell, "c/n1/store", true);
    let mut tree_before = read_tree();
    run("backup @ backup --label while-protected").expect_ok();
    let mut tree_after = read_tree();
    let copies_file = tree_after.extract_if(.., |(_, _, path)| path.ends_with("store.copies"));
    let owners = Vec::from_iter(copies_file.map(|(owner, ..)| owner));
    assert_eq!(owners, [fs::metadata(shell.path("c/n1/store")).unwrap().uid()]);
    tree_before.sort();
    tree_after.sort();
    assert!(tree_after == tree_before, "the backup changed the node's other files");
    set_protected(shell, "c/n1", false);

    shell.run("restore restored backup --markers markers").expect_ok();
    assert_eq!(shell.run("dump restored").expect_ok(), expected[0]);
    run(&format!("forget @ t k1 {FORGET_OPTIONS}")).expect_ok();
    assert!(run("certificate @ t k1").expect_ok().contains("while-protected"));
}

#[test]
fn root_leaves_another_users_files_usable() {
    assert!(geteuid().is_root(), "this test must run as root");
    let shell = Shell::new(Engine::Lmdb);
    shell.run("put s t k {}").expect_ok();
    shell.write_file("markers", "old");
    chown(shell.path("markers"), Some(NOBODY), Some(NOBODY)).unwrap();
    shell.run("markers s markers --force").expect_ok();
    assert_eq!(fs::metadata(shell.path("markers")).unwrap().uid(), NOBODY);

    // A re-seed has deleted the store, so only the membership file identifies the node's owner.
    shell.run("cluster init c --nodes 1").expect_ok();
    shell.write_file("c/n1/store.members", "");
    set_protected(&shell, "c/n1", true);
    shell.run("serve c/n1/node.toml").expect_error("belongs to another user");
    assert!(!shell.path("c/n1/store").exists());
}
