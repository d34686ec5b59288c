//! One handler's store, and its position in the series of transactions.

use std::ops::Range;
use std::path::Path;

use tempfile::TempDir;

use super::model::Model;
use crate::handlers::{Handler, HandlerKind};
use crate::workload::{Key, SMALL_VALUE_BYTES, Series, Shape, Stream, Writes};
use crate::{Result, create_temp_directory, machine, require};

/// The size of a commit that is not timed, in bytes of values.
const BULK_BYTES: usize = 10 << 20;

pub struct BenchmarkStore {
    /// Declared before `directory`, so that it is dropped first. `None` while the store is closed.
    handler: Option<Box<dyn Handler>>,
    directory: TempDir,
    pub kind: HandlerKind,
    pub series: Series,
    /// The keys of the records, in order.
    pub keys: Vec<Key>,
    /// The number of the first transaction that has not been delivered.
    pub next: usize,
    /// The numbers of puts that `again-old` re-delivers.
    pub old_puts: Option<Range<usize>>,
}

impl BenchmarkStore {
    /// Creates every record, in key order because that is quickest.
    pub fn fill(kind: HandlerKind, series: Series) -> Result<Self> {
        let directory = create_temp_directory()?;
        let next = series.records;
        let handler = Some(kind.open(directory.path(), series.shape)?);
        let keys = series.build_sorted_keys();
        let store = Self { handler, directory, kind, series, keys, next, old_puts: None };
        store.load(0..next, |part| {
            part.map(|number| series.build_insert(number, store.keys[number])).collect()
        })?;
        store.warm_up()?;
        Ok(store)
    }

    pub fn handler(&self) -> &dyn Handler {
        self.handler.as_deref().expect("a store that failed to reopen ends the run")
    }

    pub fn warm_up(&self) -> Result<()> {
        require(self.handler().warm_up()? == self.series.records, "the store lacks records")
    }

    /// Closes the store, runs `work` on its directory, and opens it again.
    pub fn with_store_closed<T>(&mut self, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        self.handler = None;
        let value = work(self.directory.path())?;
        self.handler = Some(self.kind.open(self.directory.path(), self.series.shape)?);
        Ok(value)
    }

    /// Applies the next puts without timing them, and returns their numbers.
    pub fn load_puts(&mut self, count: usize) -> Result<Range<usize>> {
        let numbers = self.next..self.next + count;
        self.load(numbers.clone(), |part| self.series.build_stream(Writes::Puts, part))?;
        self.next += count;
        Ok(numbers)
    }

    fn load(
        &self,
        numbers: Range<usize>,
        build_stream: impl Fn(Range<usize>) -> Stream,
    ) -> Result<()> {
        let step = match self.series.shape {
            Shape::Opaque(bytes) => BULK_BYTES / bytes,
            _ => BULK_BYTES / SMALL_VALUE_BYTES,
        };
        for first in numbers.clone().step_by(step) {
            let part = first..numbers.end.min(first + step);
            let stream = build_stream(part.clone());
            let stream = if self.kind == HandlerKind::Sqlite { stream.to_json()? } else { stream };
            let applied = self.handler().commit(&stream.transactions())?;
            require(applied == part.len(), "a new transaction was reported as a duplicate")?;
        }
        Ok(())
    }

    /// Passes the next `count` transactions to `deliver`, which returns the length of the prefix
    /// that it delivered. Then checks the store against the model.
    pub fn advance<T>(
        &mut self,
        writes: Writes,
        count: usize,
        deliver: impl FnOnce(&mut Self, &Stream) -> Result<(usize, T)>,
    ) -> Result<T> {
        let stream = self.series.build_stream(writes, self.next..self.next + count);
        let transactions = stream.transactions();
        let model = Model::sample(self.handler(), &transactions)?;
        machine::wait_until_idle()?;
        let (delivered, value) = deliver(self, &stream)?;
        self.next += delivered;
        let has_index = self.series.shape == Shape::Indexed;
        model.check(self.handler(), &transactions[..delivered], has_index)?;
        Ok(value)
    }
}
