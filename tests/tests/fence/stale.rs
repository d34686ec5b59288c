//! Stale reads: a token of an older epoch is served only if the log verifies its version vector.

use applyonce::Receipts;
use applyonce_fence::{Claim, OwnStore, Stale, Witness};
use applyonce_tests::on_each_engine;

use super::*;

on_each_engine!(
    no_older_epoch_is_served_by_default,
    an_epoch_that_another_host_ended_is_not_served_stale,
    a_stale_read_is_served_only_where_nothing_seen_was_overwritten,
    a_truncate_changes_every_key_and_can_itself_be_overwritten,
    a_stale_read_is_refused_after_an_import_bypasses_the_log
);

const SERVED_STALE: Result<Option<Stale>, Refusal> =
    Ok(Some(Stale { epoch: Generation(1), generation: Generation(2) }));

/// Writes four keys in epoch 1 and changes some in epoch 2. Returns a grant for epoch 1, and a
/// version vector that covers the first three writes.
fn overwrite_after_reclaim(host: &HostFixture) -> (Grant, Receipts) {
    let lease = host.acquire_lease();
    for key in ["kept", "x/deleted", "y/overwritten"] {
        host.put_record(&lease, key).unwrap();
    }
    let vector = host.node.view().receipts().unwrap();
    host.put_record(&lease, "z/unseen").unwrap();
    let next = host.reclaim_lease();
    for key in ["y/overwritten", "z/unseen", "z/new"] {
        host.put_record(&next, key).unwrap();
    }
    host.fence.write(&next, |tx| tx.delete("orders", "x/deleted")).unwrap();
    (host.issue_grant(lease.epoch), vector)
}

fn a_stale_read_is_served_only_where_nothing_seen_was_overwritten(engine: Engine) {
    let host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").max_stale_gap(1));
    let (grant, vector) = overwrite_after_reclaim(&host);
    let access = Access::new(&grant, SHARD).reconciling(&vector);
    let get = |key: &str| {
        extract_refusal(host.fence.get(&access, key.as_bytes())).map(|served| served.stale)
    };
    let scan = |prefix: &str| {
        extract_refusal(host.fence.scan(&access, prefix.as_bytes(), None))
            .map(|served| served.stale)
    };

    assert_eq!([get("kept"), get("z/unseen"), get("z/new"), scan("z/")], [SERVED_STALE; 4]);
    for refused in [get("y/overwritten"), get("x/deleted"), scan("x/"), scan("")] {
        assert_eq!(refused, Err(build_violation(1, 2)));
    }
    assert_eq!(
        host.read_record(&grant),
        Err(build_violation(1, 2)),
        "there is no stale read without a vector"
    );
    assert_eq!(extract_refusal(host.fence.feed(&access, None)).err(), Some(build_violation(1, 2)));
    host.reclaim_lease();
    assert_eq!(get("kept"), Err(build_violation(1, 3)), "the gap is past the bound");
}

fn a_truncate_changes_every_key_and_can_itself_be_overwritten(engine: Engine) {
    let host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").max_stale_gap(1));
    let lease = host.acquire_lease();
    host.fence.write(&lease, |tx| tx.truncate("orders")).unwrap();
    let grant = host.issue_grant(lease.epoch);
    let vector = host.node.view().receipts().unwrap();
    let access = Access::new(&grant, SHARD).reconciling(&vector);
    let get = |key: &[u8]| extract_refusal(host.fence.get(&access, key)).map(|served| served.stale);

    let next = host.reclaim_lease();
    host.put_record(&next, "new").unwrap();
    assert_eq!([get(b"new"), get(b"other")], [Err(build_violation(1, 2)), SERVED_STALE]);
    host.fence.write(&next, |tx| tx.truncate("orders")).unwrap();
    assert_eq!(get(b"other"), Err(build_violation(1, 2)));
}

fn a_stale_read_is_refused_after_an_import_bypasses_the_log(engine: Engine) {
    let host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").max_stale_gap(1));
    let (grant, vector) = overwrite_after_reclaim(&host);
    let access = Access::new(&grant, SHARD).reconciling(&vector);
    let mut import = host.node.import("unlogged").unwrap();
    import
        .add(&applyonce::Transaction::new("b", 1).version(START.0 + 99).delete("orders", "kept"))
        .unwrap();
    import.finish(&Receipts::default()).unwrap();
    assert_eq!(
        extract_refusal(host.fence.get(&access, b"kept")).err(),
        Some(build_violation(1, 2))
    );
}

/// Issues every other generation, as if another host had the ones in between.
struct SkippingWitness;

impl Witness for SkippingWitness {
    fn claim(&self, shard: &str, node: &str) -> Result<Claim, Error> {
        OwnStore.claim(shard, node)
    }

    fn next_generation(&self, _: &str, above: Generation) -> Result<Generation, Error> {
        above.next()?.next()
    }

    fn claim_interval(&self) -> Option<Duration> {
        None
    }
}

fn an_epoch_that_another_host_ended_is_not_served_stale(engine: Engine) {
    let mut host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").max_stale_gap(1));
    let shard = Shard::new(SHARD, "orders").max_stale_gap(2);
    host.fence = Fence::builder(&host.node).shard(shard).witness(SkippingWitness).open().unwrap();
    let lease = host.acquire_lease();
    host.put_record(&lease, "k").unwrap();
    let grant = host.issue_grant(lease.epoch);
    let vector = host.node.view().receipts().unwrap();
    let overwrite = applyonce::Transaction::new("b", 1).version(START.0 + 99).delete("orders", "k");
    host.node.apply(&overwrite).unwrap();
    host.reclaim_lease();
    let access = Access::new(&grant, SHARD).reconciling(&vector);
    assert_eq!(extract_refusal(host.fence.get(&access, b"k")).err(), Some(build_violation(2, 4)));
}

fn no_older_epoch_is_served_by_default(engine: Engine) {
    let host = HostFixture::new(engine);
    let (grant, vector) = overwrite_after_reclaim(&host);
    let access = Access::new(&grant, SHARD).reconciling(&vector);
    assert_eq!(
        extract_refusal(host.fence.get(&access, b"kept")).err(),
        Some(build_violation(1, 2))
    );
}
