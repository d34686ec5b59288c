//! Queueing background jobs for the host, and handling their results.

use std::collections::VecDeque;
use std::time::Duration;

use super::Node;
use crate::job::{Task, TaskResult};
use crate::{Job, JobResult, Result};

#[derive(Default)]
pub struct Jobs {
    queue: VecDeque<Task>,
    pub failure: Option<String>,
}

impl Jobs {
    pub fn push(&mut self, task: Task) {
        self.queue.push_back(task);
    }

    /// Records only a failure, so that a frequent job does not hide that of another.
    pub fn log_failure<T>(&mut self, job: &str, result: Result<T>) -> Option<T> {
        // A purge or an install expires a job's view, and the job is then repeated.
        let is_interrupted = matches!(
            result,
            Err(crate::Error::Store(applyonce::Error::Engine(
                applyonce::engine::Error::ViewExpired
            )))
        );
        if result.is_err() && !is_interrupted {
            self.record_result(job, &result);
        }
        result.ok()
    }

    fn record_result<T>(&mut self, job: &str, result: &Result<T, impl std::fmt::Display>) {
        self.failure = result.as_ref().err().map(|error| {
            tracing::warn!(%error, job, "a job failed");
            error.to_string()
        });
    }
}

impl Node {
    /// Returns the next job. The host must run jobs concurrently, so that none waits for another.
    pub fn poll_job(&mut self) -> Option<Job> {
        let task = self.jobs.queue.pop_front()?;
        Some(Job { writer: self.writer.clone(), task })
    }

    /// Handles the result of a job.
    pub fn finish_job(&mut self, now: Duration, result: JobResult) {
        self.now = self.now.max(now);
        match result.0 {
            TaskResult::Purged(result) => {
                self.jobs.record_result("purge", &result);
                self.handle_purge_result(result.is_ok());
            }
            TaskResult::Compared(id, result) => {
                // A purge, an install or retention ends a comparison, which is then repeated.
                let is_interrupted = matches!(
                    result,
                    Err(applyonce::Error::NeedsSnapshot { .. }
                        | applyonce::Error::Engine(applyonce::engine::Error::ViewExpired))
                );
                if result.is_err() && !is_interrupted {
                    self.jobs.record_result("digest", &result);
                }
                self.handle_scan_result(&id, result.ok().flatten());
            }
            TaskResult::Installed { from, mode, result } => {
                self.jobs.record_result("install", &result);
                let result = result.map(|discarded| self.installs.record_discarded(&discarded));
                self.handle_install_result(&from, mode, result);
            }
            TaskResult::Bodies(result) => self.handle_body_task_result(result),
            TaskResult::Applied(batch, transactions, outcomes) => {
                self.handle_apply_result(batch, &transactions, outcomes);
            }
        }
    }
}
