//! Verifies a stale read against the log: on the keys read, no write in the delegate's version
//! vector has been overwritten since the token's epoch ended. An unverifiable read is refused.

use applyonce::{Error as StoreError, Logged, Op, Position, Receipts, Store, Write};
use foldhash::HashMap;

use super::{Access, Stale};
use crate::state::ShardState;
use crate::{Generation, Refusal, Result};

/// Bounds the memory of a verification. A read is refused if more of its keys have changed.
const MAX_CHANGED_KEYS: usize = 50_000;

/// Call it after the read, so that the log contains every write that the read saw.
pub fn verify_stale_read(
    store: &Store,
    shard: &ShardState,
    access: &Access,
    stale: Stale,
    is_key_read: impl Fn(&[u8]) -> bool,
) -> Result<()> {
    let violation =
        Refusal::EpochFenceViolation { epoch: stale.epoch, generation: stale.generation };
    let Some(end) = find_end_position(shard, stale.epoch) else { return Err(violation.into()) };
    let Some(vector) = access.vector else { return Err(violation.into()) };
    let affects_read = |write: &Write| {
        !matches!(write.op, Op::Publish(_))
            && shard.config.range.is_affected_by(write)
            && (write.op == Op::Truncate || is_key_read(write.key))
    };
    match is_vector_intact(store, end, vector, affects_read) {
        Ok(true) => {
            metrics::counter!("applyonce_fence_stale_reads_total").increment(1);
            Ok(())
        }
        Ok(false) | Err(StoreError::NeedsSnapshot { .. }) => Err(violation.into()),
        Err(error) => Err(error.into()),
    }
}

fn find_end_position(shard: &ShardState, epoch: Generation) -> Option<Position> {
    let ended_epochs = &shard.state.read().stored.ended_epochs;
    let (_, position) = ended_epochs.iter().find(|(ended_epoch, _)| *ended_epoch == epoch)?;
    Some(*position)
}

/// Iterates over `feed` up to the position `last`, inclusive.
pub fn read_through(
    feed: impl Iterator<Item = applyonce::Result<Logged>>,
    last: Position,
) -> impl Iterator<Item = applyonce::Result<Logged>> {
    feed.take_while(move |result| !result.as_ref().is_ok_and(|logged| logged.position > last))
}

/// Whether no write in `vector` that `affects_read` has been overwritten after the position `end`.
fn is_vector_intact(
    store: &Store,
    end: Position,
    vector: &Receipts,
    affects_read: impl Fn(&Write) -> bool,
) -> applyonce::Result<bool> {
    let last_position = store.view().position()?;
    // The position of the last change to each key.
    let mut changed_keys = HashMap::default();
    for logged in
        read_through(store.read_log_from(end.next()).without_large_values(), last_position)
    {
        let Logged { position, transaction, .. } = logged?;
        changed_keys.extend(
            transaction.writes().filter(&affects_read).map(|write| (write.key.to_vec(), position)),
        );
        // A truncate has an empty key, and changes every record.
        if changed_keys.len() > MAX_CHANGED_KEYS || changed_keys.contains_key(&[][..]) {
            return Ok(false);
        }
    }
    let Some(&last_change) = changed_keys.values().max() else { return Ok(true) };
    for logged in read_through(store.read_log_from_start().without_large_values(), last_change) {
        let Logged { position, transaction, .. } = logged?;
        let is_overwritten = |write: Write| {
            affects_read(&write)
                && (write.op == Op::Truncate || changed_keys.get(write.key) > Some(&position))
        };
        let header = transaction.header();
        if vector.contains(header.origin, header.log_key)
            && transaction.writes().any(is_overwritten)
        {
            return Ok(false);
        }
    }
    Ok(true)
}
