//! A store's status as text.

use std::fmt;

use applyonce::changes::ChangeStatus;
use applyonce::residency::CacheStatus;
use applyonce::{Position, Status};
use indicatif::HumanBytes;
use serde::Serialize;

use crate::commands::index::IndexLine;
use crate::commands::{horizon, retention};
use crate::output;

#[derive(Serialize)]
pub struct Report<'a>(pub &'a Status);

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let status = self.0;
        let mut write_row =
            |name: &str, value: &dyn fmt::Display| writeln!(f, "{name:<16} {value}");
        write_row("node", &status.node.escape_debug())?;
        write_row("engine", &status.engine)?;
        match (status.first_position, status.last_position) {
            (first, last) if first > last => write_row("log", &"empty")?,
            (first, last) => write_row("log", &format_args!("positions {first} to {last}"))?,
        }
        if status.complete_from > Position(1) {
            write_row("complete from", &format_args!("position {}", status.complete_from))?;
        }
        write_row("retention", &retention::Report(status.retention.clone()))?;
        for (name, next) in &status.cursors {
            let is_pruned = *next < status.complete_from;
            let suffix = if is_pruned { ", and needs a snapshot" } else { "" };
            write_row("cursor", &format_args!("{name:?} is at position {next}{suffix}"))?;
        }
        if let Some(changes) = &status.changes {
            let ChangeStatus { first_position, next_position, retained_bytes, .. } = changes;
            let size = HumanBytes(*retained_bytes);
            write_row(
                "changes",
                &format_args!("{size}, from position {first_position} to {next_position}"),
            )?;
            for (name, position) in &changes.cursors {
                let suffix =
                    if position < first_position { ", which is no longer retained" } else { "" };
                write_row(
                    "change cursor",
                    &format_args!("{name:?} is at position {position}{suffix}"),
                )?;
            }
        }
        write_row("version unit", &status.version_unit)?;
        write_row("highest version", &status.highest_version)?;
        write_row("horizon", &horizon::Report(status.horizon))?;
        let since = status.oldest_pending_forget.map(|time| format!(", the oldest since {time}"));
        let since = since.unwrap_or_default();
        write_row("pending forgets", &format_args!("{}{since}", status.pending_forgets))?;
        if status.purge_waits_for_transfer {
            write_row("purge", &"waits for a backup, snapshot or install")?;
        }
        for (name, version) in &status.hooks {
            write_row("hook", &format_args!("{name:?}, version {version}"))?;
        }
        for index in &status.indexes {
            write_row("index", &IndexLine(index))?;
        }
        for cache in &status.caches {
            write_row("cache", &format_cache(cache))?;
        }
        if let Some(reason) = &status.read_only {
            write_row("read only", reason)?;
        }
        let mut receipts = status.receipts.iter();
        for (origin, keys) in receipts.by_ref().take(output::MAX_LISTED_INTERVALS) {
            write_row("received", &output::format_log_keys(origin, &keys))?;
        }
        match receipts.count() {
            0 => Ok(()),
            remaining => {
                write_row("received", &format_args!("{remaining} more, which --json lists"))
            }
        }
    }
}

fn format_cache(cache: &CacheStatus) -> String {
    let [used, budget] = [cache.used_bytes, cache.budget_bytes].map(HumanBytes);
    let records = output::format_count(cache.record_count, "record");
    let suffix = if cache.is_counting { ", and is still counting" } else { "" };
    format!("{:?} uses {used} of {budget}, in {records}{suffix}", cache.table)
}
