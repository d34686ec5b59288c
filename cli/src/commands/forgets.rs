//! `applyonce forgets`, which lists forget requests.

use std::fmt;

use applyonce::{Forget, Store};
use applyonce_mesh::ClusterForget;
use serde::Serialize;

use crate::error::Result;
use crate::output::{Output, format_record_key};
use crate::progress;
use crate::source::{Source, StoreOrNode};

/// List the forget requests, oldest first, each with its stage
///
/// For a running node it lists the whole cluster's, the pending ones first.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    /// List only the forgets that are not yet purged
    #[arg(long)]
    pending: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.source.open()? {
            Source::Store(store) => self.list_local(&store, output),
            Source::Node(client) => {
                let forgets =
                    client.get_json_lines(&format!("/v1/forgets?pending={}", self.pending))?;
                progress::start_line_counter().wrap_iter(forgets).try_for_each(|forget| {
                    output.write_report(&ClusterLine(
                        forget.map_err(|cause| client.build_error(cause))?,
                    ))
                })
            }
        }
    }

    fn list_local(&self, store: &Store, output: &mut Output) -> Result {
        let view = store.view();
        let forgets: Box<dyn Iterator<Item = _>> =
            if self.pending { Box::new(view.pending_forgets()?) } else { Box::new(view.forgets()) };
        progress::start_line_counter()
            .wrap_iter(forgets)
            .try_for_each(|forget| output.write_report(&Line(forget?)))
    }
}

#[derive(Serialize)]
struct Line(Forget);

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Forget { number, requested_at, table, key, requestor, basis, purge, .. } = &self.0;
        let stage = if purge.is_some() { "physical" } else { "logical" };
        write!(f, "{number:<6} {requested_at}  {stage:<9} {}", format_record_key(table, key))?;
        if let Some(requestor) = requestor {
            write!(f, "  requestor {requestor:?}")?;
        }
        if let Some(basis) = basis {
            write!(f, "  basis {basis:?}")?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct ClusterLine(ClusterForget);

impl fmt::Display for ClusterLine {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ClusterForget { requested_at, table, key, requestor, basis, degraded, .. } = &self.0;
        let stage = match &self.0 {
            ClusterForget { acknowledged: true, .. } => "acknowledged",
            ClusterForget { superseded: true, .. } => "superseded",
            _ => "pending",
        };
        write!(f, "{requested_at}  {stage:<13} {}", format_record_key(table, key))?;
        write!(f, "  requestor {requestor:?}  basis {basis:?}")?;
        if degraded.is_empty() { Ok(()) } else { write!(f, "  waits for {}", degraded.join(", ")) }
    }
}
