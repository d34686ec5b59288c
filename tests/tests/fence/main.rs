//! Fenced shards: access checks, leases, stale reads, races, rollback detection and the etcd witness.

mod checks;
mod copies;
mod etcd;
mod late_writes;
mod leases;
mod long_reads;
mod races;
mod stale;
mod tokens;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use applyonce::{Time, fields};
use applyonce_fence::{
    Access, Claims, Error, Fence, Generation, Grant, Lease, Refusal, Shard, SigningKey,
};
use applyonce_tests::{Engine, TestStore, wait_until};

const SHARD: &str = "orders/v3";
const HOUR: Duration = Duration::from_secs(3600);
const START: Time = Time(1_800_000_000_000_000);

/// A node with one shard, a manual clock, and the issuer `seller`, which may grant `orders`.
struct HostFixture {
    fence: Fence,
    node: TestStore,
    key: SigningKey,
    clock: Arc<AtomicU64>,
}

impl HostFixture {
    fn new(engine: Engine) -> Self {
        Self::with_shard(engine, Shard::new(SHARD, "orders"))
    }

    fn with_shard(engine: Engine, shard: Shard) -> Self {
        let clock = Arc::new(AtomicU64::new(START.0));
        let node = engine.open_with({
            let clock = Arc::clone(&clock);
            move |builder| {
                let clock = Arc::clone(&clock);
                builder.node("a").clock(move || clock.load(Ordering::SeqCst))
            }
        });
        let fence = Fence::builder(&node).shard(shard).open().unwrap();
        let key = SigningKey::generate().unwrap();
        fence.keyring().trust("seller", &key.public_key(), &["orders"]).unwrap();
        Self { fence, node, key, clock }
    }

    fn crash(&mut self) {
        self.crash_with_shard(Shard::new(SHARD, "orders"));
    }

    /// Continues from a copy of the files. The fence's marker is moved, since a crash keeps its inode.
    fn crash_with_shard(&mut self, shard: Shard) {
        let copy = self.node.copy();
        for entry in std::fs::read_dir(self.node.path()).unwrap().map(Result::unwrap) {
            if entry.file_name().to_string_lossy().starts_with("fence-marker-") {
                std::fs::rename(entry.path(), copy.path().join(entry.file_name())).unwrap();
            }
        }
        self.node = copy;
        self.node.reopen();
        self.fence = Fence::builder(&self.node).shard(shard).open().unwrap();
    }

    fn set_clock(&self, time: Time) {
        self.clock.store(time.0, Ordering::SeqCst);
    }

    fn acquire_lease(&self) -> Lease {
        self.fence.acquire(SHARD, "seller", HOUR).unwrap()
    }

    fn reclaim_lease(&self) -> Lease {
        self.fence.begin_reclaim(SHARD).unwrap();
        self.fence.finish_reclaim(SHARD, "carrier", HOUR).unwrap()
    }

    fn put_record(&self, lease: &Lease, key: &str) -> Result<(), Error> {
        let fields = fields! { "epoch": lease.epoch.0 as i64 };
        self.fence.write(lease, |tx| tx.put("orders", key, fields)).map(drop)
    }

    /// Builds claims that are valid for 24 hours from `START`.
    fn build_claims(&self, epoch: Generation) -> Claims {
        Claims::new("seller", "a", epoch, START, 24 * HOUR).allow_all(SHARD)
    }

    fn verify_claims(&self, claims: &Claims) -> Result<Grant, Error> {
        self.fence.verify(&self.key.sign(claims).unwrap())
    }

    fn issue_grant(&self, epoch: Generation) -> Grant {
        self.verify_claims(&self.build_claims(epoch)).unwrap()
    }

    fn read_record(&self, grant: &Grant) -> Result<(), Refusal> {
        let served = extract_refusal(self.fence.get(&Access::new(grant, SHARD), b"k"))?;
        assert_eq!(served.stale, None);
        Ok(())
    }

    fn get_generation(&self) -> Generation {
        self.fence.status()[0].generation
    }
}

/// Converts the error of `result` to a `Refusal`, and panics on any other error.
#[track_caller]
fn extract_refusal<T>(result: Result<T, Error>) -> Result<T, Refusal> {
    match result {
        Ok(value) => Ok(value),
        Err(Error::Refused(refusal)) => Err(refusal),
        Err(other) => panic!("not a refusal: {other:?}"),
    }
}

fn build_violation(epoch: u64, generation: u64) -> Refusal {
    Refusal::EpochFenceViolation { epoch: Generation(epoch), generation: Generation(generation) }
}
