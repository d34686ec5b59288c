//! A forgotten record that is resurrected, because a follower trusts a client's clock.

use std::path::Path;
use std::{fmt, fs, io};

use applyonce::{Clock, Draft, Provenance, Store, SystemClock, Transaction, Versions, fields};
use serde::Serialize;

use super::stores::DemoStores;
use crate::error::{Error, Result};

const TABLE: &str = "users";
const KEY: &str = "ada";
const EMAIL: &str = "ada@example.org";
const YEAR_MICROS: i64 = 365 * 24 * 3600 * 1_000_000;

pub(super) fn run(demo_stores: &DemoStores) -> Result<Report> {
    let leader = demo_stores.open("leader")?;
    let put = |plan| {
        move |draft: &mut Draft| draft.put(TABLE, KEY, fields! { "email": EMAIL, "plan": plan })
    };
    let sign_up = commit_on_leader(&leader, 0, put("free"))?;
    let upgrade = commit_on_leader(&leader, YEAR_MICROS, put("pro"))?;
    let forget =
        commit_on_leader(&leader, 0, |draft| draft.forget(TABLE, KEY, "request-1", "gdpr_art17"))?;

    let mut steps = Vec::new();
    for (event, delivery) in [
        ("Ada signs up", sign_up.as_slice()),
        ("her upgrade is lost on the way", &[]),
        ("she is forgotten, with a purge", &forget),
        ("the upgrade is retried", &upgrade),
    ] {
        let by_client_clock: Vec<_> = delivery.iter().map(order_by_client_clock).collect();
        steps.push(Step {
            event,
            naive: run_follower(demo_stores, "naive", &by_client_clock)?,
            applyonce: run_follower(demo_stores, "applyonce", delivery)?,
        });
    }
    Ok(Report { searched_for: EMAIL, steps })
}

/// Commits for a client whose clock is `skew_micros` ahead, and returns what the leader then
/// queues for its followers.
fn commit_on_leader(
    leader: &Store,
    skew_micros: i64,
    write: impl FnOnce(&mut Draft) -> applyonce::Result<()>,
) -> Result<Vec<Transaction>> {
    let feed = leader.subscribe();
    leader.write(|draft| {
        let client_time = Some(SystemClock.now_micros().cast_signed() + skew_micros);
        draft.provenance(Provenance { actor: Some("client"), client_time });
        write(draft)
    })?;
    feed.map(|logged| Ok(logged?.transaction)).collect()
}

/// The naive follower's only fault: the last writer by the client's clock wins.
fn order_by_client_clock(delivery: &Transaction) -> Transaction {
    let client_time = delivery.header().provenance.client_time.unwrap_or_default();
    delivery.clone().version(client_time.cast_unsigned())
}

/// Applies `deliveries` to the follower `node`, purges and closes it, and searches its files.
fn run_follower(
    demo_stores: &DemoStores,
    node: &str,
    deliveries: &[Transaction],
) -> Result<Follower> {
    // Neither has the guard against versions far ahead, so that only their ordering differs.
    let store = demo_stores.builder(node)?.follower().versions(Versions::Sequence).open()?;
    store.apply_batch(deliveries).into_iter().try_for_each(|outcome| outcome.map(drop))?;
    store.purge()?;
    let state = store.get(TABLE, KEY)?.state().name();
    store.close()?;

    let directory = demo_stores.path(node);
    let mut follower = Follower { state, ..Follower::default() };
    follower.search(&directory).map_err(Error::in_file(directory.display()))?;
    Ok(follower)
}

/// A follower after one step.
#[derive(Default, Serialize)]
struct Follower {
    state: &'static str,
    files: usize,
    files_with_value: usize,
}

impl Follower {
    fn search(&mut self, path: &Path) -> io::Result<()> {
        if path.is_dir() {
            return fs::read_dir(path)?.try_for_each(|entry| self.search(&entry?.path()));
        }
        let found = memchr::memmem::find(&fs::read(path)?, EMAIL.as_bytes());
        self.files += 1;
        self.files_with_value += usize::from(found.is_some());
        Ok(())
    }
}

#[derive(Serialize)]
struct Step {
    event: &'static str,
    naive: Follower,
    applyonce: Follower,
}

#[derive(Serialize)]
pub struct Report {
    searched_for: &'static str,
    steps: Vec<Step>,
}

impl fmt::Display for Follower {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{:<11}{} of {}", self.state, self.files_with_value, self.files))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "Ada upgrades from a client whose clock is a year ahead, and is then forgotten."
        )?;
        writeln!(
            f,
            "The naive follower orders writes by that clock; applyonce, by the leader's versions.\n"
        )?;
        writeln!(f, "{:33}{:<24}applyonce", "", "naive follower")?;
        writeln!(f, "{:33}{1:<24}{1}", "", "record     files")?;
        for Step { event, naive, applyonce } in &self.steps {
            writeln!(f, "{event:<33}{naive:<24}{applyonce}")?;
        }
        writeln!(f, "\nFiles are those in which a byte scan finds {:?}.", self.searched_for)
    }
}
