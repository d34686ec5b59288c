//! `applyonce horizon`, which shows and raises the horizon.

use std::fmt;

use applyonce::{Horizon, Version};
use serde::Serialize;

use crate::closing;
use crate::error::Result;
use crate::output::Output;
use crate::store::{ExistingStore, VersionOptions};

/// Show or raise the horizon, at or below which tombstones are collected and new writes refused
///
/// It never decreases. With replicas, first --promise on each, then replicate all transactions to
/// each, and only then --advance.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    /// Promise that this store makes no more writes at or below this version
    #[arg(long, value_name = "VERSION", conflicts_with = "advance")]
    promise: Option<u64>,
    /// Declare that the store has every write at or below this version that it will ever receive
    #[arg(long, value_name = "VERSION")]
    advance: Option<u64>,
    #[command(flatten)]
    versions: VersionOptions,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let Some(version) = self.promise.or(self.advance).map(Version) else {
            return output.write_report(&Report(self.store.open()?.status()?.horizon));
        };
        let store = self.store.open_with(|builder| self.versions.configure(builder))?;
        if self.advance.is_some() {
            store.advance_horizon(version)?;
        } else {
            store.promise_horizon(version)?;
        }
        closing::run_maintenance(&store);
        let report = Report(store.status()?.horizon);
        closing::close_and_report(store, report, output)
    }
}

#[derive(Serialize)]
pub struct Report(pub Horizon);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Horizon { promised, effective, collected, .. } = self.0;
        match effective {
            Some(version) => write!(f, "version {version}")?,
            None => f.write_str("none, so tombstones are kept")?,
        }
        if let Some(version) = collected {
            write!(f, "; collected up to {version}")?;
        }
        if let Some(version) = promised
            && promised > effective
        {
            write!(f, "; promised up to {version}")?;
        }
        Ok(())
    }
}
