//! A minimal executor for the futures that the store returns.

use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

struct ChannelWaker(mpsc::Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        // The future may have finished already.
        let _ = self.0.send(());
    }
}

/// Runs `future` to completion. It polls only when woken, so a lost wake-up fails the test.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (sender, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(ChannelWaker(sender)));
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => wakes.recv_timeout(Duration::from_secs(60)).expect("a wake-up"),
        }
    }
}
