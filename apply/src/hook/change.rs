//! The argument of a hook.

use crate::record::Record;

/// One record before and after a transaction.
#[derive(Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// The record before.
    pub old: &'a Record,
    /// The record after all of the transaction's writes on it.
    pub new: &'a Record,
    /// Whether the key was forgotten. If a later write supersedes the forget, `old` and `new` are
    /// equal.
    pub is_forget: bool,
    pub(crate) cause: Cause,
}

impl Change<'_> {
    /// Whether a local write made the change. Only then should a hook enforce a constraint, such as
    /// a unique index: a replicated transaction has already committed elsewhere.
    pub fn is_local(&self) -> bool {
        self.cause == Cause::Local
    }

    /// Whether no write made the change, but the clock reached the record's expiry, or was set back
    /// to before it.
    pub fn is_expiry(&self) -> bool {
        self.cause == Cause::Expiry
    }
}

/// Where a change comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Local,
    Replicated,
    /// Replicated, from a store that has already checked its versions against a clock.
    Admitted,
    Backfill,
    Expiry,
    /// This node has gained or dropped a body.
    Transfer,
    /// The install of a snapshot.
    Install,
}
