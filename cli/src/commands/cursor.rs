//! `applyonce cursor`, which sets and removes cursors.

use std::fmt;

use applyonce::Position;
use clap::value_parser;
use serde::Serialize;

use super::log::check_position;
use crate::closing;
use crate::error::{Error, Result};
use crate::output::Output;
use crate::store::ExistingStore;

/// Set or remove a named cursor, which holds back pruning; `status` lists them
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Keep the log from this position on, up to retention's cap
    Set {
        #[command(flatten)]
        cursor: Cursor,
        /// The next position that the cursor's reader will read
        #[arg(value_parser = value_parser!(u64).range(1..))]
        position: u64,
    },
    /// Remove a log cursor, or else a change cursor, and prune what only it retained
    Remove(Cursor),
}

#[derive(clap::Args)]
struct Cursor {
    #[command(flatten)]
    store: ExistingStore,
    /// The cursor's name
    name: String,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let (cursor, position) = match self.action {
            Action::Set { cursor, position } => (cursor, Some(position)),
            Action::Remove(cursor) => (cursor, None),
        };
        // No maintenance yet: it could prune what the new cursor is to keep.
        let store = cursor.store.open()?;
        let name = cursor.name;
        let position = position.map(|position| check_position(&store, position)).transpose()?;
        if let Some(position) = position {
            // Fails if `position` is already pruned.
            store.read_log_from(position).next().transpose()?;
            store.save_cursor(&name, position)?;
        } else if store.resume_cursor(&name)?.is_some() {
            store.remove_cursor(&name)?;
        } else if !store.remove_change_cursor(&name)? {
            return Err(Error::unusable(name, "there is no such cursor; `status` lists them"));
        }
        closing::finish_write(store, Report { cursor: name, position }, output)
    }
}

#[derive(Serialize)]
struct Report {
    cursor: String,
    position: Option<Position>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.position {
            Some(position) => write!(f, "cursor {:?} is at position {position}", self.cursor),
            None => write!(f, "removed cursor {:?}", self.cursor),
        }
    }
}
