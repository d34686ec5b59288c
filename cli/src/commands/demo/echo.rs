//! The incident that applyonce exists to prevent: a delete that circulates in a ring indefinitely.

use std::fmt;

use applyonce::{Feed, Store, Transaction};
use clap::value_parser;
use serde::Serialize;

use super::stores::DemoStores;
use crate::error::Result;

/// Send one delete round a ring of stores, under a naive commit handler and under applyonce
///
/// The delete is delivered twice to one node. In each round, every node then forwards what it has
/// newly logged to both its neighbours. The naive handler logs each delivery as a local write,
/// so its neighbours cannot recognise a duplicate.
#[derive(clap::Args)]
pub struct Args {
    /// The number of stores in each ring, from 3 to 9
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(3..=9))]
    nodes: u8,
    /// The number of rounds, from 1 to 16; the naive logs double with each
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u8).range(1..=16))]
    rounds: u8,
}

impl Args {
    pub(super) fn run(&self, demo_stores: &DemoStores) -> Result<Report> {
        Ok(Report {
            nodes: self.nodes,
            naive: self.run_ring(demo_stores, "naive", log_as_own_writes)?,
            applyonce: self.run_ring(demo_stores, "applyonce", apply_once)?,
        })
    }

    fn run_ring(
        &self,
        demo_stores: &DemoStores,
        name: &str,
        handler: Handler,
    ) -> Result<Vec<Round>> {
        let open = |index| demo_stores.open(&format!("{name}-{index}"));
        let stores: Vec<Store> = (0..self.nodes).map(open).collect::<Result<_>>()?;
        let mut feeds: Vec<Feed> = stores.iter().map(Store::read_log).collect();
        let node_count = stores.len();

        let mut inboxes = vec![Vec::new(); node_count];
        inboxes[0] = vec![Transaction::new("client", 1).delete("users", "ada"); 2];
        let mut rounds = Vec::new();
        let mut round = Round::default();
        for _ in 0..self.rounds {
            round.delivered = 0;
            for (store, inbox) in stores.iter().zip(&mut inboxes) {
                round.delivered += inbox.len();
                handler(store, &std::mem::take(inbox))?;
            }
            for (index, feed) in feeds.iter_mut().enumerate() {
                for logged in feed {
                    let transaction = logged?.transaction;
                    round.logged += 1;
                    round.logged_bytes += transaction.as_bytes().len();
                    inboxes[(index + 1) % node_count].push(transaction.clone());
                    inboxes[(index + node_count - 1) % node_count].push(transaction);
                }
            }
            rounds.push(round);
        }
        Ok(rounds)
    }
}

/// Commits a node's deliveries.
type Handler = fn(&Store, &[Transaction]) -> applyonce::Result<()>;

/// Discards each delivery's identity, as a handler does that simply writes and appends to its log.
fn log_as_own_writes(store: &Store, deliveries: &[Transaction]) -> applyonce::Result<()> {
    let submit = |delivery: &Transaction| {
        store.write_unsynced(|draft| delivery.writes().try_for_each(|write| draft.write(write)))
    };
    let pending: Vec<_> = deliveries.iter().map(submit).collect();
    pending.into_iter().try_for_each(|commit| commit.wait().map(drop))
}

fn apply_once(store: &Store, deliveries: &[Transaction]) -> applyonce::Result<()> {
    store.apply_batch(deliveries).into_iter().try_for_each(|outcome| outcome.map(drop))
}

/// A ring at the end of one round.
#[derive(Clone, Copy, Default, Serialize)]
struct Round {
    /// Transactions delivered in this round.
    delivered: usize,
    /// Transactions in all the logs together.
    logged: usize,
    /// Their encoded size.
    logged_bytes: usize,
}

#[derive(Serialize)]
pub struct Report {
    nodes: u8,
    naive: Vec<Round>,
    applyonce: Vec<Round>,
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:>12}{:>8}{:>9}", self.delivered, self.logged, self.logged_bytes)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "One delete is delivered twice to a ring of {} stores.", self.nodes)?;
        writeln!(f, "Each store forwards what it logs to both neighbours.\n")?;
        writeln!(f, "     {:>29}{:>29}", "naive handler", "applyonce")?;
        writeln!(f, "round{}", "   delivered  logged    bytes".repeat(2))?;
        for (index, (naive, applyonce)) in self.naive.iter().zip(&self.applyonce).enumerate() {
            writeln!(f, "{:>5}{naive}{applyonce}", index + 1)?;
        }
        writeln!(f, "\nLogged and bytes are totals so far, over all the stores of a ring.")
    }
}
