//! A token's payload: which shards a delegate may read, when, and under which generation.

use std::time::Duration;

use applyonce::Time;
use serde::{Deserialize, Serialize};

use crate::Generation;
use crate::path::path_covers;

/// A kind of delegated read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Operation {
    /// One record.
    Get,
    /// A range of records.
    Scan,
    /// One record's logged writes.
    History,
    /// A stream of the shard's writes.
    Feed,
}

impl Operation {
    /// Every operation.
    pub const ALL: [Self; 4] = [Self::Get, Self::Scan, Self::History, Self::Feed];
}

/// The operations that a token allows on the shards under one path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    /// A shard's name, or its leading segments: `orders/v3` does not cover `orders/v30`.
    pub path: String,
    /// The allowed operations.
    pub operations: Vec<Operation>,
}

/// The payload of a token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claims {
    /// The organisation that signed the token.
    #[serde(rename = "iss")]
    pub issuer: String,
    /// The audience of the fence that may accept the token.
    #[serde(rename = "aud")]
    pub audience: String,
    /// The delegate's name, which the fence does not check.
    #[serde(rename = "sub", default, skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
    /// The shards and operations that the token allows.
    pub scope: Vec<Scope>,
    /// The start of the validity period, inclusive.
    #[serde(rename = "nbf")]
    pub not_before: Time,
    /// The end of the validity period, exclusive.
    #[serde(rename = "exp")]
    pub expires_at: Time,
    /// The generation that the token was issued under.
    pub epoch: Generation,
}

impl Claims {
    /// Creates claims with an empty scope, valid for `lifetime` from `now`. Signing truncates the
    /// times to milliseconds.
    pub fn new(
        issuer: &str,
        audience: &str,
        epoch: Generation,
        now: Time,
        lifetime: Duration,
    ) -> Self {
        Self {
            issuer: issuer.into(),
            audience: audience.into(),
            subject: None,
            scope: Vec::new(),
            not_before: now,
            expires_at: add_duration(now, lifetime),
            epoch,
        }
    }

    /// Allows `operations` on the shards under `path`.
    #[must_use]
    pub fn allow(mut self, path: &str, operations: &[Operation]) -> Self {
        self.scope.push(Scope { path: path.into(), operations: operations.into() });
        self
    }

    /// Allows every kind of read on the shards under `path`.
    #[must_use]
    pub fn allow_all(self, path: &str) -> Self {
        self.allow(path, &Operation::ALL)
    }

    pub(crate) fn allows(&self, shard: &str, operation: Operation) -> bool {
        self.scope
            .iter()
            .any(|scope| path_covers(&scope.path, shard) && scope.operations.contains(&operation))
    }
}

pub(crate) fn add_duration(time: Time, duration: Duration) -> Time {
    Time(time.0.saturating_add(u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)))
}
