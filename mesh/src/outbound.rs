//! The transaction stream to one peer. It reads from the log and limits the unacknowledged batches
//! to a window, so an unresponsive peer costs bounded memory.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use applyonce::integration::{codec, get_origin_node};
use applyonce::{Error, Feed, Op, Position, Receipts, Store, Transaction};
use serde_bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::batch::BatchContents;

const BATCH_BYTES: usize = 256 << 10;
/// A transaction of this size may take long to commit, as may any that truncates a table.
const SLOW_TRANSACTION_BYTES: usize = 1 << 20;
const WINDOW_BYTES: usize = 4 << 20;
const WINDOW_BATCHES: usize = 32;
/// Bounds the time that one call spends skipping other members' transactions.
const MAX_READS: usize = 16_384;
const ACK_TIMEOUT: Duration = Duration::from_secs(1);
/// The acknowledgement timeout is extended by the window's transfer time at this rate.
const MIN_BYTES_PER_SECOND: f64 = 2e6;

/// The stream to one peer. It is discarded and reopened if a batch times out.
pub struct Outbound {
    /// The feed of new transactions, of which this node's own are sent.
    live: Feed,
    /// What `live` will not deliver: what the peer lacked when it opened, and what it rejected.
    pub before_live: Receipts,
    /// The feed of older transactions that the peer lacks, and the last position to read.
    catch_up: Option<(Feed, Position)>,
    in_flight: VecDeque<Batch>,
    /// When the oldest batch was last acknowledged, or sent into an empty window.
    progressed_at: Duration,
    /// Whether `progressed_at` may be from before the slow start of a catch-up.
    is_timer_stale: bool,
    /// When the last batch was sent, unless it was full.
    drained_at: Option<Duration>,
}

/// A batch that awaits its acknowledgement.
#[derive(Default)]
struct Batch {
    number: u64,
    bytes: usize,
    is_catch_up: bool,
    is_slow: bool,
    contents: BatchContents,
}

/// A batch to send.
pub struct EncodedBatch {
    pub number: u64,
    pub is_slow: bool,
    pub transactions: Vec<u8>,
}

impl Outbound {
    /// `before_live` must be read after `live` is opened, so that every commit is in one of them.
    pub fn new(live: Feed, before_live: Receipts, now: Duration) -> Self {
        Self {
            live,
            before_live,
            catch_up: None,
            in_flight: VecDeque::new(),
            progressed_at: now,
            is_timer_stale: false,
            drained_at: None,
        }
    }

    pub fn has_slow_batch(&self) -> bool {
        self.in_flight.iter().any(|batch| batch.is_slow)
    }

    /// Restarts the timeout of the batches in flight, for a peer that is in a long commit.
    pub fn extend_deadline(&mut self, now: Duration) {
        self.progressed_at = now;
    }

    /// Whether the acknowledgement of the oldest batch in flight has timed out.
    pub fn has_timed_out(&mut self, now: Duration) -> bool {
        if self.is_timer_stale && now > self.progressed_at && !self.in_flight.is_empty() {
            self.is_timer_stale = false;
            self.progressed_at = now;
        }
        self.deadline().is_some_and(|deadline| now >= deadline)
    }

    pub fn is_catching_up(&self) -> bool {
        self.catch_up.is_some() || self.in_flight.iter().any(|batch| batch.is_catch_up)
    }

    /// Starts to send `requested`, which is part of `held`.
    pub fn catch_up(
        &mut self,
        store: &Store,
        held: &Receipts,
        requested: &Receipts,
    ) -> applyonce::Result<()> {
        let end = store.view().position()?;
        self.catch_up = Some((store.read_missing(&held.without(requested))?, end));
        self.is_timer_stale = true;
        Ok(())
    }

    /// Returns when the batches in flight time out.
    pub fn deadline(&self) -> Option<Duration> {
        let transfer_time =
            Duration::from_secs_f64(self.bytes_in_flight() as f64 / MIN_BYTES_PER_SECOND);
        (!self.in_flight.is_empty()).then(|| self.progressed_at + ACK_TIMEOUT + transfer_time)
    }

