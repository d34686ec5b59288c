//! The thread that commits local writes, so that a long commit does not block the node's thread.

use std::panic::{self, AssertUnwindSafe};
use std::thread::{self, JoinHandle};

use applyonce::{Committed, Draft, Unsynced};
use tokio::sync::{mpsc, oneshot};

use super::context::Call;
use super::inbox::Inbox;
use crate::{Quorum, Result, Writer, Written};

/// The queue's capacity, and the maximum number of writes that share a sync.
const QUEUED_WRITES: usize = 1024;

type WriteCall = Box<dyn FnOnce(&Writer) -> Unsynced<Call> + Send>;
pub type WriteResult<T> = Result<(Committed<T>, Option<Quorum>)>;

/// `None` only wakes the thread, so that it sees that the mesh has stopped.
#[derive(Clone)]
pub struct Committer(mpsc::Sender<Option<WriteCall>>);

impl Committer {
    pub fn spawn(writer: Writer, inbox: Inbox) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (sender, receiver) = mpsc::channel(QUEUED_WRITES);
        let builder = thread::Builder::new().name("applyonce-write".into());
        let thread = builder.spawn(move || commit_writes(&writer, &inbox, receiver))?;
        Ok((Self(sender), thread))
    }

    pub fn wake(&self) {
        // If the queue is full, the thread is awake.
        let _ = self.0.try_send(None);
    }

    /// Once the mesh has stopped, the sender of the result is dropped.
    pub async fn submit<T: Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> applyonce::Result<T> + Send + 'static,
    ) -> oneshot::Receiver<WriteResult<T>> {
        let (reply, result) = oneshot::channel();
        let call = |writer: &Writer| {
            let pending = writer.submit(|draft| {
                let built = panic::catch_unwind(AssertUnwindSafe(|| build(draft)));
                built.unwrap_or_else(|_| Err(applyonce::Error::abort("its closure panicked")))
            });
            pending.map(|written| create_reply_call(written, reply))
        };
        let _ = self.0.send(Some(Box::new(call))).await;
        result
    }
}

fn create_reply_call<T: Send + 'static>(
    written: Result<Written<T>>,
    reply: oneshot::Sender<WriteResult<T>>,
) -> Call {
    Box::new(|context| match written {
        Ok(Written { committed, claim: Some(claim) }) => {
            context.await_quorum(claim, |quorum| _ = reply.send(Ok((committed, Some(quorum)))));
        }
        written => _ = reply.send(written.map(|written| (written.committed, None))),
    })
}

fn commit_writes(writer: &Writer, inbox: &Inbox, mut queue: mpsc::Receiver<Option<WriteCall>>) {
    let mut calls = Vec::new();
    while queue.blocking_recv_many(&mut calls, QUEUED_WRITES) > 0 && !inbox.is_stopped() {
        let pending: Vec<_> = calls.drain(..).flatten().map(|call| call(writer)).collect();
        let replies: Vec<_> = pending.into_iter().map(Unsynced::wait).collect();
        inbox.send_blocking(Box::new(|context| {
            replies.into_iter().for_each(|reply| reply(context))
        }));
    }
}
