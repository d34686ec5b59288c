//! What the sender and receiver keep of a batch until it is acknowledged.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use applyonce::{Header, Identity, LogKey, Origin, Receipts};

use crate::Error;
use crate::message::Incarnation;

const SEARCHED_ORIGINS: usize = 8;

#[derive(Default)]
pub struct BatchContents {
    /// The sorted indexes of the transactions that were sent as projections.
    pub projected: Vec<u32>,
    origins: Vec<Origin>,
    /// For each transaction, the index of its origin and the log keys that it covers.
    log_key_ranges: Vec<Option<(usize, RangeInclusive<LogKey>)>>,
}

impl BatchContents {
    /// Adds the next transaction; `None` if its header cannot be read.
    pub fn push(&mut self, header: Option<Header>) {
        self.log_key_ranges.push(header.map(|header| {
            // A batch can have thousands of origins, so only the latest few are searched.
            let mut recent = self.origins.iter().enumerate().rev().take(SEARCHED_ORIGINS);
            let known = recent.find(|(_, known)| ***known == *header.origin);
            let index = known.map(|(index, _)| index).unwrap_or_else(|| {
                self.origins.push(header.origin.into());
                self.origins.len() - 1
            });
            (index, header.covers_from()..=header.log_key)
        }));
    }

    /// The identity of the `index`th transaction, and the log keys that it covers.
    pub fn transaction(&self, index: u32) -> Option<(Identity, RangeInclusive<LogKey>)> {
        let (origin, keys) = self.log_key_ranges.get(index as usize)?.clone()?;
        Some((Identity { origin: self.origins[origin].clone(), log_key: *keys.end() }, keys))
    }

    /// Returns the receipts of all transactions except those at the sorted indexes `rejected`.
    pub fn to_receipts(&self, rejected: &[u32]) -> Receipts {
        let accepted = (0..)
            .zip(&self.log_key_ranges)
            .filter(|(index, _)| rejected.binary_search(index).is_err());
        let log_key_ranges = accepted.filter_map(|(_, log_key_ranges)| log_key_ranges.clone());
        let mut receipts = Receipts::default();
        receipts.insert_all(log_key_ranges.map(|(origin, keys)| (&*self.origins[origin], keys)));
        receipts
    }
}

/// A received batch that has not been acknowledged.
pub struct InboundBatch {
    pub from: String,
    pub incarnation: Incarnation,
    pub number: u64,
    pub contents: BatchContents,
    /// The errors of the transactions that were not submitted, by index.
    pub skipped: BTreeMap<u32, Error>,
}
