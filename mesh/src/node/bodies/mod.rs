//! Keeping each body on its residents. This module serves other members' requests.

mod reads;
mod transfers;

use std::collections::BTreeSet;

use applyonce::residency::BodyRequest;
pub use reads::BodyReads;
pub use transfers::Transfers;

use super::Node;
use crate::bodies::{BodyPage, BodyTask, BodyTaskResult};
use crate::job::Task;
use crate::message::Message;
use crate::peer::Peer;
use crate::{LastCopyCheck, Result};

/// Further requests are dropped, and their senders time out.
const MAX_SERVING_JOBS: usize = 64;

#[derive(Default)]
pub struct Bodies {
    pub transfers: Transfers,
    pub reads: BodyReads,
    serving_count: usize,
}

impl Node {
    /// Prepares the check that no body would be lost with the store of `member`.
    pub fn prepare_last_copy_check(&self, member: &str) -> LastCopyCheck {
        let others = self.peers.iter().filter(|(name, peer)| *name != member && peer.is_reachable);
        let watermarks =
            others.filter_map(|(name, peer)| Some((name.clone(), peer.bodies.held_before?)));
        LastCopyCheck {
            store: self.store.clone(),
            member: member.into(),
            watermarks: watermarks.collect(),
        }
    }

    /// The peers that may be asked for a body, with those in `residents` first.
    fn list_body_sources(&self, residents: &BTreeSet<&str>) -> Vec<String> {
        let is_usable = |(_, peer): &(_, &Peer)| peer.is_reachable && !peer.has_other_schema;
        let usable = self.peers.iter().filter(is_usable);
        let mut names: Vec<_> = usable.map(|(name, _)| name.clone()).collect();
        names.sort_by_key(|name| !residents.contains(name.as_str()));
        names
    }

    fn allocate_body_request_id(&mut self) -> u64 {
        // A response to an earlier incarnation must not match.
        self.counter += 1;
        self.incarnation.wrapping_add(self.counter)
    }

    pub(super) fn handle_body_request(&mut self, from: &str, id: u64, requests: Vec<BodyRequest>) {
        self.serve_request(BodyTask::Export { to: from.into(), id, requests });
    }

    pub(super) fn handle_holding_request(
        &mut self,
        from: &str,
        id: u64,
        requests: Vec<BodyRequest>,
    ) {
        self.serve_request(BodyTask::Confirm { to: from.into(), id, requests });
    }

    fn serve_request(&mut self, task: BodyTask) {
        if self.bodies.serving_count < MAX_SERVING_JOBS {
            self.bodies.serving_count += 1;
            self.jobs.push(Task::Bodies(task));
        }
    }

    pub(super) fn handle_bodies(&mut self, from: &str, id: u64, page: BodyPage) -> Result<()> {
        if self.bodies.reads.is_awaiting(id) {
            return self.handle_read_response(from, id, page);
        }
        self.handle_fetched_bodies(from, id, page);
        Ok(())
    }

    pub(super) fn handle_body_task_result(&mut self, result: BodyTaskResult) {
        match result {
            BodyTaskResult::Exported { to, id, result } => {
                self.bodies.serving_count -= 1;
                if let Some(page) = self.jobs.log_failure("body export", result)
                    && self.peers.contains_key(&to)
                {
                    self.send(&to, Message::Bodies { id, page });
                }
            }
            BodyTaskResult::Confirmed { to, id, result } => {
                self.bodies.serving_count -= 1;
                // A store that is being replaced is about to lose what it has confirmed.
                if let Some(confirmations) = self.jobs.log_failure("body confirmation", result)
                    && !self.installs.is_replacing()
                {
                    self.send(&to, Message::Holdings { id, confirmations });
                }
            }
            BodyTaskResult::Listed(result) => {
                let transfers = self.jobs.log_failure("transfer listing", result);
                self.handle_listed_transfers(transfers);
            }
            BodyTaskResult::Installed(result) => {
                let progress = self.jobs.log_failure("body install", result);
                self.handle_installed_bodies(progress.unwrap_or_default());
            }
            BodyTaskResult::Released(result) => {
                let has_released = self.jobs.log_failure("body release", result);
                self.end_round(has_released == Some(true));
            }
        }
    }
}
