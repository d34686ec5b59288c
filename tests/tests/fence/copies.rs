//! Detection of a store directory that has been replaced by an older copy.

use std::fs;
use std::path::Path;
use std::process::Command;

use applyonce::Store;
use applyonce_tests::{create_temp_directory, on_each_engine};

use super::*;

on_each_engine!(
    an_older_copy_closes_the_shard,
    a_restart_or_a_move_keeps_the_shard_open,
    a_copy_from_before_the_first_fence_closes_the_shard,
    the_original_directory_closes_the_shard_after_a_copy_has_run,
    an_empty_replacement_closes_the_shard,
    an_older_copy_reenables_no_reclaimed_lease_or_retired_key,
    a_rollback_of_the_machine_or_volume_reenables_no_lease_and_repeats_no_generation,
    a_restore_that_is_noted_while_the_fence_is_open_closes_the_shard,
);

/// Runs `action` on the fence of `directory/store`, and closes the store.
fn with_fence<T>(engine: Engine, directory: &Path, action: impl FnOnce(&Fence) -> T) -> T {
    let builder = engine.builder(&directory.join("store"));
    let store: Store = builder.node("a").clock(|| START.0).open().unwrap();
    let result = action(&Fence::builder(&store).shard(Shard::new(SHARD, "orders")).open().unwrap());
    store.close().unwrap();
    result
}

fn run_script(directory: &Path, script: &str) {
    let status = Command::new("sh").args(["-ec", script]).current_dir(directory).status().unwrap();
    assert!(status.success(), "{script}");
}

fn acquire_lease(fence: &Fence, key: &SigningKey) -> Lease {
    fence.keyring().trust("seller", &key.public_key(), &["orders"]).unwrap();
    fence.acquire(SHARD, "seller", HOUR).unwrap()
}

fn write_record(fence: &Fence, lease: &Lease) -> Result<(), Refusal> {
    extract_refusal(fence.write(lease, |tx| tx.delete("orders", "k"))).map(drop)
}

fn read_record(fence: &Fence, key: &SigningKey, epoch: Generation) -> Result<(), Refusal> {
    let claims = Claims::new("seller", "a", epoch, START, HOUR).allow_all(SHARD);
    let grant = extract_refusal(fence.verify(&key.sign(&claims).unwrap()))?;
    extract_refusal(fence.get(&Access::new(&grant, SHARD), b"k")).map(drop)
}

fn an_older_copy_closes_the_shard(engine: Engine) {
    for restore_script in [
        "rm -r store; cp -a copy store",
        "rm -r store; mv copy store",
        "rm -r store; tar xf copy.tar",
        "rm -r store/log store/engine-*; tar xf copy.tar",
        // As `rsync --inplace`: the directory and the files at its top keep their inodes.
        "rm -r store/log store/engine-*; cp -a copy/. store",
    ] {
        let scratch = create_temp_directory();
        let directory = scratch.path();
        let key = SigningKey::generate().unwrap();
        let lease = with_fence(engine, directory, |fence| acquire_lease(fence, &key));
        run_script(directory, "cp -a store copy; tar cf copy.tar store");
        with_fence(engine, directory, |fence| fence.transfer(&lease, "carrier", HOUR).unwrap());
        // Without the counter file, only the marker file can reveal the copy.
        run_script(directory, &format!("{restore_script}; rm store.fence-counter"));

        for _restart in 0..2 {
            with_fence(engine, directory, |fence| {
                let closed = Err(Refusal::ClosedAfterRestore);
                assert_eq!(write_record(fence, &lease), closed, "{restore_script}");
                fence.keyring().trust("seller", &key.public_key(), &["orders"]).unwrap();
                assert_eq!(read_record(fence, &key, lease.epoch), closed, "{restore_script}");
            });
        }
        with_fence(engine, directory, |fence| fence.reopen(SHARD, Generation(2)).unwrap());
        with_fence(engine, directory, |fence| {
            assert_eq!(write_record(fence, &lease), Err(Refusal::LeaseLost));
            assert_eq!(read_record(fence, &key, lease.epoch), Err(build_violation(1, 3)));
            assert_eq!(read_record(fence, &key, Generation(3)), Ok(()));
        });
    }
}

