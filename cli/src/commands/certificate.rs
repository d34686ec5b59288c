//! `applyonce certificate`, which prints an erasure certificate.

use std::fmt;

use applyonce::EarlierCopy;
use applyonce_mesh::{ClusterForget, MemberCopy};
use applyonce_server::api::ClusterCertificate;
use applyonce_server::client::build_record_path;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::{Output, format_record_key};
use crate::record::RecordArgs;
use crate::source::{Source, StoreOrNode};

/// Print a forgotten record's erasure certificate, with the copies that are not erased
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    #[command(flatten)]
    record: RecordArgs,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let table = &self.record.table;
        let key = self.record.decode_key()?;
        match self.source.open()? {
            Source::Store(store) => {
                let Some(certificate) = store.view().certificate(table, key)? else {
                    return Err(Error::Message("this store has no forget of that record"));
                };
                output.write_report(&certificate)
            }
            Source::Node(client) => {
                let path = build_record_path(table, &key) + "/certificate";
                output.write_report(&Report(client.get_json(&path)?))
            }
        }
    }
}

#[derive(Serialize)]
struct Report(ClusterCertificate);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ClusterCertificate { acknowledged, forgets, local } = &self.0;
        let headline = match (acknowledged, forgets.is_empty()) {
            (true, _) => "ACKNOWLEDGED: physical erasure holds on every member.",
            (false, false) => "NOT ACKNOWLEDGED: erasure does not yet hold on every member.",
            (false, true) => {
                "NOT ACKNOWLEDGED: the cluster has no such forget; run `forget` on a node."
            }
        };
        writeln!(f, "{headline}")?;
        forgets.iter().try_for_each(|forget| write_forget(f, forget))?;
        if let Some(certificate) = local {
            write!(f, "\n{certificate}")?;
        }
        Ok(())
    }
}

fn write_forget(f: &mut fmt::Formatter, forget: &ClusterForget) -> fmt::Result {
    let ClusterForget { requestor, basis, requested_at, version, .. } = forget;
    writeln!(
        f,
        "\nForget of {}, at version {version}",
        format_record_key(&forget.table, &forget.key)
    )?;
    writeln!(f, "  requested {requested_at} by {requestor:?}, on the basis {basis:?}")?;
    if forget.superseded {
        writeln!(f, "  NOT erased: a write above that version; repeat the forget to erase it")?;
    }
    for (member, erasure) in &forget.erased_on {
        writeln!(f, "  {member}: purged {}", erasure.purged_at)?;
    }
    for MemberCopy { member, copy, .. } in &forget.earlier_copies {
        let EarlierCopy { kind, label, made_at, .. } = copy;
        writeln!(f, "  NOT erased: {kind:?} {label:?}, made {made_at} on {member}")?;
    }
    for (member, cursors) in &forget.lagging_cursors {
        for cursor in cursors {
            writeln!(f, "  NOT erased: the data of cursor {cursor:?} on {member}, which lags")?;
        }
    }
    for member in &forget.removed_members {
        writeln!(f, "  NOT erased: the store of {member}, which has been removed")?;
    }
    forget.degraded.iter().try_for_each(|member| writeln!(f, "  {member}: NOT YET ERASED"))
}
