//! `applyonce lease`, which manages the leases of fenced shards.

use std::fmt;
use std::path::PathBuf;

use applyonce_fence::{Generation, Lease, Phase, ShardStatus};
use applyonce_server::api::{LeaseChange, LeaseChangeResult, ShardList};
use applyonce_server::client::{BlockingClient, Method, encode_component};

use crate::error::Result;
use crate::output::Output;

/// Show and change the leases of a running node's fenced shards
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List each shard with its host, generation and lease
    List {
        /// The node's config file
        config: PathBuf,
    },
    /// Lease a shard that is vacant
    Acquire(GrantArgs),
    /// Extend a lease, under the same epoch
    Renew {
        #[command(flatten)]
        lease: LeaseArgs,
        #[command(flatten)]
        duration: DurationArgs,
    },
    /// Transfer a lease to another holder
    Transfer {
        #[command(flatten)]
        lease: LeaseArgs,
        /// The new holder
        #[arg(long, value_name = "HOLDER")]
        to: String,
        #[command(flatten)]
        duration: DurationArgs,
    },
    /// End a lease early
    Release(LeaseArgs),
    /// Stop all reads and writes of a shard, regardless of its holder
    BeginReclaim(ShardArgs),
    /// End a reclaim by leasing the shard
    FinishReclaim(GrantArgs),
    /// Open a shard that a restore has closed, or skip generations. Any lease or reclaim ends
    Reopen {
        #[command(flatten)]
        target: ShardArgs,
        /// At least the highest generation that the shard has ever had
        #[arg(long, value_name = "GENERATION")]
        above: u64,
    },
}

#[derive(clap::Args)]
struct ShardArgs {
    /// The config file of the shard's host
    config: PathBuf,
    /// The shard's name
    shard: String,
}

#[derive(clap::Args)]
struct GrantArgs {
    #[command(flatten)]
    target: ShardArgs,
    /// The new holder
    holder: String,
    #[command(flatten)]
    duration: DurationArgs,
}

#[derive(clap::Args)]
struct LeaseArgs {
    #[command(flatten)]
    target: ShardArgs,
    /// The lease's holder
    holder: String,
    /// The lease's epoch
    epoch: u64,
}

#[derive(clap::Args)]
struct DurationArgs {
    /// The lease's duration, from now
    #[arg(long, default_value_t = 300)]
    seconds: u32,
}

impl DurationArgs {
    fn as_millis(&self) -> u64 {
        u64::from(self.seconds) * 1000
    }
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        use LeaseChange::*;
        let (target, change) = match self.action {
            Action::List { config } => {
                let shards = BlockingClient::connect(&config)?.get_json("/v1/shards")?;
                return output.write_report(&ShardReport(shards));
            }
            Action::Acquire(GrantArgs { target, holder, duration }) => {
                (target, Acquire { holder, duration_ms: duration.as_millis() })
            }
            Action::Renew { lease: LeaseArgs { target, holder, epoch }, duration } => (
                target,
                Renew { holder, epoch: Generation(epoch), duration_ms: duration.as_millis() },
            ),
            Action::Transfer { lease: LeaseArgs { target, holder, epoch }, to, duration } => (
                target,
                Transfer {
                    holder,
                    epoch: Generation(epoch),
                    to,
                    duration_ms: duration.as_millis(),
                },
            ),
            Action::Release(LeaseArgs { target, holder, epoch }) => {
                (target, Release { holder, epoch: Generation(epoch) })
            }
            Action::BeginReclaim(target) => (target, BeginReclaim {}),
            Action::FinishReclaim(GrantArgs { target, holder, duration }) => {
                (target, FinishReclaim { holder, duration_ms: duration.as_millis() })
            }
            Action::Reopen { target, above } => (target, Reopen { above: Generation(above) }),
        };
        let path = format!("/v1/shards/{}/lease", encode_component(&target.shard));
        let result: LeaseChangeResult =
            BlockingClient::connect(&target.config)?.send_json(Method::POST, &path, &change)?;
        output.write_report(&LeaseReport(result))
    }
}

#[derive(serde::Serialize)]
#[serde(transparent)]
struct LeaseReport(LeaseChangeResult);

impl fmt::Display for LeaseReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            LeaseChangeResult::Lease(Lease { shard, holder, epoch, expires_at }) => {
                write!(f, "{shard:?} is leased to {holder:?} at epoch {epoch}, until {expires_at}")
            }
            LeaseChangeResult::Shard(status) => write_status(status, f),
        }
    }
}

#[derive(serde::Serialize)]
#[serde(transparent)]
struct ShardReport(ShardList);

impl fmt::Display for ShardReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.shards.iter().try_for_each(|status| write_status(status, f))?;
        if self.0.shards.is_empty() { f.write_str("no shard is fenced") } else { Ok(()) }
    }
}

fn write_status(status: &ShardStatus, f: &mut fmt::Formatter) -> fmt::Result {
    write!(f, "{:?}  ", status.shard)?;
    if let Some(reason) = &status.not_served {
        write!(f, "{reason}; last known here: ")?;
    }
    write!(f, "generation {}, ", status.generation)?;
    match &status.phase {
        Phase::Vacant => writeln!(f, "vacant"),
        Phase::Leased { holder, expires_at } => {
            writeln!(f, "leased to {holder:?} until {expires_at}")
        }
        Phase::Reclaiming => writeln!(f, "being reclaimed"),
        Phase::Advancing => writeln!(f, "waiting for the witness"),
    }
}