fn a_copy_from_before_the_first_fence_closes_the_shard(engine: Engine) {
    let scratch = create_temp_directory();
    let directory = scratch.path();
    engine.builder(&directory.join("store")).node("a").open().unwrap().close().unwrap();
    run_script(directory, "cp -a store copy");
    with_fence(engine, directory, |fence| fence.acquire(SHARD, "seller", HOUR).unwrap());
    run_script(directory, "rm -r store; mv copy store");
    let result = with_fence(engine, directory, |fence| fence.acquire(SHARD, "carrier", HOUR));
    assert_eq!(extract_refusal(result), Err(Refusal::ClosedAfterRestore));
}

fn the_original_directory_closes_the_shard_after_a_copy_has_run(engine: Engine) {
    let scratch = create_temp_directory();
    let directory = scratch.path();
    let lease =
        with_fence(engine, directory, |fence| fence.acquire(SHARD, "seller", HOUR).unwrap());
    run_script(directory, "mv store original; cp -a original store");
    with_fence(engine, directory, |fence| fence.reopen(SHARD, lease.epoch).unwrap());
    run_script(directory, "rm -r store; mv original store");
    let result = with_fence(engine, directory, |fence| write_record(fence, &lease));
    assert_eq!(result, Err(Refusal::ClosedAfterRestore));
}

fn an_empty_replacement_closes_the_shard(engine: Engine) {
    let scratch = create_temp_directory();
    let acquire = |fence: &Fence| extract_refusal(fence.acquire(SHARD, "seller", HOUR)).map(drop);
    assert_eq!(with_fence(engine, scratch.path(), acquire), Ok(()));
    run_script(scratch.path(), "rm -r store");
    assert_eq!(with_fence(engine, scratch.path(), acquire), Err(Refusal::ClosedAfterRestore));
    run_script(scratch.path(), "rm -r store store.fence-counter");
    assert_eq!(with_fence(engine, scratch.path(), acquire), Ok(()));
}

#[test]
fn no_counter_file_is_created_in_a_directory_that_all_users_share() {
    let scratch = create_temp_directory();
    run_script(scratch.path(), "mkdir -m 1777 shared");
    with_fence(Engine::Lmdb, &scratch.path().join("shared"), |_| {});
    assert_eq!(fs::read_dir(scratch.path().join("shared")).unwrap().count(), 1);
}

fn a_restart_or_a_move_keeps_the_shard_open(engine: Engine) {
    let scratch = create_temp_directory();
    let key = SigningKey::generate().unwrap();
    let lease = with_fence(engine, scratch.path(), |fence| acquire_lease(fence, &key));
    for (script, parent) in [
        ("cp -a store backup", ""),
        ("chmod -R g+r store", ""),
        ("mkdir moved; mv store moved", "moved"),
    ] {
        run_script(scratch.path(), script);
        with_fence(engine, &scratch.path().join(parent), |fence| {
            assert_eq!(write_record(fence, &lease), Ok(()), "{script}");
            assert_eq!(read_record(fence, &key, lease.epoch), Ok(()), "{script}");
        });
    }
}

