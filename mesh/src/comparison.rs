//! Comparing two members' records during concurrent writes.
//!
//! Each member opens a view, and waits until it holds every transaction of the other's view. Its
//! log after its own view then contains every key on which the other's view can be ahead. Both
//! exclude those keys, and must agree on the rest. They exchange digests of key hash ranges, split
//! the ranges that differ, and finally list the keys of a few small ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use applyonce::{Op, Position, Receipts, Store, Version, View};
use serde::{Deserialize, Serialize};

use crate::hash::hash_key;
use crate::{DivergentKey, Stuck};

/// With more changed keys than this, the comparison fails and is retried.
const MAX_CHANGED_KEYS: usize = 65_536;
const MAX_LISTED_KEYS: u64 = 256;
/// Each level splits a range into 256.
const BITS_PER_LEVEL: u32 = 8;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExcludedKeys {
    pub key_hashes: BTreeSet<u64>,
    truncated_tables: BTreeSet<String>,
    /// The records with an expiry up to this version.
    expired_through: Version,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RangeDigest {
    key_count: u64,
    hash_sum: u64,
}

/// One side's result of one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    Excluded(ExcludedKeys),
    /// The digests, indexed by the prefix of the key hash.
    Ranges(BTreeMap<u64, RangeDigest>),
    /// Tables, keys and the hashes of their records.
    Keys(BTreeSet<(String, Vec<u8>, u128)>),
}

/// The state of a comparison, as sent in a status.
#[derive(Serialize, Deserialize)]
pub struct ComparisonReport {
    pub round: u64,
    received_count: u64,
    /// The index and result of the first step that the receiver has not acknowledged.
    step: Option<(u64, Step)>,
    has_failed: bool,
}

/// The work of one step, for a job.
pub enum Scan {
    Log { view: View, first: Position, end: Position, excluded: ExcludedKeys },
    Records { view: View, excluded: ExcludedKeys, ranges: Ranges, lists_keys: bool },
}

/// The key hashes that start with one of `prefixes`, which have `bit_count` bits.
pub struct Ranges {
    bit_count: u32,
    prefixes: BTreeSet<u64>,
}

pub enum Progress {
    Waiting,
    Scan(Box<Scan>),
    /// The keys that differ.
    Finished(BTreeSet<DivergentKey>),
}

pub struct Comparison {
    pub round: u64,
    pub started_at: Duration,
    /// `None` once it has finished or failed.
    view: Option<View>,
    first_position: Position,
    /// The receipts that the peer held after opening its view, and this node still lacks.
    pub awaited: Option<Receipts>,
    own_steps: Vec<Step>,
    peer_steps: Vec<Step>,
    acknowledged_count: u64,
    is_scanning: bool,
    has_failed: bool,
}

impl Comparison {
    pub fn start(store: &Store, peer: &str, round: u64, now: Duration) -> applyonce::Result<Self> {
        let view = store.view().compared_with(peer);
        Ok(Self {
            round,
            started_at: now,
            first_position: view.position()?.next(),
            view: Some(view),
            awaited: None,
            own_steps: Vec::new(),
            peer_steps: Vec::new(),
            acknowledged_count: 0,
            is_scanning: false,
            has_failed: false,
        })
    }

    pub fn is_running(&self) -> bool {
        self.view.is_some()
    }

    pub fn is_awaiting_receipts(&self) -> bool {
        self.is_running() && self.own_steps.is_empty() && !self.is_scanning
    }

    pub fn mark_failed(&mut self) {
        self.has_failed |= self.view.take().is_some();
    }

    pub fn create_report(&self) -> ComparisonReport {
        let next_step = if self.has_failed {
            None
        } else {
            self.own_steps.get(self.acknowledged_count as usize)
        };
        ComparisonReport {
            round: self.round,
            received_count: self.peer_steps.len() as u64,
            step: next_step.map(|step| (self.acknowledged_count, step.clone())),
            has_failed: self.has_failed,
        }
    }

    /// Returns whether `report` had a new step, which must be acknowledged.
    pub fn merge_report(&mut self, report: ComparisonReport) -> bool {
        self.acknowledged_count = report.received_count;
        if report.has_failed {
            self.mark_failed();
        }
        let step = report.step.filter(|(index, _)| *index == self.peer_steps.len() as u64);
        let Some((_, step)) = step else { return false };
        self.peer_steps.push(step);
        true
    }

    /// Records the result of the scan that [`advance`](Self::advance) requested.
    pub fn finish_scan(&mut self, step: Option<Step>) {
        self.is_scanning = false;
        match step {
            Some(step) => self.own_steps.push(step),
            None => self.mark_failed(),
        }
    }

    /// `end` is the end of this node's log, and `list_forgets` hashes the keys being forgotten.
    pub fn advance(
        &mut self,
        end: Position,
        list_forgets: impl FnOnce() -> BTreeSet<u64>,
    ) -> Progress {
        if self.is_scanning || !self.is_running() {
            return Progress::Waiting;
        }
        let progress = if !self.own_steps.is_empty() {
            self.compare_last_steps()
        } else if self.awaited.as_ref().is_some_and(Receipts::is_empty)
            && let Some(view) = self.view.clone()
        {
            let excluded = ExcludedKeys {
                key_hashes: list_forgets(),
                truncated_tables: BTreeSet::new(),
                expired_through: view.expired_through(),
            };
            Progress::Scan(Box::new(Scan::Log { view, first: self.first_position, end, excluded }))
        } else {
            Progress::Waiting
        };
        match progress {
            Progress::Waiting => {}
            Progress::Scan(_) => self.is_scanning = true,
            Progress::Finished(_) => self.view = None,
        }
        progress
    }

