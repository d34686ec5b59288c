//! Reads request bodies within limits on size, time and total memory.

use std::time::Duration;

use applyonce::{Invalid, StagedValue, Store};
use axum::body::{Body, Bytes, HttpBody};
use http_body_util::BodyExt;
use hyper::StatusCode;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout, timeout_at};

use super::error::{ApiError, Result};
use super::task::run_blocking;

/// A body up to this size needs no reservation, and is parsed on the runtime's threads.
const SMALL_BYTES: usize = 32 << 10;
/// Bodies up to [`MAX_POOLED_BYTES`] share this much memory, and reserve only what has arrived.
const POOL_BYTES: usize = 64 << 20;
const MAX_POOLED_BYTES: u32 = 8 << 20;
/// How many bodies can be in memory outside the pool, each of up to `max_body_bytes`.
const LARGE_SLOT_COUNT: usize = 2;
/// Each byte extends the deadline by this much, which allows a rate of 1 MB/s.
const TIME_PER_BYTE: Duration = Duration::from_micros(1);

pub struct BodyLimits {
    max_bytes: u32,
    timeout: Duration,
    pool: Semaphore,
    large_slots: Semaphore,
}

/// The memory reserved for a body. Hold it for as long as the parsed value.
#[derive(Default)]
pub struct Reservation<'a> {
    pooled: Option<SemaphorePermit<'a>>,
    large_slot: Option<SemaphorePermit<'a>>,
}

impl BodyLimits {
    pub fn new(max_bytes: u32, timeout: Duration) -> Self {
        let pool = Semaphore::new(POOL_BYTES);
        Self { max_bytes, timeout, pool, large_slots: Semaphore::new(LARGE_SLOT_COUNT) }
    }

    pub async fn parse<T: Send + 'static>(
        &self,
        body: Body,
        parse: impl FnOnce(&str) -> Result<T> + Send + 'static,
    ) -> Result<(T, Reservation<'_>)> {
        let (bytes, reservation) = self.read(body).await?;
        let is_small = bytes.len() <= SMALL_BYTES;
        let parse = move || {
            parse(str::from_utf8(&bytes).map_err(|_| ApiError::invalid("the body is not UTF-8"))?)
        };
        let parsed = if is_small { parse() } else { run_blocking(parse).await };
        Ok((parsed?, reservation))
    }

    /// The error names only what was `expected`, since serde's messages quote the payload.
    pub async fn parse_json<T: DeserializeOwned + Send + 'static>(
        &self,
        body: Body,
        expected: &'static str,
    ) -> Result<T> {
        let parse = move |text: &str| {
            let build_error = |_| ApiError::invalid(format_args!("the body must be {expected}"));
            serde_json::from_str(text).map_err(build_error)
        };
        Ok(self.parse(body, parse).await?.0)
    }

    async fn read(&self, mut body: Body) -> Result<(Vec<u8>, Reservation<'_>)> {
        if let Some(declared_bytes) = body.size_hint().exact() {
            self.check_length(declared_bytes)?;
        }
        let mut bytes = Vec::new();
        let mut reservation = Reservation::default();
        let mut deadline = Instant::now() + self.timeout;
        loop {
            let Some(chunk) = self.read_chunk(&mut body, deadline).await? else {
                return Ok((bytes, reservation));
            };
            let length = self.check_length((bytes.len() + chunk.len()) as u64)?;
            let waiting_since = Instant::now();
            timeout(self.timeout, self.grow_reservation(&mut reservation, length)).await.map_err(
                |_| {
                    ApiError::unavailable(
                        "unavailable",
                        "other request bodies held the memory for longer than request_timeout_ms",
                    )
                },
            )?;
            deadline += waiting_since.elapsed() + TIME_PER_BYTE * chunk.len() as u32;
            bytes.extend_from_slice(&chunk);
        }
    }

    /// Writes `body` to `store` as it arrives. It holds too little memory to need a reservation.
    pub async fn stage(&self, mut body: Body, store: &Store) -> Result<StagedValue> {
        if let Some(declared_bytes) = body.size_hint().exact() {
            let bytes = self.check_length(declared_bytes)? as usize;
            let limit = store.limits().value_bytes;
            if bytes > limit {
                return Err(Invalid::TooLong { what: "value", bytes, limit }.into());
            }
        }
        let mut stager = store.create_value_stager()?;
        let mut received_bytes = 0;
        let mut deadline = Instant::now() + self.timeout;
        while let Some(chunk) = self.read_chunk(&mut body, deadline).await? {
            let chunk_bytes = chunk.len() as u32;
            received_bytes += u64::from(chunk_bytes);
            self.check_length(received_bytes)?;
            let writing_since = Instant::now();
            stager = run_blocking(move || Ok(stager.append(&chunk).map(|()| stager)?)).await?;
            deadline += writing_since.elapsed() + TIME_PER_BYTE * chunk_bytes;
        }
        run_blocking(move || Ok(stager.finish()?)).await
    }

    /// The next bytes of `body`, or `None` at its end.
    async fn read_chunk(&self, body: &mut Body, deadline: Instant) -> Result<Option<Bytes>> {
        // Each frame has its own timeout, however far earlier bytes have extended `deadline`.
        let frame_deadline = deadline.min(Instant::now() + self.timeout);
        let frame =
            timeout_at(frame_deadline, body.frame()).await.map_err(|_| build_timeout_error())?;
        let frame = frame.transpose().map_err(|_| ApiError::invalid("the body is truncated"))?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    fn check_length(&self, bytes: u64) -> Result<u32> {
        let limit = self.max_bytes;
        u32::try_from(bytes).ok().filter(|bytes| *bytes <= limit).ok_or_else(|| {
            ApiError::too_large(format_args!(
                "the body is longer than the limit of {limit} bytes, which max_body_bytes sets"
            ))
        })
    }

    /// Extends `reservation` to `length` bytes. Partial bodies that fill the pool cannot deadlock,
    /// as each also waits for a large slot, whose holder waits for nothing more.
    async fn grow_reservation<'a>(&'a self, reservation: &mut Reservation<'a>, length: u32) {
        if length as usize <= SMALL_BYTES || reservation.large_slot.is_some() {
            return;
        }
        let held_bytes = reservation.pooled.as_ref().map_or(0, SemaphorePermit::num_permits);
        let missing_bytes = length - held_bytes as u32;
        // Neither semaphore is ever closed.
        tokio::select! {
            biased;
            Ok(more) = self.pool.acquire_many(missing_bytes), if length <= MAX_POOLED_BYTES => {
                match &mut reservation.pooled {
                    Some(pooled) => pooled.merge(more),
                    None => reservation.pooled = Some(more),
                }
            }
            slot = self.large_slots.acquire() => {
                *reservation = Reservation { pooled: None, large_slot: slot.ok() };
            }
        }
    }
}

fn build_timeout_error() -> ApiError {
    ApiError::new(
        StatusCode::REQUEST_TIMEOUT,
        "too_slow",
        "the body did not arrive within request_timeout_ms",
    )
}
