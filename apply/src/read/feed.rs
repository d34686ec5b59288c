//! Following the log's transactions.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use applyonce_audit::Position;

use super::driver::FeedDriver;
use super::log_reader::{LogReader, Selection};
use super::logged::Logged;
use crate::error::Result;
use crate::inner::StoreInner;

/// Reads the log's durable transactions in order. As an iterator it returns `None` at the current
/// end of the log, and continues after further commits.
///
/// A feed reads the log's files directly, so it never blocks a commit, and has no queue that could
/// overflow. If retention prunes past its position, it fails with `NeedsSnapshot`.
///
/// ```
/// # use applyonce::{Store, fields};
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// # let other = tempfile::tempdir()?;
/// let replica = Store::builder(&other).node("b").open()?;
/// store.write(|tx| tx.put("users", "ada", fields! { "logins": 1 }))?;
///
/// for logged in store.read_missing(&replica.view().receipts()?)? {
///     replica.apply(&logged?.transaction)?;
/// }
/// assert_eq!(replica.view().digest()?, store.view().digest()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Feed {
    driver: FeedDriver<LogReader>,
    /// The public position that was requested, if it is not one of this log.
    rejected_position: Option<Position>,
}

impl Feed {
    /// `from` is an internal position.
    pub(crate) fn new(inner: &Arc<StoreInner>, from: Position, selection: Selection) -> Self {
        inner.sync_deferred();
        let rejected_position = match selection {
            Selection::Rejected { requested } => Some(requested),
            _ => None,
        };
        let reader = LogReader::new(inner, from, selection);
        Self { driver: FeedDriver::new(inner, reader), rejected_position }
    }

    /// Limits the feed to the transactions that write to `table`, each with only those writes. An
    /// import into another table then does not end it.
    #[must_use]
    pub fn only_table(mut self, table: &str) -> Self {
        self.driver.with_reader(|reader| reader.select_table(table));
        self
    }

    /// Makes the feed yield what `node` may be sent: the [projection](crate::View::project) of each
    /// transaction.
    #[must_use]
    pub fn for_node(mut self, node: &str) -> Self {
        self.driver.with_reader(|reader| reader.recipient = Some(node.into()));
        self
    }

    /// Makes the feed skip reading the files of large values, for a reader of headers and keys. A
    /// transaction then holds a reference in place of each such value, and cannot be applied.
    #[must_use]
    pub fn without_large_values(mut self) -> Self {
        self.driver.with_reader(|reader| reader.resolves_large_values = false);
        self
    }

    /// The position from which a new feed would continue this one.
    pub fn position(&self) -> Position {
        let offset = self.driver.inner().get_position_offset();
        self.rejected_position.unwrap_or(offset.to_public(self.driver.position()))
    }

    /// Blocks until there is another transaction, or the store closes.
    ///
    /// # Errors
    ///
    /// [`Error::NeedsSnapshot`](crate::Error::NeedsSnapshot) if the log no longer holds every
    /// change from the feed's position, or a storage error.
    pub fn recv(&mut self) -> Result<Logged> {
        self.driver.recv()
    }

    /// As [`recv`](Self::recv), but gives `None` after `timeout`.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Logged>> {
        self.driver.recv_before(Instant::now().checked_add(timeout))
    }

    /// As [`recv`](Self::recv), for any executor. It reads on a thread pool, and is safe to cancel.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub async fn recv_async(&mut self) -> Result<Logged> {
        std::future::poll_fn(|context| self.driver.poll_recv(context)).await
    }

    /// Reads on the calling thread, for an event loop that may block. At the end of the log it
    /// gives `None`, and the next commit wakes `waker`.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub fn read_or_register(&mut self, waker: &Waker) -> Result<Option<Logged>> {
        self.driver.read_or_register(waker)
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Feed").field("position", &self.position()).finish_non_exhaustive()
    }
}

impl Iterator for Feed {
    type Item = Result<Logged>;

    fn next(&mut self) -> Option<Result<Logged>> {
        self.driver.read_next()
    }
}
