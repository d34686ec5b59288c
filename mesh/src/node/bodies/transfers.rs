//! Working through the store's transfers. A *pass* lists them all, in *rounds* of one page. A round
//! asks one peer after another for the bodies to fetch. It then asks the residents to confirm the
//! bodies to release, and drops those that all have confirmed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use applyonce::integration::codec;
use applyonce::residency::{Body, BodyRequest, Confirmation, Transfer, TransferKind};

use crate::bodies::{BodyPage, BodyTask, InstallProgress, PAGE_BYTES, PAGE_TRANSFERS};
use crate::job::Task;
use crate::message::Message;
use crate::{Node, Result, TransferCounts};

#[derive(Default)]
pub struct Transfers {
    /// The counts of the last complete pass, or of this one if they are higher.
    pub counts: TransferCounts,
    pass: Pass,
    round: Round,
    phase: Phase,
    next_pass_at: Duration,
    /// The delay after the last pass. It doubles while passes make no progress.
    delay: Duration,
}

#[derive(Default)]
struct Pass {
    /// The last record of the current page; `None` on the last page.
    resume_after: Option<(String, Vec<u8>)>,
    counts: TransferCounts,
    has_progress: bool,
}

#[derive(Default)]
struct Round {
    /// The bodies that are still incomplete, by their index in the page.
    fetches: BTreeMap<u32, BodyRequest>,
    /// The peers that have yet to be asked, and the first index to ask the first of them for.
    sources: VecDeque<String>,
    first_index: u32,
    releases: Vec<(BodyRequest, Vec<Confirmation>)>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// A job lists or releases.
    Working,
    Fetching {
        id: u64,
        indexes: Vec<u32>,
        deadline: Duration,
    },
    Installing {
        from: String,
        deadline: Duration,
    },
    /// The bodies wait for transactions.
    Deferring {
        from: String,
        bodies: Vec<(u32, Body)>,
        deadline: Duration,
    },
    /// `awaited` has the indexes in `releases` that each resident was asked for.
    Confirming {
        id: u64,
        awaited: BTreeMap<String, Vec<usize>>,
        deadline: Duration,
    },
}

impl Transfers {
    /// Starts the next pass without its backoff.
    pub fn schedule_pass(&mut self) {
        self.next_pass_at = Duration::ZERO;
    }
}

impl Node {
    /// Starts a pass if one is due, and handles the timeouts of the current one.
    pub(in crate::node) fn advance_transfers(&mut self) -> Result<()> {
        let transfers = &mut self.bodies.transfers;
        match &mut transfers.phase {
            Phase::Idle if self.now >= transfers.next_pass_at && !self.availability.is_removed => {
                let keys = self.store.view().list_transfer_keys(1)?;
                if keys.is_some_and(|keys| keys.is_empty()) {
                    transfers.counts = TransferCounts::default();
                } else {
                    self.start_round();
                }
            }
            Phase::Fetching { deadline, .. } | Phase::Deferring { deadline, .. }
                if self.now >= *deadline =>
            {
                transfers.round.first_index = u32::MAX;
                self.request_fetches();
            }
            Phase::Deferring { from, bodies, deadline } => {
                let (from, bodies, deadline) = (from.clone(), std::mem::take(bodies), *deadline);
                self.install_bodies(from, bodies, deadline);
            }
            Phase::Confirming { deadline, .. } if self.now >= *deadline => self.release_confirmed(),
            _ => {}
        }
        Ok(())
    }

    fn start_round(&mut self) {
        let transfers = &mut self.bodies.transfers;
        transfers.phase = Phase::Working;
        self.jobs.push(Task::Bodies(BodyTask::List { after: transfers.pass.resume_after.take() }));
    }

    /// `listed` is `None` if the job has failed.
    pub(super) fn handle_listed_transfers(&mut self, listed: Option<Vec<Transfer>>) {
        let Some(listed) = listed else { return self.wait_for_next_pass() };
        let Transfers { pass, counts, .. } = &mut self.bodies.transfers;
        let mut round = Round::default();
        let mut byte_count = 0;
        for (index, Transfer { kind, request, .. }) in (0..).zip(listed) {
            byte_count += codec::encode(&request).len();
            if index as usize + 1 == PAGE_TRANSFERS || byte_count >= PAGE_BYTES {
                pass.resume_after = Some((request.table.clone(), request.key.clone()));
            }
            if kind == TransferKind::Fetch {
                pass.counts.fetches += 1;
                round.fetches.insert(index, request);
            } else {
                pass.counts.releases += 1;
                round.releases.push((request, Vec::new()));
            }
            if pass.resume_after.is_some() {
                break;
            }
        }
        counts.fetches = counts.fetches.max(pass.counts.fetches);
        counts.releases = counts.releases.max(pass.counts.releases);
        if pass.resume_after.is_none() {
            *counts = pass.counts;
        }
        if self.may_accept_data() {
            let residents = round.fetches.values().flat_map(|request| &request.residents);
            round.sources = self.list_body_sources(&residents.map(String::as_str).collect()).into();
        }
        self.bodies.transfers.round = round;
        self.request_fetches();
    }

