//! The subcommands. Each is a file with an `Args` type, whose doc comment is its help, and whose
//! `run` executes it. To add one, declare its module and list it below.

mod apply;
mod backup;
mod certificate;
mod changes;
mod chaos;
mod cluster;
mod compact;
mod completions;
mod cursor;
mod delete;
mod demo;
mod diff;
mod digest;
mod dump;
mod evict;
mod fetch;
mod field;
mod forget;
mod forgets;
mod get;
mod history;
mod horizon;
mod import;
mod index;
mod key;
mod lease;
mod log;
mod markers;
mod member;
mod purge;
mod put;
mod relocate;
mod repair;
mod restore;
mod resync;
mod retention;
mod serve;
mod snapshot;
mod status;
mod table;
mod tls;
mod token;
mod verify;

use crate::error::Result;
use crate::output::Output;

macro_rules! commands {
    ($($name:ident => $module:ident,)+) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($name($module::Args),)+
            Completions(completions::Args),
        }

        impl Command {
            /// `build_parser` describes the whole command line, for `completions`.
            pub fn run(self, output: &mut Output, build_parser: fn() -> clap::Command) -> Result {
                match self {
                    $(Self::$name(args) => args.run(output),)+
                    Self::Completions(args) => args.run(output, build_parser()),
                }
            }
        }
    };
}

commands! {
    Apply => apply,
    Dump => dump,
    Log => log,
    Changes => changes,
    Get => get,
    Put => put,
    Delete => delete,
    Field => field,
    Relocate => relocate,
    Fetch => fetch,
    Evict => evict,
    History => history,
    Table => table,
    Index => index,
    Status => status,
    Digest => digest,
    Diff => diff,
    Import => import,
    Backup => backup,
    Restore => restore,
    Snapshot => snapshot,
    Markers => markers,
    Forget => forget,
    Purge => purge,
    Forgets => forgets,
    Certificate => certificate,
    Retention => retention,
    Cursor => cursor,
    Horizon => horizon,
    Compact => compact,
    Cluster => cluster,
    Serve => serve,
    Lease => lease,
    Key => key,
    Token => token,
    Member => member,
    Tls => tls,
    Resync => resync,
    Chaos => chaos,
    Verify => verify,
    Repair => repair,
    Demo => demo,
}
