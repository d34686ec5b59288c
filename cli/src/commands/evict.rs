//! `applyonce evict`, which drops one record's body from one store.

use std::fmt;

use applyonce_server::api::EvictionResult;
use applyonce_server::client::Method;
use serde::Serialize;

use crate::closing;
use crate::error::Result;
use crate::output::Output;
use crate::record::RecordArgs;
use crate::source::{Source, StoreOrNode};

/// Drop the body of one record in a cache table, or its fill in any table
///
/// The record keeps its stub fields, and other replicas keep their copies. The exit status is 0 also
/// if there was nothing to drop.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    #[command(flatten)]
    record: RecordArgs,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.source.open()? {
            Source::Store(store) => {
                let record = store.get(&self.record.table, self.record.decode_key()?)?;
                let evicted = store.evict(&record)?;
                drop(record);
                closing::finish_write(store, Report(EvictionResult { evicted }), output)
            }
            Source::Node(client) => {
                let path = self.record.build_path("/evict")?;
                let response = client.open_response(Method::POST, &path)?;
                output.write_report(&Report(client.parse_json(response)?))
            }
        }
    }
}

#[derive(Serialize)]
struct Report(EvictionResult);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(if self.0.evicted { "evicted" } else { "nothing to evict" })
    }
}
