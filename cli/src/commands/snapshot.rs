//! `applyonce snapshot`, which creates and installs snapshots.

use std::fmt;
use std::path::PathBuf;

use applyonce::InstallMode;
use serde::Serialize;

use crate::closing;
use crate::error::Result;
use crate::export::LabelledExport;
use crate::input::Input;
use crate::output::Output;
use crate::store::CreatableStore;

/// Copy a store's records to another store, on any engine, without its log
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write the records with their stamps, tombstones, forget markers and receipts
    Create(LabelledExport),
    /// Merge a snapshot or a backup into a store, atomically
    ///
    /// The store keeps each write that the snapshot has not seen, and all its forget markers.
    Install(Install),
}

#[derive(clap::Args)]
struct Install {
    #[command(flatten)]
    store: CreatableStore,
    /// The snapshot or backup; `-` is standard input
    file: PathBuf,
    /// Drop the store's own records, receipts and log instead of merging; its forget markers are kept
    #[arg(long)]
    replace: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.action {
            Action::Create(export) => {
                export.run(output, "/v1/snapshot", |store, label, out| store.snapshot(label, out))
            }
            Action::Install(install) => install.run(output),
        }
    }
}

impl Install {
    fn run(self, output: &mut Output) -> Result {
        let snapshot = Input::new(&self.file)?.open_binary()?;
        let store = self.store.open()?;
        let mode = if self.replace { InstallMode::Replace } else { InstallMode::Merge };
        store.install(snapshot, mode)?;
        closing::finish_write(store, Report { replaced: self.replace }, output)
    }
}

#[derive(Serialize)]
struct Report {
    replaced: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = if self.replaced { "replaced" } else { "merged" };
        write!(f, "{verb} the store's contents with the snapshot")
    }
}