    fn compare_last_steps(&mut self) -> Progress {
        let index = self.own_steps.len() - 1;
        let Some(peer_step) = self.peer_steps.get(index) else { return Progress::Waiting };
        let bit_count = BITS_PER_LEVEL * index as u32;
        match (&self.own_steps[index], peer_step) {
            (Step::Excluded(_), Step::Excluded(_)) => {
                self.plan_scan(Ranges { bit_count, prefixes: [0].into() }, false)
            }
            (Step::Ranges(ours), Step::Ranges(theirs)) => {
                let mut prefixes: BTreeSet<_> = ours.keys().chain(theirs.keys()).copied().collect();
                prefixes.retain(|prefix| ours.get(prefix) != theirs.get(prefix));
                let prefixes: BTreeSet<_> = prefixes.into_iter().take(Stuck::MAX_LISTED).collect();
                if prefixes.is_empty() {
                    return Progress::Finished(BTreeSet::new());
                }
                let digests =
                    prefixes.iter().flat_map(|prefix| [ours.get(prefix), theirs.get(prefix)]);
                let key_count =
                    digests.flatten().map(|digest| digest.key_count).fold(0, u64::saturating_add);
                let lists_keys = key_count <= MAX_LISTED_KEYS || bit_count == u64::BITS;
                self.plan_scan(Ranges { bit_count, prefixes }, lists_keys)
            }
            (Step::Keys(ours), Step::Keys(theirs)) => {
                let keys = ours.symmetric_difference(theirs).cloned();
                Progress::Finished(
                    keys.map(|(table, key, _)| DivergentKey { table, key }).collect(),
                )
            }
            _ => {
                self.mark_failed();
                Progress::Waiting
            }
        }
    }

    fn plan_scan(&self, ranges: Ranges, lists_keys: bool) -> Progress {
        let Some(view) = &self.view else { return Progress::Waiting };
        let mut excluded = ExcludedKeys::default();
        for step in [self.own_steps.first(), self.peer_steps.first()] {
            if let Some(Step::Excluded(keys)) = step {
                excluded.key_hashes.extend(&keys.key_hashes);
                excluded.truncated_tables.extend(keys.truncated_tables.iter().cloned());
                excluded.expired_through = excluded.expired_through.max(keys.expired_through);
            }
        }
        let view = view.expire_through(excluded.expired_through);
        Progress::Scan(Box::new(Scan::Records { view, excluded, ranges, lists_keys }))
    }
}

impl Scan {
    /// Returns `None` if more than `MAX_CHANGED_KEYS` keys have changed or have a pending
    /// transfer.
    pub fn run(self, store: &Store) -> applyonce::Result<Option<Step>> {
        match self {
            Self::Log { view, first, end, mut excluded } => {
                let Some(transfers) = view.list_transfer_keys(MAX_CHANGED_KEYS + 1)? else {
                    return Ok(None);
                };
                excluded
                    .key_hashes
                    .extend(transfers.iter().map(|(table, key)| hash_key(table, key)));
                if excluded.key_hashes.len() > MAX_CHANGED_KEYS {
                    return Ok(None);
                }
                scan_log(store, first, end, excluded)
            }
            Self::Records { view, excluded, ranges, lists_keys } => {
                scan_records(&view, &excluded, &ranges, lists_keys).map(Some)
            }
        }
    }
}

fn scan_log(
    store: &Store,
    first: Position,
    end: Position,
    mut excluded: ExcludedKeys,
) -> applyonce::Result<Option<Step>> {
    for logged in store.read_log_from(first).without_large_values() {
        let logged = logged?;
        if logged.position >= end {
            break;
        }
        for write in logged.transaction.writes() {
            if write.op == Op::Truncate {
                excluded.truncated_tables.insert(write.table.into());
            } else {
                excluded.key_hashes.insert(hash_key(write.table, write.key));
            }
        }
        if excluded.key_hashes.len() > MAX_CHANGED_KEYS {
            return Ok(None);
        }
    }
    Ok(Some(Step::Excluded(excluded)))
}

fn scan_records(
    view: &View,
    excluded: &ExcludedKeys,
    ranges: &Ranges,
    lists_keys: bool,
) -> applyonce::Result<Step> {
    let get_prefix = |hash: u64, bit_count: u32| hash.unbounded_shr(u64::BITS - bit_count);
    let mut digests = BTreeMap::<_, RangeDigest>::new();
    let mut keys = BTreeSet::new();
    for entry in view.key_hashes() {
        let entry = entry?;
        let key_hash = hash_key(&entry.table, &entry.key);
        if !ranges.prefixes.contains(&get_prefix(key_hash, ranges.bit_count))
            || excluded.key_hashes.contains(&key_hash)
            || excluded.truncated_tables.contains(&entry.table)
        {
            continue;
        }
        if lists_keys {
            keys.insert((entry.table, entry.key, entry.hash));
        } else {
            let prefix = get_prefix(key_hash, ranges.bit_count + BITS_PER_LEVEL);
            let digest = digests.entry(prefix).or_default();
            digest.key_count += 1;
            digest.hash_sum = digest.hash_sum.wrapping_add(entry.hash as u64);
        }
    }
    Ok(if lists_keys { Step::Keys(keys) } else { Step::Ranges(digests) })
}