    /// Returns until when a spare peer's next batch may be delayed.
    pub fn get_batching_deadline(&self, delay: Duration) -> Option<Duration> {
        if self.catch_up.is_some() {
            return None;
        }
        Some(self.drained_at? + delay)
    }

    fn bytes_in_flight(&self) -> usize {
        self.in_flight.iter().map(|batch| batch.bytes).sum()
    }

    /// Returns the next batch, unless nothing is left to send or the window is full. `waker` is
    /// woken by the next commit.
    pub fn next_batch(
        &mut self,
        store: &Store,
        peer_name: &str,
        counter: u64,
        now: Duration,
        waker: &Waker,
    ) -> applyonce::Result<Option<EncodedBatch>> {
        if self.in_flight.len() >= WINDOW_BATCHES || self.bytes_in_flight() >= WINDOW_BYTES {
            return Ok(None);
        }
        let mut batch = Batch::default();
        let mut entries = Vec::new();
        let mut byte_count = 0;
        // Local writes go first, because clients are waiting for their quorums.
        for reads in 0..=MAX_READS {
            if byte_count >= BATCH_BYTES {
                break;
            }
            if reads == MAX_READS {
                waker.wake_by_ref();
                break;
            }
            let Some(logged) = self.live.read_or_register(waker)? else { break };
            if get_origin_node(logged.transaction.header().origin) == store.node() {
                byte_count += logged.transaction.as_bytes().len();
                entries.push(logged);
            }
        }
        while byte_count < BATCH_BYTES
            && let Some((feed, end)) = &mut self.catch_up
        {
            // Send what precedes a gap in the log. The next catch-up starts at the gap, and fails
            // with `NeedsSnapshot`.
            let next = feed.next().filter(|read| !read.as_ref().is_err_and(needs_snapshot));
            match next.transpose()?.filter(|logged| logged.position <= *end) {
                Some(logged) => {
                    batch.is_catch_up = true;
                    byte_count += logged.transaction.as_bytes().len();
                    entries.push(logged);
                }
                None => self.catch_up = None,
            }
        }
        if entries.is_empty() {
            return Ok(None);
        }
        // A projection needs a view from after its transaction.
        let view = store.view();
        let may_have_residency = view.may_have_residency()?;
        let mut body = Vec::with_capacity(byte_count + 4 * entries.len());
        for (index, logged) in (0..).zip(&entries) {
            let projected =
                if may_have_residency { view.project_logged(logged, peer_name)? } else { None };
            batch.contents.projected.extend(projected.is_some().then_some(index));
            batch.push(projected.as_ref().unwrap_or(&logged.transaction), &mut body);
        }
        if self.in_flight.is_empty() {
            self.progressed_at = now;
        }
        self.drained_at = (byte_count < BATCH_BYTES).then_some(now);
        // A rolled-back machine repeats `counter`. Hashing `body` keeps an old acknowledgement from
        // matching a new batch.
        let number = xxh3_64_with_seed(&body, counter);
        let is_slow = batch.is_slow;
        self.in_flight.push_back(Batch { number, bytes: body.len(), ..batch });
        Ok(Some(EncodedBatch { number, is_slow, transactions: body }))
    }

    /// Takes an acknowledged batch out of the window.
    pub fn acknowledge(&mut self, number: u64, now: Duration) -> Option<BatchContents> {
        let index = self.in_flight.iter().position(|batch| batch.number == number)?;
        // Only the oldest batch restarts the timeout, or later acknowledgements would mask a lost
        // one.
        if index == 0 {
            self.progressed_at = now;
        }
        self.in_flight.remove(index).map(|batch| batch.contents)
    }
}

/// Whether `error` reports a gap in the log, as opposed to an I/O failure.
pub fn needs_snapshot(error: &Error) -> bool {
    matches!(error, Error::NeedsSnapshot { .. })
}

impl Batch {
    fn push(&mut self, transaction: &Transaction, body: &mut Vec<u8>) {
        codec::append(body, Bytes::new(transaction.as_bytes()));
        self.is_slow |= transaction.as_bytes().len() >= SLOW_TRANSACTION_BYTES
            || transaction.writes().any(|write| write.op == Op::Truncate);
        self.contents.push(Some(transaction.header()));
    }
}
