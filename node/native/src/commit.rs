//! Committing the operations of one event-loop turn with one sync.
//!
//! The store's write thread decodes and commits a batch. The queue's own thread waits for its sync
//! and settles its promise, while the next batch commits.

use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use applyonce::integration::CommitGroup;
use applyonce::{
    Commit, Committed, Draft, Error, Outcome, Pending, Record, Revision, Store, Transaction,
    Unsynced, Versions, WriteOutcome,
};
use parking_lot::{Condvar, Mutex};

use crate::failure::{Failure, Result, catch_panic, check_injected_panic};
use crate::input::Input;
use crate::output::{Output, load_values};
use crate::promise::{Responder, Response, spawn_thread};

// The tags of operations, as in `encoder.ts`.
const REPLICATED: u8 = 0;
const REPLICATED_BYTES: u8 = 1;
const PREVIEW: u8 = 3;

/// The batches that one handle has submitted, and that are not yet durable.
pub struct CommitQueue {
    sender: Sender<Submission>,
    usage: Arc<QueueUsage>,
    max_bytes: usize,
}

#[derive(Default)]
struct QueueUsage {
    bytes: Mutex<usize>,
    decreased: Condvar,
}

struct Submission {
    pending: Pending<applyonce::Result<Result<Vec<Part>>>>,
    size_bytes: usize,
    responder: Responder,
}

impl CommitQueue {
    pub fn start(unit: Versions, max_bytes: usize) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let usage = Arc::<QueueUsage>::default();
        let thread_usage = Arc::clone(&usage);
        spawn_thread(move || {
            for Submission { pending, size_bytes, responder } in receiver {
                let result = catch_panic(|| Ok(build_response(pending.wait()??, unit)));
                *thread_usage.bytes.lock() -= size_bytes;
                thread_usage.decreased.notify_one();
                responder.respond(result);
            }
        })?;
        Ok(Self { sender, usage, max_bytes })
    }

    /// Queues a copy of `batch`. It blocks while the queue is full, as nothing else slows a producer
    /// that ignores its promises.
    pub fn submit(&self, store: &Store, batch: &[u8], responder: Responder) -> Result<()> {
        let size_bytes = batch.len();
        let mut queued_bytes = self.usage.bytes.lock();
        self.usage.decreased.wait_while(&mut queued_bytes, |bytes| *bytes > self.max_bytes);
        *queued_bytes += size_bytes;
        drop(queued_bytes);

        let batch = batch.to_vec();
        let unit = store.versions();
        let commit = move |group: &CommitGroup| commit_batch(group, Input::new(&batch, unit));
        let pending = store.submit_group(size_bytes, commit);
        let sent = self.sender.send(Submission { pending, size_bytes, responder });
        sent.map_err(|_| Error::Closed.into())
    }
}

/// The results of consecutive operations.
enum Part {
    Replicated(Unsynced<Vec<applyonce::Result<Outcome>>>),
    Local(Unsynced<Result<Committed<()>, Rollback>>),
    Failed(Failure),
}

/// Why a local transaction was not committed.
enum Rollback {
    Failed(Failure),
    /// It ran only to read this record with its own writes.
    Previewed(Box<Record>),
}

impl From<Error> for Rollback {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

enum Replicated<'a> {
    Built(Transaction),
    Encoded(&'a [u8]),
}

impl AsRef<[u8]> for Replicated<'_> {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Built(transaction) => transaction.as_bytes(),
            Self::Encoded(bytes) => bytes,
        }
    }
}

fn commit_batch(group: &CommitGroup, mut batch: Input) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    let mut replicated = Vec::new();
    let apply_replicated = |replicated: &mut Vec<Replicated>, parts: &mut Vec<Part>| {
        if !replicated.is_empty() {
            parts.push(Part::Replicated(group.apply_batch(replicated)));
            replicated.clear();
        }
    };
    while !batch.is_empty() {
        match batch.take_tag()? {
            REPLICATED_BYTES => replicated.push(Replicated::Encoded(batch.take_bytes()?)),
            REPLICATED => match batch.take_section()?.take_transaction() {
                Ok(transaction) => replicated.push(Replicated::Built(transaction)),
                Err(failure) => {
                    apply_replicated(&mut replicated, &mut parts);
                    parts.push(Part::Failed(failure));
                }
            },
            tag => {
                apply_replicated(&mut replicated, &mut parts);
                let operation = batch.take_section()?;
                let part = catch_panic(|| Ok(commit_local(group, operation, tag == PREVIEW)));
                parts.push(part.unwrap_or_else(Part::Failed));
            }
        }
    }
    apply_replicated(&mut replicated, &mut parts);
    Ok(parts)
}

