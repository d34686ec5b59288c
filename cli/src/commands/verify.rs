//! `applyonce verify`, which checks a store's integrity.

use std::fmt;

use applyonce_server::api::VerificationReport;
use applyonce_server::client::Method;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::output::{Output, format_count};
use crate::progress;
use crate::source::{Source, StoreOrNode};

/// Check the log's checksums, every row, and the rows against the log; exit 1 on a problem
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let report: Report = match self.source.open()? {
            Source::Store(store) => {
                let bar = progress::start_counter("transactions and rows checked");
                let verification = store.verify_with_progress(|partial| {
                    bar.set_position(partial.transactions + partial.rows);
                })?;
                Report(verification.into())
            }
            Source::Node(client) => {
                let _spinner = progress::start_spinner("the node is checking its store");
                client.parse_json(client.open_response(Method::POST, "/v1/verify")?)?
            }
        };
        // A problem sets the exit code even if standard output is closed.
        let printed = output.write_report(&report);
        if report.0.problem_count == 0 {
            printed
        } else {
            Err(Error::Message("the store is damaged"))
        }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(transparent)]
struct Report(VerificationReport);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let VerificationReport { segments, transactions, rows, problem_count, problems } = &self.0;
        problems.iter().try_for_each(|problem| writeln!(f, "{}", problem.description))?;
        if *problem_count > problems.len() as u64 {
            writeln!(f, "and {} more", problem_count - problems.len() as u64)?;
        }
        write!(
            f,
            "checked {}, {} and {}: {}",
            format_count(*segments, "log segment"),
            format_count(*transactions, "transaction"),
            format_count(*rows, "row"),
            format_count(*problem_count, "problem")
        )
    }
}
