//! The change feed, through the public API and on each engine.

mod asynchronous;
mod copies;
mod forgets;
mod gate;
mod positions;
mod reading;
mod retention;

use applyonce::changes::{ChangeBatch, ChangeFeed, RecordChange};
use applyonce::{Builder, Record, TableOptions};
use applyonce_tests::{Engine, TestStore};

/// Captures table `t`, with manual maintenance.
fn configure(builder: Builder) -> Builder {
    builder.table("t", TableOptions::new().capture_changes()).manual_maintenance()
}

fn open(engine: Engine) -> TestStore {
    engine.open_with(configure)
}

/// A change as `key: old -> new`, where a record is its field `v`, `erased`, or its state.
fn describe_change(change: &RecordChange) -> String {
    let describe = |record: &Record, is_erased| match record.field("v") {
        _ if is_erased => "erased".to_owned(),
        Some(value) => value.as_int().unwrap().to_string(),
        None => record.state().name().to_owned(),
    };
    let old = describe(&change.old, change.is_old_erased);
    let new = describe(&change.new, change.is_new_erased);
    let suffix = if change.is_forget { " (forget)" } else { "" };
    format!("{}: {old} -> {new}{suffix}", change.key().escape_ascii())
}

fn describe_batch(batch: &ChangeBatch) -> String {
    Vec::from_iter(batch.changes.iter().map(describe_change)).join(", ")
}

/// Describes each batch up to the current end.
fn drain(feed: &mut ChangeFeed) -> Vec<String> {
    feed.map(|batch| describe_batch(&batch.unwrap())).collect()
}
