//! Cancellable reading of an input that may block indefinitely.
//!
//! A blocked `read` cannot be interrupted, and the input need not be `Send`. So the caller's thread
//! does the reading, and the work, with the locks and files that it holds, moves to another.

use std::io::Read;
use std::sync::mpsc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, panic, thread};

use crate::error::Result;
use crate::storage::IoContext;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// The worker thread's end of the input.
pub struct Relay {
    request_sender: Sender<usize>,
    chunks: Receiver<io::Result<Vec<u8>>>,
}

/// Runs `work`, and reads from `input` no more than it asks for. If the work ends while a read is
/// blocked, only this call's return waits for that read.
pub fn relay<T: Send>(
    mut input: impl Read,
    work: impl FnOnce(Relay) -> Result<T> + Send,
) -> Result<T> {
    thread::scope(|scope| {
        let (request_sender, requests) = mpsc::channel();
        let (replies, chunks) = mpsc::channel();
        let worker = thread::Builder::new().name("applyonce-install".into());
        let worker = worker.spawn_scoped(scope, || work(Relay { request_sender, chunks }));
        let worker = worker.with_operation("start the install thread")?;
        for bytes in requests {
            let mut chunk = vec![0; bytes];
            let read = input.read(&mut chunk).map(|read| chunk.truncate(read));
            // The send fails if the worker has cancelled the read.
            let _ = replies.send(read.map(|()| chunk));
        }
        worker.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

impl Relay {
    /// Runs `consume` on the input. If `check`, which is called before and during each read, fails,
    /// so does the read, and its error is the result.
    pub fn read_while<T>(
        self,
        check: impl FnMut() -> Result<()>,
        consume: impl FnOnce(&mut dyn Read) -> Result<T>,
    ) -> Result<T> {
        let mut input = CancellableReader { relay: self, check, check_result: Ok(()) };
        let consumed = consume(&mut input);
        input.check_result?;
        consumed
    }
}

struct CancellableReader<F> {
    relay: Relay,
    check: F,
    check_result: Result<()>,
}

impl<F: FnMut() -> Result<()>> Read for CancellableReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.relay.request_sender.send(buffer.len()).map_err(io::Error::other)?;
        loop {
            self.check_result = (self.check)();
            self.check_result.clone().map_err(io::Error::other)?;
            match self.relay.chunks.recv_timeout(CHECK_INTERVAL) {
                Err(RecvTimeoutError::Timeout) => {}
                chunk => return chunk.map_err(io::Error::other)??.as_slice().read(buffer),
            }
        }
    }
}