/// The copy is taken and the change is made within one run, with no restart between them.
fn an_older_copy_reenables_no_reclaimed_lease_or_retired_key(engine: Engine) {
    let changes: [fn(&HostFixture, &Lease); 3] = [
        |host, lease| drop(host.fence.transfer(lease, "carrier", HOUR).unwrap()),
        |host, _| host.fence.begin_reclaim(SHARD).unwrap(),
        |host, _| host.fence.keyring().retire("seller", &host.key.public_key().id()).unwrap(),
    ];
    for change in changes {
        let mut host = HostFixture::new(engine);
        let lease = host.acquire_lease();
        let old_files = host.node.files();
        change(&host, &lease);

        host.node.close_store();
        run_script(host.node.path(), "rm -r log engine-*");
        for (path, bytes) in old_files {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        host.node.reopen();
        let fence = Fence::builder(&host.node).shard(Shard::new(SHARD, "orders")).open().unwrap();
        assert_eq!(write_record(&fence, &lease), Err(Refusal::ClosedAfterRestore));
        assert_eq!(read_record(&fence, &host.key, lease.epoch), Err(Refusal::UnknownKey));
    }
}

/// Runs the calling test's `body` in a process with its own mount namespace.
fn run_in_mount_namespace(body: impl FnOnce()) {
    const CHILD_VARIABLE: &str = "APPLYONCE_MOUNT_NAMESPACE_CHILD";
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return body();
    }
    let test_name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount"]).arg(std::env::current_exe().unwrap());
    let output = command.args(["--exact", &test_name]).env(CHILD_VARIABLE, "1").output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{output:?}");
}

fn a_rollback_of_the_machine_or_volume_reenables_no_lease_and_repeats_no_generation(
    engine: Engine,
) {
    const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
    run_in_mount_namespace(|| {
        for (start_script, end_script) in [
            (format!("echo 1 > id; mount --bind id {BOOT_ID}"), format!("umount {BOOT_ID}")),
            ("mount --bind store store".into(), "umount store".into()),
        ] {
            let scratch = create_temp_directory();
            let directory = scratch.path();
            let key = SigningKey::generate().unwrap();
            let deposed = with_fence(engine, directory, |fence| acquire_lease(fence, &key));
            // A disk snapshot has the counter file, and the marker's inode.
            run_script(directory, "mkdir disk; cp -a store* disk; ln -f store/fence-* disk/store");
            let lost = with_fence(engine, directory, |fence| {
                fence.transfer(&deposed, "carrier", HOUR).unwrap()
            });
            run_script(directory, &format!("rm -r store*; mv disk/* .; {start_script}"));

            let lease = with_fence(engine, directory, |fence| {
                assert_eq!(write_record(fence, &deposed), Err(Refusal::LeaseLost));
                let first = fence.status()[0].generation;
                assert!(first > lost.epoch, "generation {first} may have been issued before");
                for epoch in [deposed.epoch, lost.epoch] {
                    assert_eq!(
                        read_record(fence, &key, epoch),
                        Err(build_violation(epoch.0, first.0))
                    );
                }
                fence.acquire(SHARD, "carrier", HOUR).unwrap()
            });
            with_fence(engine, directory, |fence| {
                assert_eq!(write_record(fence, &lease), Ok(()));
                assert_eq!(read_record(fence, &key, lease.epoch), Ok(()));
            });
            run_script(directory, &end_script);
        }
    });
}

fn a_restore_that_is_noted_while_the_fence_is_open_closes_the_shard(engine: Engine) {
    let host = HostFixture::new(engine);
    let lease = host.acquire_lease();
    let grant = host.issue_grant(lease.epoch);
    assert_eq!(host.read_record(&grant), Ok(()));
    host.node.note_restore().unwrap();

    assert_eq!(write_record(&host.fence, &lease), Err(Refusal::ClosedAfterRestore));
    assert_eq!(host.read_record(&grant), Err(Refusal::ClosedAfterRestore));
    let renewed = extract_refusal(host.fence.renew(&lease, HOUR));
    assert_eq!(renewed, Err(Refusal::ClosedAfterRestore));

    let generation = host.fence.reopen(SHARD, Generation(7)).unwrap();
    assert_eq!(read_record(&host.fence, &host.key, generation), Err(Refusal::UnknownKey));
    let lease = acquire_lease(&host.fence, &host.key);
    assert_eq!(write_record(&host.fence, &lease), Ok(()));
    assert_eq!(read_record(&host.fence, &host.key, lease.epoch), Ok(()));
}
