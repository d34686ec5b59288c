//! The host's commands, and committing them through an ordered source.

use applyonce::{Draft, Op, Source, Store};
use serde::{Deserialize, Serialize};

use crate::position::Position;
use crate::{Error, Result};

/// The origin of every transaction. An entry's log key and version are its Raft index plus one.
pub const ORIGIN: &str = "raft";

/// The payload of an entry in the host's Raft log: the `D` of its type configuration.
pub trait Command: Send + 'static {
    /// The response to the client. Blank and membership entries respond with the default.
    type Output: Default + Send + 'static;

    /// Reads the store, and makes the entry's writes.
    ///
    /// It must be deterministic. It may use a record's fields and whether the record
    /// [exists](applyonce::Record::exists). It must not use a clock, or a record's revision, stamp
    /// or state, because each replica collects tombstones and stamps independently.
    ///
    /// # Errors
    ///
    /// After [`Error::abort`](applyonce::Error::abort), or a write that exceeds a limit, the client
    /// receives [`Refused`]. Any other error stops the node.
    fn apply(self, draft: &mut Draft) -> applyonce::Result<Self::Output>;
}

/// The response to an entry: the `R` of the host's type configuration.
pub type Answer<T> = Result<T, Refused>;

/// The entry is committed, but none of its writes took effect, on any replica.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the command was refused: {reason}")]
pub struct Refused {
    /// The message of the command's error.
    pub reason: String,
}

/// A committed Raft entry. Blank and membership entries have no command.
pub struct CommittedEntry<D> {
    pub position: Position,
    pub command: Option<D>,
}

/// Commits each of `entries` as one transaction, and waits for the sync only after the last.
pub fn commit_entries<D: Command>(
    store: &Store,
    source: &mut Source,
    entries: Vec<CommittedEntry<D>>,
) -> Result<Vec<Answer<D::Output>>> {
    let mut responses = Vec::with_capacity(entries.len());
    for CommittedEntry { position, command } in entries {
        let response = match submit_entry(source, &position, command) {
            Ok(output) => Ok(output),
            // These errors are deterministic. Returning one would stop every replica at each start.
            Err(Error::Store(
                cause @ (applyonce::Error::Invalid(_) | applyonce::Error::Aborted(_)),
            )) => {
                source.flush()?;
                *source = store.source(ORIGIN)?;
                submit_entry::<D>(source, &position, None)?;
                Err(Refused { reason: cause.to_string() })
            }
            Err(error) => return Err(error),
        };
        responses.push(response);
    }
    source.flush()?;
    Ok(responses)
}

fn submit_entry<D: Command>(
    source: &mut Source,
    position: &Position,
    command: Option<D>,
) -> Result<D::Output> {
    // Stays `None` if `source` skips the entry as a duplicate.
    let mut output = None;
    source.submit_with(position.log_key(), |draft| {
        output = Some(match command {
            Some(command) => command.apply(draft)?,
            None => D::Output::default(),
        });
        // The effect of such a write would depend on this replica's horizon.
        if draft
            .writes()
            .any(|write| write.version.is_some() || matches!(write.op, Op::Erased { .. }))
        {
            return Err(applyonce::Error::abort("a command cannot give a write its own version"));
        }
        position.save(draft)
    })?;
    output.ok_or(Error::AlreadyApplied(position.index))
}
