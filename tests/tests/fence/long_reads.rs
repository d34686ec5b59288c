//! Scans, histories and feeds stay within their shard and their epoch.

use applyonce::Position;
use applyonce_tests::on_each_engine;

use super::*;

on_each_engine!(a_long_read_fails_when_its_epoch_ends, a_long_read_returns_only_its_shard);

fn a_long_read_fails_when_its_epoch_ends(engine: Engine) {
    let host = HostFixture::new(engine);
    let lease = host.acquire_lease();
    for key in ["a", "a", "b"] {
        host.put_record(&lease, key).unwrap();
    }
    let grant = host.issue_grant(lease.epoch);
    let access = Access::new(&grant, SHARD);
    let mut scan = host.fence.scan(&access, b"", None).unwrap().value;
    let mut history = host.fence.history(&access, b"a").unwrap().value;
    let mut feed = host.fence.feed(&access, None).unwrap();
    assert_eq!(scan.next().unwrap().unwrap().key(), b"a");
    history.next().unwrap().unwrap();

    host.put_record(&host.reclaim_lease(), "c").unwrap();
    assert_eq!(extract_refusal(scan.next().unwrap()).err(), Some(Refusal::FenceMoved));
    assert_eq!(extract_refusal(history.next().unwrap()), Err(Refusal::FenceMoved));
    let undelivered = feed.position();
    assert_eq!(extract_refusal(feed.recv_timeout(Duration::ZERO)), Err(Refusal::FenceMoved));
    assert_eq!(feed.position(), undelivered, "a new feed would miss the refused write");
    assert!(scan.next().is_none() && history.next().is_none());
}

fn a_long_read_returns_only_its_shard(engine: Engine) {
    let host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").prefix("v3/"));
    let lease = host.acquire_lease();
    let keys = ["v2/a", "v3/a", "v3/b", "v30"];
    host.fence
        .write(&lease, |tx| keys.iter().try_for_each(|key| tx.put("orders", key, fields! {})))
        .unwrap();
    host.node.write(|tx| tx.put("other", "v3/a", fields! {})).unwrap();
    let grant = host.issue_grant(lease.epoch);
    let access = Access::new(&grant, SHARD);

    let scan = |prefix: &[u8], after| -> Vec<_> {
        host.fence
            .scan(&access, prefix, after)
            .unwrap()
            .value
            .map(|record| record.unwrap().key().to_vec())
            .collect()
    };
    assert_eq!(scan(b"", None), [b"v3/a", b"v3/b"]);
    assert_eq!(scan(b"v", Some(b"v3/a")), [b"v3/b"]);
    assert!(scan(b"v2", None).is_empty());
    assert_eq!(
        extract_refusal(host.fence.history(&access, b"v2/a")).err(),
        Some(Refusal::OutsideShard)
    );

    let mut feed = host.fence.feed(&access, Some(Position(1))).unwrap();
    let logged = feed.recv_timeout(Duration::ZERO).unwrap().unwrap();
    assert!(logged.transaction.writes().map(|write| write.key).eq([b"v3/a", b"v3/b"]));
    assert_eq!(feed.recv_timeout(Duration::ZERO).unwrap(), None);
}