fn commit_local(group: &CommitGroup, operation: Input, is_preview: bool) -> Part {
    Part::Local(group.try_write(|draft| match build_local(draft, operation, is_preview) {
        Ok(None) => Ok(()),
        Ok(Some(record)) => match load_values(&record) {
            Ok(()) => Err(Rollback::Previewed(record.into())),
            Err(error) => Err(Rollback::Failed(error.into())),
        },
        Err(failure) => Err(Rollback::Failed(failure)),
    }))
}

/// Adds the writes of `operation` to `draft`. Returns the record that a preview reads.
fn build_local(
    draft: &mut Draft,
    mut operation: Input,
    is_preview: bool,
) -> Result<Option<Record>> {
    let previewed_key =
        if is_preview { Some((operation.take_text()?, operation.take_bytes()?)) } else { None };
    let header = operation.take_header()?;
    let has_identity = !header.origin.is_empty() || header.log_key.0 != 0;
    if has_identity
        && !draft.set_identity(header.origin, header.log_key.0, header.prev.map(|prev| prev.0))?
        && !is_preview
    {
        // The conditions of a duplicate are checked against its own effects, so they would fail.
        return Ok(None);
    }
    if header.provenance != Default::default() {
        draft.provenance(header.provenance);
    }
    let mut conditions = operation.take_section()?;
    while !conditions.is_empty() {
        let table = conditions.take_text()?;
        let key = conditions.take_bytes()?;
        draft.require_unchanged(table, key, parse_revision(conditions.take_text()?)?)?;
    }
    while !operation.is_empty() {
        operation.take_write(|write| {
            check_injected_panic(write.table);
            Ok(draft.write(write)?)
        })?;
    }
    Ok(previewed_key.map(|(table, key)| draft.get(table, key)).transpose()?)
}

pub fn parse_revision(text: &str) -> Result<Revision> {
    let number = u64::from_str_radix(text, 16);
    number.map(Revision).map_err(|_| Failure::invalid("the revision is not that of an entry"))
}

/// Writes an array with one item per operation, as `batcher.ts` reads it.
fn build_response(parts: Vec<Part>, unit: Versions) -> Response {
    let mut output = Output::new(unit);
    output.write_array(|output| {
        for part in parts {
            match part {
                Part::Replicated(unsynced) => {
                    for result in unsynced.wait() {
                        write_replicated_result(output.begin_item(), result);
                    }
                }
                Part::Local(unsynced) => write_local_result(output.begin_item(), unsynced.wait()),
                Part::Failed(failure) => write_error(output.begin_item(), &failure),
            }
        }
    });
    Response::from_json(output.finish())
}

fn write_replicated_result(output: &mut Output, result: applyonce::Result<Outcome>) {
    match result {
        // The common outcomes are one number: 0, or the position.
        Ok(Outcome::Duplicate) => output.write_plain(0),
        Ok(Outcome::Applied(commit)) if commit.writes() == [WriteOutcome::Applied] => {
            output.write_plain(commit.position);
        }
        Ok(Outcome::Applied(commit)) => {
            output.write_object(|output| write_outcome_members(output, false, Some(&commit)));
        }
        Err(error) => write_error(output, &error.into()),
    }
}

fn write_local_result(output: &mut Output, result: Result<Committed<()>, Rollback>) {
    match result {
        Ok(committed) => output.write_object(|output| {
            write_outcome_members(output, committed.is_duplicate(), committed.commit.as_ref());
            if let Some(identity) = &committed.identity {
                output.write_identity_members(identity);
            }
            if committed.commit.is_some() {
                output.begin_member("version").write_number(committed.version.0);
            }
        }),
        Err(Rollback::Previewed(record)) => output.write_entry_with_revision(&record),
        Err(Rollback::Failed(failure)) => write_error(output, &failure),
    }
}

fn write_outcome_members(output: &mut Output, is_duplicate: bool, commit: Option<&Commit>) {
    output.begin_member("duplicate").write_plain(is_duplicate);
    if let Some(commit) = commit {
        output.begin_member("position").write_plain(commit.position);
    }
    output.begin_member("writes").write_array(|output| {
        for outcome in commit.into_iter().flat_map(Commit::writes) {
            output.begin_item().write_plain(outcome.name());
        }
    });
}

fn write_error(output: &mut Output, failure: &Failure) {
    output.write_object(|output| output.begin_member("error").write_failure(failure));
}