    /// Sends the round's next request for bodies, or goes on to its releases.
    fn request_fetches(&mut self) {
        let id = self.allocate_body_request_id();
        let Transfers { round, phase, .. } = &mut self.bodies.transfers;
        while let Some(source) = round.sources.front().cloned() {
            let remaining = round.fetches.range(round.first_index..);
            let (indexes, requests): (Vec<u32>, Vec<_>) =
                remaining.map(|(index, request)| (*index, request.clone())).unzip();
            if !requests.is_empty() {
                let deadline = self.now + self.config.retry_interval;
                *phase = Phase::Fetching { id, indexes, deadline };
                return self.send(&source, Message::RequestBodies { id, requests });
            }
            round.sources.pop_front();
            round.first_index = 0;
        }
        self.request_holdings();
    }

    pub(super) fn handle_fetched_bodies(&mut self, from: &str, id: u64, page: BodyPage) {
        let Transfers { round, phase, .. } = &mut self.bodies.transfers;
        let Phase::Fetching { id: awaited_id, indexes, .. } = phase else { return };
        if id != *awaited_id {
            return;
        }
        let next_index = indexes.get(page.request_count.max(1) as usize);
        round.first_index = next_index.copied().unwrap_or(u32::MAX);
        let to_round_index = |(index, body)| Some((*indexes.get(index as usize)?, body));
        let bodies: Vec<_> = page.bodies.into_iter().filter_map(to_round_index).collect();
        if bodies.is_empty() {
            return self.request_fetches();
        }
        self.install_bodies(from.into(), bodies, self.now + self.config.peer_timeout);
    }

    fn install_bodies(&mut self, from: String, bodies: Vec<(u32, Body)>, deadline: Duration) {
        self.bodies.transfers.phase = Phase::Installing { from: from.clone(), deadline };
        self.jobs.push(Task::Bodies(BodyTask::Install { from, bodies }));
    }

    pub(super) fn handle_installed_bodies(&mut self, progress: InstallProgress) {
        let Transfers { pass, round, phase, .. } = &mut self.bodies.transfers;
        let Phase::Installing { from, deadline } = std::mem::take(phase) else { return };
        pass.has_progress |= !progress.completed.is_empty();
        for index in &progress.completed {
            round.fetches.remove(index);
        }
        if progress.deferred.is_empty() {
            return self.request_fetches();
        }
        *phase = Phase::Deferring { from, bodies: progress.deferred, deadline };
    }

    fn request_holdings(&mut self) {
        let reachable: BTreeSet<_> = self.list_body_sources(&BTreeSet::new()).into_iter().collect();
        let mut awaited = BTreeMap::<String, Vec<usize>>::new();
        for (index, (request, _)) in self.bodies.transfers.round.releases.iter().enumerate() {
            if self.list_resident_peers(request).all(|name| reachable.contains(name)) {
                for name in self.list_resident_peers(request) {
                    awaited.entry(name.clone()).or_default().push(index);
                }
            }
        }
        if awaited.is_empty() {
            return self.end_round(false);
        }
        let id = self.allocate_body_request_id();
        for (name, indexes) in &awaited {
            let releases = &self.bodies.transfers.round.releases;
            let requests = indexes.iter().map(|index| releases[*index].0.clone()).collect();
            self.send(name, Message::RequestHoldings { id, requests });
        }
        let deadline = self.now + self.config.retry_interval;
        self.bodies.transfers.phase = Phase::Confirming { id, awaited, deadline };
    }

    fn list_resident_peers<'a>(
        &self,
        request: &'a BodyRequest,
    ) -> impl Iterator<Item = &'a String> {
        request.residents.iter().filter(|name| self.peers.contains_key(*name))
    }

    pub(in crate::node) fn handle_holdings(
        &mut self,
        from: &str,
        id: u64,
        confirmations: Vec<(u32, Confirmation)>,
    ) {
        let Transfers { round, phase, .. } = &mut self.bodies.transfers;
        let Phase::Confirming { id: awaited_id, awaited, .. } = phase else { return };
        if id != *awaited_id {
            return;
        }
        let Some(indexes) = awaited.remove(from) else { return };
        for (index, confirmation) in confirmations {
            if let Some(&index) = indexes.get(index as usize) {
                round.releases[index].1.push(confirmation);
            }
        }
        if awaited.is_empty() {
            self.release_confirmed();
        }
    }

    fn release_confirmed(&mut self) {
        let mut releases = std::mem::take(&mut self.bodies.transfers.round.releases);
        releases.retain(|(request, confirmations)| {
            let has_confirmed = |name: &String| {
                confirmations.iter().any(|confirmation| confirmation.node() == name)
            };
            self.list_resident_peers(request).next().is_some()
                && self.list_resident_peers(request).all(has_confirmed)
        });
        if releases.is_empty() {
            return self.end_round(false);
        }
        self.bodies.transfers.phase = Phase::Working;
        self.jobs.push(Task::Bodies(BodyTask::Release(releases)));
    }

    pub(super) fn end_round(&mut self, has_released: bool) {
        let pass = &mut self.bodies.transfers.pass;
        pass.has_progress |= has_released;
        if pass.resume_after.is_some() { self.start_round() } else { self.wait_for_next_pass() }
    }

    fn wait_for_next_pass(&mut self) {
        let transfers = &mut self.bodies.transfers;
        let pass = std::mem::take(&mut transfers.pass);
        transfers.delay = if pass.has_progress || pass.counts == TransferCounts::default() {
            Duration::ZERO
        } else {
            (transfers.delay * 2).max(self.config.status_interval).min(self.config.retry_interval)
        };
        transfers.next_pass_at = self.now + transfers.delay;
        transfers.round = Round::default();
        transfers.phase = Phase::Idle;
    }
}
