//! Incremental exchange of receipts with one peer. The peer's receipts are stored as their
//! difference from this node's.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use applyonce::integration::count_log_keys;
use applyonce::{Identity, LogKey, Receipts};
use serde::{Deserialize, Serialize};

const PAGE_BYTES: usize = 512 << 10;
/// The encoded size of an interval, at most, without its origin.
const INTERVAL_BYTES: usize = 22;
const MAX_PAGES_IN_FLIGHT: usize = 16;

/// Receipts whose delivery the receiver has not yet confirmed.
#[derive(Serialize, Deserialize)]
pub struct ReceiptPage {
    pub receipts: Receipts,
    /// Whether these and the confirmed pages of this session are all that the sender holds.
    pub is_complete: bool,
}

/// Every `held` parameter is this node's receipts, as of the last [`add_local`](Self::add_own).
pub struct ReceiptExchange {
    /// What this node holds and the peer is not known to.
    local_only: Receipts,
    /// What the peer holds and this node does not.
    remote_only: Receipts,
    /// The cached numbers of log keys in `local_only` and `remote_only`, which gauges read often.
    local_only_count: u128,
    remote_only_count: u128,
    /// The local receipts whose delivery the peer has not confirmed.
    unreported: Receipts,
    /// The pages that await confirmation, each with the number of its status.
    in_flight: VecDeque<(u64, Receipts)>,
    /// The status number of a full page in flight, which is resent only once it is known to be
    /// lost.
    full_page_number: Option<u64>,
}

impl ReceiptExchange {
    pub fn new(held: &Receipts) -> Self {
        Self {
            local_only: held.clone(),
            remote_only: Receipts::default(),
            local_only_count: count_keys(held),
            remote_only_count: 0,
            unreported: Receipts::default(),
            in_flight: VecDeque::new(),
            full_page_number: None,
        }
    }

    pub fn local_only(&self) -> &Receipts {
        &self.local_only
    }

    pub fn remote_only(&self) -> &Receipts {
        &self.remote_only
    }

    /// Returns the numbers of log keys in `local_only` and `remote_only`.
    pub fn get_key_counts(&self) -> [u64; 2] {
        [self.local_only_count, self.remote_only_count]
            .map(|count| count.try_into().unwrap_or(u64::MAX))
    }

    /// Whether the peer is known to hold `identity`.
    pub fn contains(&self, held: &Receipts, Identity { origin, log_key }: &Identity) -> bool {
        let is_shared =
            held.contains(origin, *log_key) && !self.local_only.contains(origin, *log_key);
        is_shared || self.remote_only.contains(origin, *log_key)
    }

    /// Records receipts that are new to this node.
    pub fn add_local(&mut self, added: &Receipts) {
        let lacking = added.without(&self.remote_only);
        self.local_only_count += count_keys(&lacking);
        self.remote_only_count -= count_keys(added) - count_keys(&lacking);
        self.local_only.extend(lacking.iter());
        self.remote_only.remove_all(added);
        self.unreported.extend(added.iter());
    }

    /// Records receipts that the peer holds durably.
    pub fn add_remote(&mut self, held: &Receipts, theirs: &Receipts) {
        self.local_only_count -= count_keys(theirs) - count_keys(&theirs.without(&self.local_only));
        self.local_only.remove_all(theirs);
        let missing = theirs.without(held).without(&self.remote_only);
        self.remote_only_count += count_keys(&missing);
        self.remote_only.extend(missing.iter());
    }

    /// Resends all receipts, to a peer that has reset its state.
    pub fn restart_reports(&mut self, held: &Receipts) {
        self.unreported = held.clone();
        self.in_flight.clear();
        self.full_page_number = None;
    }

    /// The page for the status `status_number`.
    pub fn create_page(&mut self, status_number: u64) -> Option<ReceiptPage> {
        if self.full_page_number.is_some() {
            return None;
        }
        let mut byte_count = 0;
        let fits = |(origin, _): &(&applyonce::Origin, RangeInclusive<LogKey>)| {
            byte_count += origin.len() + INTERVAL_BYTES;
            byte_count <= PAGE_BYTES
        };
        let receipts: Receipts = self.unreported.iter().take_while(fits).collect();
        let is_complete = byte_count <= PAGE_BYTES;
        if !is_complete {
            self.full_page_number = Some(status_number);
        }
        if !receipts.is_empty() {
            if self.in_flight.len() == MAX_PAGES_IN_FLIGHT {
                self.in_flight.pop_front();
            }
            self.in_flight.push_back((status_number, receipts.clone()));
        }
        Some(ReceiptPage { receipts, is_complete })
    }

    /// The peer has seen the status `status_number`, and the page of the status `page_number`.
    /// Returns whether the next page should be sent at once.
    pub fn confirm_page(&mut self, status_number: u64, page_number: u64) -> bool {
        while let Some((number, receipts)) =
            self.in_flight.pop_front_if(|(number, _)| *number <= status_number)
        {
            if number == page_number {
                self.unreported.remove_all(&receipts);
            }
        }
        self.full_page_number.take_if(|number| *number <= status_number).is_some()
    }
}

fn count_keys(receipts: &Receipts) -> u128 {
    receipts.iter().map(|(origin, keys)| count_log_keys(origin, &keys)).sum()
}
