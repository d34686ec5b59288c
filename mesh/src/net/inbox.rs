//! The queue through which tasks and threads run calls on the node's thread.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};

use tokio::sync::mpsc;

use super::context::Call;

/// A full queue blocks its senders, which applies backpressure to peers' connections.
const CAPACITY: usize = 1024;

#[derive(Clone)]
pub struct Inbox {
    calls: mpsc::Sender<Call>,
    waker: Arc<ThreadWaker>,
}

#[derive(Default)]
struct ThreadWaker {
    thread: OnceLock<Thread>,
    is_stopped: AtomicBool,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}

impl Inbox {
    pub fn new() -> (Self, mpsc::Receiver<Call>) {
        let (calls, receiver) = mpsc::channel(CAPACITY);
        (Self { calls, waker: Arc::default() }, receiver)
    }

    /// Makes each send unpark the current thread, and returns a waker that does the same.
    pub fn register_current_thread(&self) -> Waker {
        self.waker.thread.get_or_init(thread::current);
        Waker::from(Arc::clone(&self.waker))
    }

    /// Once the driver has stopped, the call is dropped.
    pub async fn send(&self, call: Call) {
        let _ = self.calls.send(call).await;
        self.waker.wake_by_ref();
    }

    pub fn send_blocking(&self, call: Call) {
        let _ = self.calls.blocking_send(call);
        self.waker.wake_by_ref();
    }

    pub fn is_stopped(&self) -> bool {
        self.waker.is_stopped.load(Ordering::SeqCst)
    }

    pub fn stop(&self) {
        self.waker.is_stopped.store(true, Ordering::SeqCst);
        self.waker.wake_by_ref();
    }
}
