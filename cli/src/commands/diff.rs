//! `applyonce diff`, which compares two stores.

use std::path::PathBuf;
use std::{fmt, fs};

use applyonce::Difference;
use applyonce::integration::KeyHash;
use applyonce_server::client::encode_component;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::{Output, format_record_key};
use crate::progress;
use crate::source::{Source, StoreOrNode};

/// List the keys whose record or forget marker differs between two stores
///
/// The exit status is 0 if there is none, 1 if there is one, and 2 if the comparison failed.
#[derive(clap::Args)]
pub struct Args {
    /// One store's directory, or a running node's config file
    left: PathBuf,
    /// The other store's directory, or a running node's config file
    right: PathBuf,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.compare(output) {
            Ok(false) => Ok(()),
            // Only differences are printed, so a closed pipe implies a difference.
            Ok(true) | Err(Error::OutputClosed) => Err(Error::StoresDiffer),
            Err(error) => Err(Error::DiffFailed(error.into())),
        }
    }

    /// Returns whether the stores differ.
    fn compare(&self, output: &mut Output) -> Result<bool> {
        let _spinner = progress::start_spinner("comparing");
        let left = StoreOrNode::new(&self.left).open()?;
        // A store cannot be opened twice.
        if fs::canonicalize(&self.left).ok() == fs::canonicalize(&self.right).ok() {
            return Ok(false);
        }
        let right = StoreOrNode::new(&self.right).open()?;
        if let (Source::Store(left), Source::Store(right)) = (&left, &right) {
            return print_differences(left.view().diff(&right.view()), output);
        }
        let left_hashes = read_key_hashes(&left, right.get_node_name())?;
        let right_hashes = read_key_hashes(&right, left.get_node_name())?;
        print_differences(Difference::between(left_hashes, right_hashes), output)
    }
}

/// The hashes cover the bodies that both `source` and `other_node` are residents for.
fn read_key_hashes(
    source: &Source,
    other_node: &str,
) -> Result<Box<dyn Iterator<Item = applyonce::Result<KeyHash>>>> {
    Ok(match source {
        Source::Store(store) => Box::new(store.view().compared_with(other_node).key_hashes()),
        Source::Node(client) => {
            let path = format!("/v1/hashes?compared_with={}", encode_component(other_node));
            Box::new(client.get_json_lines(&path)?.map(|hash| Ok(hash?)))
        }
    })
}

fn print_differences(
    differences: impl Iterator<Item = applyonce::Result<Difference>>,
    output: &mut Output,
) -> Result<bool> {
    let mut differs = false;
    for difference in differences {
        let Difference { table, key, in_left, in_right, .. } = difference?;
        output.write_report(&Line { table, key, in_left, in_right })?;
        differs = true;
    }
    if differs {
        output.flush()?;
    }
    Ok(differs)
}

#[derive(Serialize)]
struct Line {
    table: String,
    #[serde(with = "applyonce::json::key")]
    key: Vec<u8>,
    in_left: bool,
    in_right: bool,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let label = match (self.in_left, self.in_right) {
            (true, false) => "only left",
            (false, true) => "only right",
            _ => "differs",
        };
        write!(f, "{label:<11}{}", format_record_key(&self.table, &self.key))
    }
}
