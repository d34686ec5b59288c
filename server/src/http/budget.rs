//! The memory limit that all responses share, so that slow clients cannot exhaust the heap.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::error::{ApiError, Result};
use super::task::run_blocking;

/// A response up to this size needs no reservation; `max_connections` bounds their sum.
const UNRESERVED_BYTES: usize = 32 << 10;
/// A page ends with the item that takes it past its size, which lies between these two.
const MIN_PAGE_BYTES: usize = UNRESERVED_BYTES / 2;
const MAX_PAGE_BYTES: usize = 4 << 20;
/// A response's size is unknown until it is rendered, so this bounds the memory before that.
const MAX_CONCURRENT_RENDERS: usize = 8;
/// What a streamed response reserves for its buffers and its thread.
const STREAM_BYTES: usize = 1 << 20;
/// Each stream occupies a blocking thread, of which other requests need the rest.
const MAX_CONCURRENT_STREAMS: usize = 32;

pub struct ResponseBudget {
    limit_bytes: u32,
    timeout: Duration,
    memory: Arc<Semaphore>,
    renders: Arc<Semaphore>,
    streams: Arc<Semaphore>,
}

/// Held until a streamed response has been written.
pub struct StreamReservation {
    _slot: OwnedSemaphorePermit,
    _memory: OwnedSemaphorePermit,
}

/// Releases its reservation when the connection has sent or dropped the last byte.
struct ReservedBody {
    text: Vec<u8>,
    _reservation: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for ReservedBody {
    fn as_ref(&self) -> &[u8] {
        &self.text
    }
}

impl ResponseBudget {
    pub fn new(limit_bytes: u32, timeout: Duration) -> Self {
        Self {
            limit_bytes,
            timeout,
            memory: Semaphore::new(limit_bytes as usize).into(),
            renders: Semaphore::new(MAX_CONCURRENT_RENDERS).into(),
            streams: Semaphore::new(MAX_CONCURRENT_STREAMS).into(),
        }
    }

    /// Calls `render` on a blocking thread with the size that a page may have, and returns its
    /// text, with a line ending, as a body within the budget.
    ///
    /// Text that does not fit is dropped, and rendered again once its size has been reserved. So a
    /// waiting request holds no memory.
    pub async fn render<T: Send + 'static>(
        &self,
        render: impl Fn(usize) -> Result<(Vec<u8>, T)> + Send + Sync + 'static,
    ) -> Result<(Bytes, T)> {
        let render = Arc::new(render);
        let deadline = Instant::now() + self.timeout;
        let mut reservation = acquire_permits(&self.memory, 0, deadline).await?;
        loop {
            let render_slot = acquire_permits(&self.renders, 1, deadline).await?;
            let page_bytes = self.get_page_bytes();
            let render = Arc::clone(&render);
            // The slot moves to the thread, which keeps running if the client disconnects.
            let ((mut text, value), render_slot) =
                run_blocking(move || Ok((render(page_bytes)?, render_slot))).await?;
            text.push(b'\n');
            text.shrink_to_fit();
            if text.len() <= UNRESERVED_BYTES {
                return Ok((text.into(), value));
            }
            let required_bytes = self.clamp_to_limit(text.len());
            let missing_bytes = required_bytes.saturating_sub(reservation.num_permits() as u32);
            if let Ok(more) = Arc::clone(&self.memory).try_acquire_many_owned(missing_bytes) {
                reservation.merge(more);
                let body = ReservedBody { text, _reservation: reservation };
                return Ok((Bytes::from_owner(body), value));
            }
            drop((text, value, render_slot, reservation));
            // If other responses have taken the memory meanwhile, a smaller page may need none.
            let awaited_bytes = if self.get_page_bytes() < page_bytes { 0 } else { required_bytes };
            reservation = acquire_permits(&self.memory, awaited_bytes, deadline).await?;
        }
    }

    pub async fn reserve_stream(&self) -> Result<StreamReservation> {
        let deadline = Instant::now() + self.timeout;
        let slot = acquire_permits(&self.streams, 1, deadline).await?;
        let memory =
            acquire_permits(&self.memory, self.clamp_to_limit(STREAM_BYTES), deadline).await?;
        Ok(StreamReservation { _slot: slot, _memory: memory })
    }

    /// Pages shrink once half of the budget is in use, which leaves the rest to large records.
    fn get_page_bytes(&self) -> usize {
        let spare_bytes =
            self.memory.available_permits().saturating_sub(self.limit_bytes as usize / 2);
        spare_bytes.clamp(MIN_PAGE_BYTES, MAX_PAGE_BYTES)
    }

    /// A response larger than the whole budget is sent alone.
    fn clamp_to_limit(&self, bytes: usize) -> u32 {
        bytes.min(self.limit_bytes as usize) as u32
    }
}

async fn acquire_permits(
    semaphore: &Arc<Semaphore>,
    count: u32,
    deadline: Instant,
) -> Result<OwnedSemaphorePermit> {
    match timeout_at(deadline, Arc::clone(semaphore).acquire_many_owned(count)).await {
        Ok(Ok(permit)) => Ok(permit),
        _ => Err(ApiError::unavailable(
            "unavailable",
            "other responses held response_memory_bytes for longer than request_timeout_ms",
        )),
    }
}
