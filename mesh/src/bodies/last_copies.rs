//! Checking that a member's store is not the only one with some body. That requires that a
//! resident that remains has reported that it lacks no body, and that the record has not moved since.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use applyonce::integration::get_origin_node;
use applyonce::{Op, Position, Receipts, Record, Store, View};

use crate::hash::hash_key;
use crate::{Error, Result};

/// Tracks up to where a peer is known to hold the bodies that it is a resident for.
#[derive(Default)]
pub struct BodyWatermark {
    /// The peer lacked no body when it held every transaction before this position of the log.
    pub held_before: Option<Position>,
    /// The next such position, when it was read, and the receipts that the peer has yet to report.
    next: Option<(Position, Duration, Receipts)>,
}

impl BodyWatermark {
    /// `unreported` is what the peer is not known to hold of the log before `position`.
    pub fn start_if_idle(&mut self, position: Position, now: Duration, unreported: &Receipts) {
        self.next.get_or_insert_with(|| (position, now, unreported.clone()));
    }

    pub fn record_receipts(&mut self, reported: &Receipts) {
        if let Some((_, _, unreported)) = &mut self.next {
            unreported.remove_all(reported);
        }
    }

    /// Handles a status that the peer created after the local time `sent_at`, and lacking no body.
    pub fn record_complete_status(&mut self, sent_at: Duration) {
        let reached =
            self.next.take_if(|(_, since, unreported)| *since <= sent_at && unreported.is_empty());
        if let Some((position, ..)) = reached {
            self.held_before = Some(position);
        }
    }
}

/// A check that reads every record, so run it on a thread that may block.
#[derive(Debug)]
pub struct LastCopyCheck {
    pub(crate) store: Store,
    /// The member whose store is to be lost.
    pub(crate) member: String,
    /// The [`BodyWatermark::held_before`] of each other reachable peer that has one.
    pub(crate) watermarks: BTreeMap<String, Position>,
}

impl LastCopyCheck {
    /// Runs the check.
    ///
    /// # Errors
    /// [`Error::OnlyCopy`], or the store's errors.
    pub fn run(self) -> Result<()> {
        let view = self.store.view();
        if !view.may_have_residency()? && !view.may_lack_bodies()? {
            return Ok(());
        }
        let mut holders = Vec::new();
        for (name, position) in &self.watermarks {
            holders.extend(self.list_changes(&view, *position)?.map(|changes| (name, changes)));
        }
        let options = view.table_options()?;
        let mut record_count = 0;
        for record in view.records() {
            let record = record?;
            let key_hash = hash_key(record.table(), record.key());
            let is_unplaced_here = record.residency().is_empty() && !record.lacks_body();
            let is_held = |(name, changes): &(&String, Changes)| {
                record.residency().includes(name)
                    && !changes.relocated.contains(&key_hash)
                    && (is_unplaced_here || !changes.written.contains(&key_hash))
            };
            let is_cache = options.get(record.table()).is_some_and(|table| table.is_cache());
            if !is_cache && !holders.iter().any(is_held) && self.needs_holder(&view, &record)? {
                record_count += 1;
            }
        }
        if record_count == 0 {
            return Ok(());
        }
        Err(Error::OnlyCopy { member: self.member, record_count })
    }

    /// Whether the body of `record` must be on a peer other than `member`.
    fn needs_holder(&self, view: &View, record: &Record) -> Result<bool> {
        if self.member != self.store.node() {
            return Ok(record.lacks_body());
        }
        if !record.lacks_body() {
            return Ok(true);
        }
        Ok(view.export_body(&view.request_body(record.table(), record.key())?)?.is_some())
    }

    /// Reads the log from `first` to the position of `view`. Returns `None` if it has been pruned.
    fn list_changes(&self, view: &View, first: Position) -> Result<Option<Changes>> {
        let last = view.position()?;
        let mut changes = Changes::default();
        for logged in self.store.read_log_from(first).without_large_values() {
            let logged = match logged {
                Err(applyonce::Error::NeedsSnapshot { .. }) => return Ok(None),
                logged => logged?,
            };
            if logged.position > last {
                break;
            }
            // Any other origin keeps its writes until the residents have confirmed them.
            let is_from_member = get_origin_node(logged.transaction.header().origin) == self.member;
            for write in logged.transaction.writes() {
                let key_hash = hash_key(write.table, write.key);
                if matches!(write.op, Op::Relocate(_)) {
                    changes.relocated.insert(key_hash);
                } else if is_from_member {
                    changes.written.insert(key_hash);
                }
            }
        }
        Ok(Some(changes))
    }
}

/// The hashes of the keys that a peer's watermark does not cover.
#[derive(Default)]
struct Changes {
    relocated: BTreeSet<u64>,
    written: BTreeSet<u64>,
}
