//! `applyonce demo`, which runs a demonstration.

mod echo;
mod fence;
mod resurrection;
mod stores;
mod stream;

use applyonce_server::config::Engine;

use self::stores::DemoStores;
use crate::error::Result;
use crate::output::Output;

/// Run a demonstration on real stores, in a temporary directory
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    demo: Demo,
    /// The stores' engine
    #[arg(long, global = true, default_value = "lmdb")]
    engine: Engine,
}

#[derive(clap::Subcommand)]
enum Demo {
    /// Apply a small stream with re-deliveries and late writes, and show the result
    Stream,
    Echo(echo::Args),
    /// Retry a write from a client whose clock is far ahead after its record has been forgotten
    ///
    /// The naive follower orders writes by the client's clock, and applyonce by their origin's version.
    /// Both get the same deliveries, and both purge. After each step their files are searched for
    /// the forgotten value.
    Resurrection,
    /// Reclaim a shard while a delegate holds a token that is still valid, and show each read
    Fence,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let demo_stores = DemoStores::new(self.engine)?;
        match self.demo {
            Demo::Stream => output.write_report(&stream::run(&demo_stores)?),
            Demo::Echo(args) => output.write_report(&args.run(&demo_stores)?),
            Demo::Fence => output.write_report(&fence::run(&demo_stores)?),
            Demo::Resurrection => output.write_report(&resurrection::run(&demo_stores)?),
        }
    }
}
