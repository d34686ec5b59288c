//! The clients' random writes and forgets.

use std::time::Duration;

use applyonce::{
    Builder, Draft, Feed, MergeFunction, Op, Patch, Residency, TableOptions, Write, fields,
};
use applyonce_mesh::Error;
use applyonce_tests::tables;
use fastrand::Rng;

use super::Simulation;
use crate::cluster::TABLE;
use crate::host::format_secret;

/// Its records are only ever added to: `visits` by every write, and `orders` by keyed ones.
pub const COUNTERS: &str = "counters";
/// Each transaction puts a record of its own here, as receipts can be for another branch.
pub const WRITES: &str = "writes";
pub const KEYS: [&str; 3] = ["ada", "bob", "cy"];
const ORDER_COUNT: u8 = 3;
/// Longer than the largest difference between two clocks.
const KEY_LIFETIME: Duration = Duration::from_secs(1000 * 24 * 3600);

/// Gives `TABLE` the model's merge function, whose result depends on the order of its operands.
pub fn declare_table(builder: Builder) -> Builder {
    let function = MergeFunction::new("ordered", |_, value, operand| {
        tables::merge(TABLE, value, operand).ok_or_else(|| "the operand is refused".into())
    });
    builder.table(TABLE, TableOptions::new().merge(function).stub_fields(["lowest", "note"]))
}

fn get_order_amount(order: u8) -> i64 {
    1000i64.pow(order.into())
}

impl Simulation<'_> {
    pub(super) fn write(&mut self) {
        let name = self.pick_running();
        self.write_at(name);
    }

    pub(super) fn write_at(&mut self, name: String) {
        let mut rng = self.rng.fork();
        // There are few orders, so most keyed writes are retries.
        let order = (rng.u8(..5) == 0).then(|| rng.u8(..ORDER_COUNT));
        let number = self.history.next_number();
        let mut feed = self.subscribe(&name);
        let written = self.cluster.write(&name, |draft| {
            if let Some(order) = order {
                draft.deduplicate(&[order], KEY_LIFETIME);
                draft.add(COUNTERS, "orders", "n", get_order_amount(order))?;
            } else {
                for _ in 0..rng.usize(1..=3) {
                    add_random_write(&mut rng, draft, self.history.next_number())?;
                }
                draft.add(COUNTERS, "visits", "n", rng.i64(1..1_000_000))?;
            }
            draft.put(WRITES, number.to_string(), fields! { "n": 1 })
        });
        match written {
            Ok(written) => {
                let transaction = feed.next().unwrap().unwrap().transaction;
                let writes = transaction.writes().filter(|write| write.table == TABLE);
                let keys: Vec<_> = writes.map(|write| str::from_utf8(write.key).unwrap()).collect();
                let kind = if order.is_some() { "keyed writes" } else { "writes" };
                self.record(
                    kind,
                    (number, transaction.identity(), written.committed.version, keys),
                );
                let request = self.cluster.request_quorum(&name, written);
                self.history.record_write(&self.cluster, (&name, request), number, transaction);
            }
            Err(error) => self.record_rejection(&name, error),
        }
    }

    /// Partitions one member, sends it a forget, and writes after the response.
    pub(super) fn forget_on_minority(&mut self) {
        let name = self.pick_member();
        self.cluster.network.heal();
        self.cluster.isolate(&name);
        self.record("isolations", &name);
        self.forget_at(name);
        let end = self.cluster.now + Duration::from_secs(6);
        while self.step(end) {}
        (0..4).for_each(|_| self.write());
        let end = self.cluster.now + Duration::from_millis(500);
        while self.step(end) {}
    }

    pub(super) fn forget(&mut self) {
        let name = self.pick_running();
        self.forget_at(name);
    }

    fn forget_at(&mut self, name: String) {
        let key = self.rng.choice(KEYS).unwrap();
        let mut feed = self.subscribe(&name);
        let now = self.cluster.now;
        match self.cluster.node(&name).forget(now, TABLE, key.as_bytes(), "dsar-1", "gdpr_art17") {
            Ok(request_id) => {
                let tombstone = feed.next().unwrap().unwrap().transaction;
                self.record("forgets", (key, tombstone.identity(), tombstone.header().version));
                let id = (tombstone.identity(), self.cluster.store(&name).now());
                let version = tombstone.header().version_of(&tombstone.writes().next().unwrap());
                self.history.record_forget((&name, request_id), key, id, version);
            }
            Err(error) => self.record_rejection(&name, error),
        }
    }

    /// A feed whose first transaction is the next that the member commits.
    fn subscribe(&self, name: &str) -> Feed {
        let store = self.cluster.store(name);
        store.sync().unwrap();
        store.subscribe()
    }

    fn record_rejection(&mut self, name: &str, error: Error) {
        let kind = match error {
            Error::Barrier => "rejections at a barrier",
            Error::NoResident => "rejections for the residency",
            Error::NotReady => "rejections while joining",
            Error::ClockSkew { .. } => "rejections for the clock",
            Error::Removed(_) if self.cluster.hosts[name].is_removed => "rejections after removal",
            error => panic!("{name} refused a write: {error}"),
        };
        self.record(kind, name);
    }
}

fn add_random_write(rng: &mut Rng, draft: &mut Draft, number: usize) -> applyonce::Result<()> {
    let key = rng.choice(KEYS).unwrap();
    let payload = fields! { "email": format_secret(number) };
    let residency: Residency = ["n1", "n2", "n3"].iter().filter(|_| rng.u8(..3) == 0).collect();
    let patch = match rng.u8(..6) {
        0 => Patch::new().set("phone", format_secret(number)),
        1 => Patch::new().unset("email").set("note", format_secret(number)),
        2 => Patch::new().max("logins", rng.i64(-9..9)).min("lowest", rng.i64(-9..9)),
        3 => Patch::new().merge("logins", rng.i64(0..9)),
        _ => Patch::new().add("logins", rng.i64(-9..9)),
    };
    let fields = payload.as_ref();
    let residency = residency.as_ref();
    let op = match rng.u8(..40) {
        0..10 => Op::Put { fields, residency },
        10..14 => Op::Invalidate { fields, residency },
        14..17 => Op::Delete,
        17..22 => Op::Relocate(residency),
        22..26 => Op::Publish(fields),
        26 => Op::Forget { requestor: "dsar-2", basis: "consent" },
        27 => return draft.truncate(TABLE),
        _ => Op::Patch(patch.as_ref()),
    };
    let mut write = Write::new(TABLE, key.as_bytes(), op);
    if matches!(op, Op::Put { .. } | Op::Invalidate { .. } | Op::Patch(_)) && rng.u8(..6) == 0 {
        let lifetime = Duration::from_millis(rng.choice([300, 3000, 3_000_000]).unwrap());
        write = write.expiring_at(draft.version_after(lifetime)?);
    }
    draft.write(write)
}
