//! Writes from another host that arrive during an epoch.

use applyonce::{Clock, InstallMode, Store, SystemClock, Transaction, Versions};
use applyonce_tests::{Etcd, create_temp_directory, get_integer, on_each_engine};

use super::etcd::open_fence;
use super::*;

on_each_engine!(
    a_deposed_hosts_write_ends_the_new_epoch_and_overwrites_nothing,
    another_members_write_ends_the_epoch_across_a_crash_or_in_a_snapshot,
);

fn replicate(source: &Store, target: &Store) {
    for logged in source.read_missing(&target.view().receipts().unwrap()).unwrap() {
        target.apply(&logged.unwrap().transaction).unwrap();
    }
}

fn a_deposed_hosts_write_ends_the_new_epoch_and_overwrites_nothing(engine: Engine) {
    check_late_writes(engine, Versions::Clock);
}

#[test]
fn late_writes_overwrite_nothing_in_any_version_unit() {
    for unit in [Versions::Milliseconds, Versions::Nanoseconds, Versions::Sequence] {
        check_late_writes(Engine::Lmdb, unit);
    }
}

fn check_late_writes(engine: Engine, unit: Versions) {
    let directory = create_temp_directory();
    let etcd = Etcd::start(directory.path(), 3);
    let fast_clock = || SystemClock.now_micros() + HOUR.as_micros() as u64;
    let old_store =
        engine.open_with(move |builder| builder.node("a").versions(unit).clock(fast_clock));
    let new_store = engine.open_with(move |builder| builder.node("b").versions(unit));
    let put = |fence: &Fence, lease: &Lease, key: &str, value: i64| {
        extract_refusal(fence.write(lease, |tx| tx.put("orders", key, fields! { "v": value })))
            .map(drop)
    };

    let old_host = open_fence(&old_store, &etcd.list_endpoints(), 60);
    let old_lease =
        wait_until("the node hosts the shard", || old_host.acquire(SHARD, "seller", HOUR));
    put(&old_host, &old_lease, "late", 1).unwrap();
    put(&old_host, &old_lease, "both", 1).unwrap();
    drop(old_host);

    let host = open_fence(&new_store, &etcd.list_endpoints(), 60);
    let lease = wait_until("the node hosts the shard", || host.acquire(SHARD, "carrier", HOUR));
    put(&host, &lease, "both", 2).unwrap();
    let key = SigningKey::generate().unwrap();
    host.keyring().trust("seller", &key.public_key(), &["orders"]).unwrap();
    let issue_grant = |epoch| {
        let claims = Claims::new("seller", "b", epoch, new_store.now(), HOUR).allow_all(SHARD);
        host.verify(&key.sign(&claims).unwrap()).unwrap()
    };
    let read = |grant: &Grant, key: &str| {
        let served = extract_refusal(host.get(&Access::new(grant, SHARD), key.as_bytes()))?;
        Ok(get_integer(Ok(served.value), "v"))
    };
    let grant = issue_grant(lease.epoch);
    assert_eq!(read(&grant, "late"), Ok(None));
    let mut feed = host.feed(&Access::new(&grant, SHARD), None).unwrap();

    replicate(&old_store, &new_store);
    assert_eq!(get_integer(new_store.get("orders", "both"), "v"), Some(2));
    assert_eq!(put(&host, &lease, "late", 2), Err(Refusal::LeaseLost));
    assert_eq!(extract_refusal(feed.recv_timeout(Duration::ZERO)).err(), Some(Refusal::FenceMoved));
    assert_eq!(read(&grant, "late"), Err(build_violation(lease.epoch.0, lease.epoch.0 + 1)));

    let next_lease = host.acquire(SHARD, "carrier", HOUR).unwrap();
    let grant = issue_grant(next_lease.epoch);
    assert_eq!([read(&grant, "late"), read(&grant, "both")], [Ok(Some(1)), Ok(Some(2))]);
    // Duplicates end no epoch.
    for logged in old_store.read_log() {
        assert!(new_store.apply(&logged.unwrap().transaction).unwrap().is_duplicate());
    }
    put(&host, &next_lease, "next", 3).unwrap();
    replicate(&new_store, &old_store);
    assert_eq!(old_store.view().digest().unwrap(), new_store.view().digest().unwrap());
}

fn another_members_write_ends_the_epoch_across_a_crash_or_in_a_snapshot(engine: Engine) {
    let shard = Shard::new(SHARD, "orders").host("a");
    let mut host = HostFixture::with_shard(engine, shard.clone());
    let peer = engine.open_with(|builder| builder.node("b").clock(|| START.0));
    let lease = host.acquire_lease();
    host.put_record(&lease, "k").unwrap();
    peer.write(|tx| tx.delete("invoices", "k")).unwrap();
    peer.write(|tx| tx.forget("orders", "j", "subject", "consent withdrawn")).unwrap();
    replicate(&peer, &host.node);
    host.crash_with_shard(shard.clone());
    assert_eq!(host.read_record(&host.issue_grant(lease.epoch)), Ok(()));

    peer.write(|tx| tx.delete("orders", "k")).unwrap();
    replicate(&peer, &host.node);
    host.crash_with_shard(shard.clone());
    assert_eq!(host.read_record(&host.issue_grant(lease.epoch)), Err(build_violation(1, 2)));
    host.crash_with_shard(shard.clone());
    assert_eq!(host.read_record(&host.issue_grant(Generation(2))), Ok(()));

    peer.write(|tx| tx.put("orders", "k", fields! {})).unwrap();
    let mut snapshot = Vec::new();
    peer.snapshot("for a", &mut snapshot).unwrap();
    host.node.install(&*snapshot, InstallMode::default()).unwrap();
    assert_eq!(host.read_record(&host.issue_grant(Generation(2))), Err(build_violation(2, 3)));
    host.node.install(&*snapshot, InstallMode::default()).unwrap();
    host.crash_with_shard(shard);
    assert_eq!(host.read_record(&host.issue_grant(Generation(3))), Err(build_violation(3, 4)));

    for (table, expected) in [("invoices", Ok(())), ("orders", Err(build_violation(4, 5)))] {
        let mut import = host.node.import(table).unwrap();
        let transaction = Transaction::new("c~0123456789abcdef", 1).version(START.0 + 99);
        import.add(&transaction.delete(table, "i")).unwrap();
        import.finish(&Default::default()).unwrap();
        assert_eq!(host.read_record(&host.issue_grant(Generation(4))), expected);
    }
}

#[test]
fn a_host_writes_nothing_above_the_limit_that_its_successor_will_read() {
    let directory = create_temp_directory();
    let etcd = Etcd::start(directory.path(), 3);
    let old_store = Engine::Lmdb.open();
    let new_store = Engine::Lmdb.open();
    // A version from a wrong clock, which a local write to the key must outrank.
    let outlier = old_store.now().0 + HOUR.as_micros() as u64;
    old_store.apply(Transaction::new("c", 1).version(outlier).delete("orders", "k")).unwrap();
    let put = |fence: &Fence, value: i64| {
        let lease = wait_until("the node hosts the shard", || fence.acquire(SHARD, "seller", HOUR));
        let write = || fence.write(&lease, |tx| tx.put("orders", "k", fields! { "v": value }));
        wait_until("the write is admitted", write);
    };
    put(&open_fence(&old_store, &etcd.list_endpoints(), 20), 1);
    put(&open_fence(&new_store, &etcd.list_endpoints(), 20), 2);
    replicate(&old_store, &new_store);
    assert_eq!(get_integer(new_store.get("orders", "k"), "v"), Some(2));
}
