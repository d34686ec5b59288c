//! The identities of local transactions.

use applyonce_audit::{Identity, LogKey, Origin, Version};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::commit_log::CommitLog;
use crate::error::Result;
use crate::model::{RANDOMIZED_ROOT, Settings, Time, build_local_origin, build_randomized_key};

/// The origin and the last log key of this node's writes.
///
/// The origin is new after each open, so a store that was restored or copied cannot reuse an
/// identity.
#[derive(Clone, Default)]
pub struct LocalSequence {
    origin: Option<Origin>,
    /// `None` until the origin's first commit.
    last_key: Option<LogKey>,
    is_randomized: bool,
    /// The base version of the last local transaction.
    last_version: Option<Version>,
}

impl LocalSequence {
    /// Returns the identity and the `prev` of the next transaction.
    pub(super) fn next_identity(
        &mut self,
        commit_log: &mut CommitLog,
        settings: &Settings,
        now: Time,
    ) -> Result<(Identity, Option<LogKey>)> {
        loop {
            let origin = match &self.origin {
                Some(origin) => origin.clone(),
                None => {
                    let origin = build_local_origin(&settings.node, settings.draw_random()?);
                    self.last_key = commit_log.received_up_to(&origin, LogKey(u64::MAX))?;
                    self.origin.insert(origin).clone()
                }
            };
            // A machine that was rolled back can receive later log keys of its own origin from its
            // peers, and must then start a new origin.
            let is_latest = commit_log.received_up_to(&origin, LogKey(u64::MAX))? <= self.last_key;
            if is_latest && let Some((log_key, prev)) = self.choose_key(settings, now)? {
                return Ok((Identity { origin, log_key }, prev));
            }
            self.drop_origin();
        }
    }

    fn choose_key(
        &self,
        settings: &Settings,
        now: Time,
    ) -> Result<Option<(LogKey, Option<LogKey>)>> {
        if !self.is_randomized {
            return Ok(Some((self.last_key.unwrap_or_default().next(), None)));
        }
        // The clock separates the branches if the system does not reseed after a rollback.
        let random = xxh3_64_with_seed(&now.0.to_le_bytes(), settings.draw_random()?);
        let prev = self.last_key.unwrap_or(RANDOMIZED_ROOT);
        Ok(build_randomized_key(prev, random).map(|log_key| (log_key, Some(prev))))
    }

    pub fn last_version(&self) -> Option<Version> {
        self.last_version
    }

    /// Records that a local transaction has been committed with `base_version`.
    pub fn record_version(&mut self, base_version: Version) {
        self.last_version = Some(base_version);
    }

    /// Records that the next identity, which has `log_key`, has been committed.
    pub fn record_log_key(&mut self, log_key: LogKey) {
        self.last_key = Some(log_key);
    }

    /// Starts a new origin, whose log keys are randomized, as are those of all later ones.
    pub fn start_randomized_origin(&mut self) {
        self.is_randomized = true;
        self.drop_origin();
    }

    pub(super) fn drop_origin(&mut self) {
        self.origin = None;
    }
}
