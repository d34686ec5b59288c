//! Seeded runs of random writes, forgets and faults, which must converge to a state that is
//! consistent with every response to a client.
//!
//! `APPLYONCE_SEEDS=100..200` runs those seeds in place of the default ones. A seed fixes every choice
//! of the simulation, but not the timing of the stores' own threads, so a failure prints its trace.

mod bodies;
mod faults;
mod history;
mod workload;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use applyonce::Builder;
use applyonce_mesh::{Event, JoinSecret};
use applyonce_tests::{Engine, get_seeds, on_each_engine, set_tiny_sizes};
use fastrand::Rng;
use faults::StoreCopy;
use history::{History, Holdings};
use workload::declare_table;

use crate::cluster::{Cluster, configure_short_log, ms};
use crate::host::{Host, MachineSnapshot};
use crate::network::Network;

on_each_engine!(random_faults_converge_without_loss_or_leak);

const STEPS: usize = 40;
/// The default seeds on LMDB, which must produce each of `REQUIRED_EVENTS`.
const DEFAULT_SEED_COUNT: u64 = 16;
const REQUIRED_EVENTS: &[&str] = &[
    "bodies placed within their budget",
    "clock jumps",
    "crashes",
    "forgets acknowledged",
    "forgets superseded",
    "keyed writes",
    "re-creations",
    "re-seeds",
    "removals without stopping",
    "restores",
    "rollbacks while running",
];
/// Seeds with a fork under a residency, a release under an advancing horizon, a body that is lost
/// after its expiry, and a record that is revived after its expiry.
const REGRESSION_SEEDS: &[u64] = &[48, 223, 352, 935];
/// How far a clock drifts. Clocks also jump by an hour, and by 400 days.
const SKEW_MS: i64 = 900;

fn random_faults_converge_without_loss_or_leak(engine: Engine) {
    let seeds = get_seeds(engine, DEFAULT_SEED_COUNT, 2);
    let counts = run_seeds(engine, seeds.clone());
    println!("seeds {seeds:?}: {counts:?}");
    if seeds.start == 0 && seeds.end >= DEFAULT_SEED_COUNT {
        for kind in REQUIRED_EVENTS {
            assert!(counts.get(kind) > Some(&0), "seeds {seeds:?} produced no {kind}");
        }
    }
}

#[test]
fn rare_interleavings_converge_without_loss_or_leak() {
    run_seeds(Engine::Lmdb, REGRESSION_SEEDS.iter().copied());
}

/// Runs every seed, and then fails if any of them did.
fn run_seeds(engine: Engine, seeds: impl Iterator<Item = u64>) -> EventCounts {
    let mut counts = EventCounts::new();
    let failed: Vec<u64> = seeds
        .filter(|&seed| {
            let run = || Simulation::new(engine, seed, &mut counts).run();
            catch_unwind(AssertUnwindSafe(run))
                .inspect_err(|_| eprintln!("in seed {seed}"))
                .is_err()
        })
        .collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    counts
}

/// The number of events of each kind.
type EventCounts = BTreeMap<&'static str, usize>;

struct Simulation<'a> {
    cluster: Cluster,
    history: History,
    rng: Rng,
    /// The latest copy of each member's store.
    copies: BTreeMap<String, StoreCopy>,
    machine_snapshot: Option<(String, MachineSnapshot)>,
    /// The weight of machine snapshots and rollbacks, beside 20 for the other member faults.
    rollback_weight: u8,
    created_count: usize,
    /// Each removed member, and a remaining member that knows of the removal.
    removals: Vec<(String, String)>,
    /// The members with an unfinished resync in `Replace` mode.
    replacing: Vec<String>,
    counts: &'a mut EventCounts,
    /// The actions so far, which are printed if the run fails.
    trace: Vec<String>,
}

impl<'a> Simulation<'a> {
    fn new(engine: Engine, seed: u64, counts: &'a mut EventCounts) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(3..=7);
        let rollback_weight = rng.choice([3, 3, 12]).unwrap();
        let configure_store: fn(Builder) -> Builder = if rng.u8(..4) == 0 {
            |builder| declare_table(set_tiny_sizes(builder))
        } else {
            |builder| declare_table(configure_short_log(builder))
        };
        let mut cluster = Cluster::with_config(engine, size, configure_store, |config| {
            config.join_secret = Some(JoinSecret::new([1; 16]));
            config.status_interval = ms(500);
            config.retry_interval = ms(1000);
            config.barrier_timeout = ms(rng.u64(300..2500));
            config.horizon_delay = Some(ms(rng.choice([300, 2000]).unwrap()));
            config.digest_interval = Some(ms(8000));
        });
        cluster.network = Network::new(rng.fork());
        cluster.max_job_delay_ms = rng.choice([0, 50, 1500]).unwrap();
        Self {
            cluster,
            history: Default::default(),
            rng,
            copies: Default::default(),
            machine_snapshot: None,
            rollback_weight,
            created_count: size,
            removals: Default::default(),
            replacing: Default::default(),
            counts,
            trace: Default::default(),
        }
    }

