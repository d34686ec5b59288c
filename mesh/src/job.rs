//! Background jobs: work that would block the node's thread for too long.

use std::collections::BTreeSet;
use std::io::Read;

use applyonce::{Identity, InstallMode, Outcome};

use crate::batch::InboundBatch;
use crate::bodies::{BodyTask, BodyTaskResult};
use crate::comparison::{Scan, Step};
use crate::{LastCopyCheck, Result, Writer};

/// A job that the host must [`run`](Self::run) on another thread, passing the result to
/// [`Node::finish_job`](crate::Node::finish_job).
pub struct Job {
    pub(crate) writer: Writer,
    pub(crate) task: Task,
}

pub(crate) enum Task {
    Purge,
    Compare(ComparisonId, Box<Scan>),
    Install {
        from: String,
        mode: InstallMode,
        /// Whether the host has requested it, and so can handle its failure.
        is_resync: bool,
        /// Must pass before a `Replace`.
        check: Option<Box<LastCopyCheck>>,
    },
    Bodies(BodyTask),
    /// A batch that may take long to commit.
    Apply(InboundBatch, Vec<Vec<u8>>),
}

pub(crate) struct ComparisonId {
    pub peer: String,
    pub session: u64,
    pub round: u64,
}

/// The result of a [`Job`].
pub struct JobResult(pub(crate) TaskResult);

pub(crate) enum TaskResult {
    Purged(applyonce::Result<()>),
    Compared(ComparisonId, applyonce::Result<Option<Step>>),
    /// `result` has the transactions with a discarded write.
    Installed {
        from: String,
        mode: InstallMode,
        result: Result<BTreeSet<Identity>>,
    },
    Bodies(BodyTaskResult),
    Applied(InboundBatch, Vec<Vec<u8>>, Vec<applyonce::Result<Outcome>>),
}

impl std::fmt::Debug for JobResult {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Finished").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let kind = match self.task {
            Task::Purge => "Purge",
            Task::Compare(..) => "Compare",
            Task::Install { .. } => "Install",
            Task::Bodies(_) => "Bodies",
            Task::Apply(..) => "Apply",
        };
        f.debug_struct("Job")
            .field("node", &self.writer.store.node())
            .field("kind", &kind)
            .finish_non_exhaustive()
    }
}

impl Job {
    /// Runs the job. If it needs a snapshot, it calls `fetch_snapshot` with a peer's name, which
    /// must return the output of [`snapshot_for`](applyonce::Store::snapshot_for) this member on
    /// that peer. The stream must time out if it
    /// stalls.
    pub fn run<R: Read>(
        self,
        fetch_snapshot: impl FnOnce(&str) -> std::io::Result<R>,
    ) -> JobResult {
        let Self { writer, task } = self;
        let Writer { store, commit_lock, .. } = &writer;
        JobResult(match task {
            Task::Purge => TaskResult::Purged(store.purge().map(drop)),
            Task::Compare(id, scan) => TaskResult::Compared(id, scan.run(store)),
            Task::Install { from, mode, is_resync, check } => {
                let install = || {
                    check.map_or(Ok(()), |check| check.run())?;
                    let snapshot = fetch_snapshot(&from).map_err(applyonce::Error::from)?;
                    if is_resync {
                        store.install(snapshot, mode)?;
                        return Ok(BTreeSet::new());
                    }
                    Ok(store.install_discarding_late_writes(snapshot)?)
                };
                let result = install();
                TaskResult::Installed { from, mode, result }
            }
            Task::Bodies(task) => TaskResult::Bodies(task.run(&writer)),
            Task::Apply(batch, transactions) => {
                let _guard = commit_lock.lock();
                let results = store.submit_admitted_batch(&transactions).wait();
                TaskResult::Applied(batch, transactions, results)
            }
        })
    }
}
