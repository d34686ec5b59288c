//! Lease operations, and the generations that they issue.

use applyonce::{Markers, Transaction};
use applyonce_fence::Phase;
use applyonce_tests::{assert_fails, assert_no_change, create_temp_directory, on_each_engine};

use super::*;

on_each_engine!(
    every_change_of_holder_advances_the_generation_and_renewal_does_not,
    a_reclaim_in_progress_survives_a_crash,
    local_writes_cannot_bypass_the_fence,
    a_restored_shard_stays_closed_until_it_is_given_a_higher_generation,
);

fn every_change_of_holder_advances_the_generation_and_renewal_does_not(engine: Engine) {
    let host = HostFixture::new(engine);
    let first = host.acquire_lease();
    let conflict = extract_refusal(host.fence.acquire(SHARD, "carrier", HOUR));
    assert_eq!(conflict, Err(Refusal::LeaseHeld { holder: "seller".into() }));
    let renewed = host.fence.renew(&first, 2 * HOUR).unwrap();
    host.set_clock(first.expires_at);
    host.put_record(&first, "k").unwrap();

    let second = host.fence.transfer(&renewed, "carrier", HOUR).unwrap();
    assert_eq!(
        assert_no_change(&host.node, || extract_refusal(host.put_record(&first, "k"))),
        Err(Refusal::LeaseLost)
    );
    assert_eq!(extract_refusal(host.fence.renew(&first, HOUR)), Err(Refusal::LeaseLost));
    let vacant = host.fence.release(&second).unwrap();
    let third = host.acquire_lease();
    let fourth = host.reclaim_lease();
    host.set_clock(fourth.expires_at);
    let epochs = [
        first.epoch,
        renewed.epoch,
        second.epoch,
        vacant,
        third.epoch,
        fourth.epoch,
        host.get_generation(),
    ];
    assert_eq!(epochs.map(|epoch| epoch.0), [1, 1, 2, 3, 4, 5, 6]);
}

fn a_reclaim_in_progress_survives_a_crash(engine: Engine) {
    let mut host = HostFixture::new(engine);
    let lease = host.acquire_lease();
    host.crash();
    host.put_record(&lease, "k").unwrap();
    host.fence.begin_reclaim(SHARD).unwrap();
    host.crash();

    assert_eq!(host.fence.status()[0].phase, Phase::Reclaiming);
    assert_eq!(host.read_record(&host.issue_grant(lease.epoch)), Err(Refusal::ReclaimInProgress));
    assert_eq!(extract_refusal(host.put_record(&lease, "k")), Err(Refusal::ReclaimInProgress));
    assert_eq!(
        extract_refusal(host.fence.acquire(SHARD, "seller", HOUR)),
        Err(Refusal::ReclaimInProgress)
    );
    assert_eq!(host.fence.finish_reclaim(SHARD, "carrier", HOUR).unwrap().epoch, Generation(2));
}

fn local_writes_cannot_bypass_the_fence(engine: Engine) {
    let mut host = HostFixture::with_shard(engine, Shard::new(SHARD, "orders").prefix("v3/"));
    let builder = Fence::builder(&host.node).shard(Shard::new(SHARD, "orders").prefix("v3/"));
    host.fence = builder.shard(Shard::new("invoices", "invoices")).open().unwrap();
    let other_shard = host.fence.write(&host.acquire_lease(), |tx| tx.delete("invoices", "k"));
    assert_fails!(other_shard, Error::Store(applyonce::Error::Fenced { .. }));

    host.node.reopen();
    assert_fails!(
        host.node.write(|tx| tx.delete("orders", "v3/k")),
        applyonce::Error::Fenced { .. }
    );
    host.node.write(|tx| tx.delete("orders", "v2/k")).unwrap();
    host.node.write(|tx| tx.forget("orders", "v3/k", "subject", "consent withdrawn")).unwrap();
    assert!(
        host.node.apply(Transaction::new("b", 1).delete("orders", "v3/j")).unwrap().is_applied()
    );
}

fn a_restored_shard_stays_closed_until_it_is_given_a_higher_generation(engine: Engine) {
    let host = HostFixture::new(engine);
    let lease = host.acquire_lease();
    let mut backup = Vec::new();
    host.node.backup("nightly", &mut backup).unwrap();
    let highest = host.reclaim_lease().epoch;

    let directory = create_temp_directory();
    let store = engine
        .builder(directory.path())
        .clock(|| START.0)
        .restore(&*backup, Markers::Waived)
        .unwrap();
    let open_fence = || Fence::builder(&store).shard(Shard::new(SHARD, "orders")).open().unwrap();
    for fence in [open_fence(), open_fence()] {
        assert_eq!(extract_refusal(fence.renew(&lease, HOUR)), Err(Refusal::ClosedAfterRestore));
        fence.keyring().trust("seller", &host.key.public_key(), &["orders"]).unwrap();
        let grant = fence.verify(&host.key.sign(&host.build_claims(lease.epoch)).unwrap()).unwrap();
        assert_eq!(
            extract_refusal(fence.get(&Access::new(&grant, SHARD), b"k")).err(),
            Some(Refusal::ClosedAfterRestore)
        );
        assert_fails!(fence.reopen(SHARD, Generation(0)), Error::Invalid(_));
    }
    assert_eq!(open_fence().reopen(SHARD, highest).unwrap(), Generation(3));
    assert_eq!(open_fence().acquire(SHARD, "seller", HOUR).unwrap().epoch, Generation(4));
}

#[test]
fn shards_that_overlap_are_refused() {
    let node = Engine::Lmdb.open();
    let open =
        |other| Fence::builder(&node).shard(Shard::new("a", "t").prefix("x")).shard(other).open();
    for other in [
        Shard::new("b", "t"),
        Shard::new("b", "t").prefix("xy"),
        Shard::new("a", "u"),
        Shard::new("b/", "u"),
    ] {
        assert_fails!(open(other), Error::Invalid(_));
    }
    open(Shard::new("b", "t").prefix("y")).unwrap();
}