    fn run(&mut self) {
        for _ in 0..STEPS {
            match self.rng.u8(..16) {
                0..8 => self.write(),
                8 => self.forget(),
                9 | 10 => self.inject_network_fault(),
                11 => self.maintain(),
                _ => self.inject_member_fault(),
            }
            let max_pause_ms = self.rng.choice([0, 3, 3, 300, 1500]).unwrap();
            let end = self.cluster.now + ms(self.rng.u64(..=max_pause_ms));
            while self.step(end) {}
            self.history.assert_ready_members_hide_forgotten(&self.cluster);
        }
        if self.rng.bool() {
            self.forget_on_minority();
        }
        self.end_faults();

        let end = self.cluster.now + ms(120_000);
        self.run_until(end, Self::has_equal_transactions);
        for host in self.cluster.hosts.values().filter(|host| host.is_removed) {
            assert!(!host.is_ready(), "{} serves after its removal", host.disk.node());
            self.history.record_loss(&Holdings::read(&host.disk), None);
        }
        self.cluster.hosts.retain(|_, host| !host.is_removed);
        self.run_until(end, Self::has_converged);
        // A member that was restored purges by itself, in a job that may still be waiting.
        while !self.history.are_forgets_purged(&self.cluster) {
            assert!(self.step(end), "a purge did not run: {:#?}", self.cluster.list_statuses());
        }
        self.trace.push(bodies::describe_records(&self.cluster));
        self.history.assert_outcome(&mut self.cluster);

        let has_horizon =
            self.cluster.list_statuses().iter().any(|status| status.horizon.effective.is_some());
        let totals = [("snapshots", self.cluster.snapshots), ("horizons", has_horizon.into())];
        for (description, count) in totals.into_iter().chain(self.history.list_counts()) {
            *self.counts.entry(description).or_default() += count;
        }
    }

    fn step(&mut self, end: std::time::Duration) -> bool {
        let hosts = self.replacing.iter().filter_map(|name| self.cluster.hosts.get(name));
        let before: Vec<_> =
            hosts.map(|host| (host.disk.node().to_owned(), Holdings::read(&host.disk))).collect();
        let has_stepped = self.cluster.step(end);
        let mut events = std::mem::take(&mut self.cluster.events);
        // A quorum of this same instant may count a member that has just been replaced.
        events.sort_by_key(|(_, event)| !matches!(event, Event::Resynced(..)));
        for (name, event) in events {
            if let Event::Resynced(_, result) = &event
                && let Some((_, held)) = before.iter().find(|(replacing, _)| *replacing == name)
            {
                self.replacing.retain(|replacing| *replacing != name);
                if result.is_ok() {
                    self.record_rollback(&name, held);
                }
            }
            self.history.record_event(&self.cluster, &name, event);
        }
        self.history.record_acknowledged_forgets(&self.cluster);
        has_stepped
    }

    #[track_caller]
    fn run_until(&mut self, end: std::time::Duration, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            assert!(
                self.cluster.now < end,
                "the mesh did not converge after {} snapshots:\n{}\n{:#?}",
                self.cluster.snapshots,
                bodies::describe_records(&self.cluster),
                self.cluster.list_statuses()
            );
            let pause_end = self.cluster.now + ms(250);
            while self.step(pause_end) {}
        }
    }

    fn has_converged(&self) -> bool {
        let losable = self.history.list_losable_bodies(&self.cluster);
        self.has_equal_transactions()
            && bodies::are_bodies_placed(&self.cluster, &losable)
            && bodies::have_equal_records(&self.cluster)
    }

    fn has_equal_transactions(&self) -> bool {
        let members = self.cluster.list_members().count();
        let is_idle = |status: &applyonce_mesh::MeshStatus| {
            status.is_ready
                && status.installing_from.is_none()
                && status.divergence == 0
                && status.peers.len() + 1 == members
                && status.peers.iter().all(|peer| {
                    !peer.is_lagging && peer.stuck_here.is_empty() && peer.stuck_there.is_empty()
                })
        };
        let is_notified = |host: &Host| !host.is_removed || !host.is_ready();
        self.cluster.has_equal_receipts()
            && self.cluster.hosts.values().all(is_notified)
            && self.cluster.list_statuses().iter().all(is_idle)
    }

    /// A running node, which may have been removed.
    fn pick_running(&mut self) -> String {
        let running = self.cluster.hosts.iter().filter(|(_, host)| host.node.is_some());
        self.rng.choice(running.map(|(name, _)| name.clone()).collect::<Vec<_>>()).unwrap()
    }

    /// A running member. There always is one, as none removes or stops itself.
    fn pick_member(&mut self) -> String {
        let running = self.cluster.list_members().filter(|(_, host)| host.node.is_some());
        self.rng.choice(running.map(|(name, _)| name.clone()).collect::<Vec<_>>()).unwrap()
    }

    fn record(&mut self, description: &'static str, detail: impl std::fmt::Debug) {
        *self.counts.entry(description).or_default() += 1;
        self.trace.push(format!("{:?} {description}: {detail:?}", self.cluster.now));
    }
}

impl Drop for Simulation<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.trace.join("\n"));
        }
    }
}
