//! `applyonce retention`, which shows and sets the log's retention.

use std::fmt;

use applyonce::{Hold, Retention, RetentionStatus};
use applyonce_server::store::check_not_read_only;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::closing;
use crate::error::{Error, Result};
use crate::output::Output;
use crate::store::ExistingStore;

/// Show or set how much of its log a store keeps
///
/// The setting is saved in the store. A lower one prunes the oldest segments immediately.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    /// Prune the log to this size
    #[arg(long)]
    bytes: Option<u64>,
    /// The size up to which cursors can hold back pruning
    #[arg(long, value_name = "BYTES")]
    cap_bytes: Option<u64>,
    /// Keep the whole log, indefinitely
    #[arg(long, conflicts_with_all = ["bytes", "cap_bytes"])]
    everything: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let current = self.store.open()?.status()?.retention;
        let Some(requested) = self.get_requested_setting(current.setting)? else {
            return output.write_report(&Report(current));
        };
        let store = self.store.open_with(|builder| builder.retention(requested))?;
        check_not_read_only(&store)?;
        closing::run_maintenance(&store);
        let report = Report(store.status()?.retention);
        closing::close_and_report(store, report, output)
    }

    /// Returns `None` if no option changes the setting.
    fn get_requested_setting(&self, current: Retention) -> Result<Option<Retention>> {
        if self.bytes.is_none() && self.cap_bytes.is_none() {
            return Ok(self.everything.then_some(Retention::EVERYTHING));
        }
        let bytes = self.bytes.unwrap_or(current.bytes);
        let cap_bytes = self.cap_bytes.unwrap_or(current.cap_bytes.max(bytes));
        if cap_bytes < bytes {
            return Err(Error::Message(
                "--cap-bytes is below the size to prune to; lower --bytes too",
            ));
        }
        Ok(Some(Retention { bytes, cap_bytes }))
    }
}

#[derive(Serialize)]
pub struct Report(pub RetentionStatus);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let RetentionStatus { setting, log_bytes, held_by, .. } = &self.0;
        let format_size = |bytes| match bytes {
            u64::MAX => "any size".into(),
            bytes => HumanBytes(bytes).to_string(),
        };
        let [current, kept, cap] = [*log_bytes, setting.bytes, setting.cap_bytes].map(format_size);
        write!(f, "{current} of log; keeps {kept}, or {cap} for a cursor")?;
        match held_by {
            Some(Hold::Cursor(name)) => write!(f, "; held by cursor {name:?}"),
            Some(Hold::Backup) => f.write_str("; held by a running backup"),
            Some(Hold::Checkpoint) => f.write_str("; held until the next checkpoint"),
            None => Ok(()),
        }
    }
}
