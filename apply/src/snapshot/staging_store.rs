//! A store's rows while an install or restore builds them in a staging engine.

use applyonce_audit::{Op, Position, Stamp, Version, codec};
use applyonce_engine::{BufferView, Engine, Rows, WriteBuffer};

use crate::erasure::read_forgets_of;
use crate::error::Result;
use crate::merge::{Merge, Row, StampedWrite, StoredOperand, build_stamped_write};
use crate::model::{Time, WriteOutcome};
use crate::storage::{
    Journal, Keyspace, Meta, OperandKey, OperandRows, Progress, ReceiptCache, ReplicatedVersions,
    StoredForget, TableFilter, TransferScan, decode_marker, decode_receipt, for_each_row, keys,
    read_marker, read_row, truncate_table, update_expiry_entry,
};
use crate::table::Tables;

pub struct StagingStore {
    buffer: WriteBuffer,
    pub journal: Journal,
    pub receipts: ReceiptCache,
    pub tables: Tables,
    pub highest_version: Version,
    pub highest_marker: Option<Version>,
    pub highest_message: Option<Version>,
    /// The highest `until` of any request token.
    highest_until: Option<Version>,
    has_truncates: bool,
    pub has_extended_rows: bool,
    pub tables_with_residency: TableFilter,
}

impl StagingStore {
    pub fn new(engine: Box<dyn Engine>, buffer_bytes: usize, tables: Tables) -> Result<Self> {
        let (buffer, writer) =
            WriteBuffer::open(engine, Journal::get_unlogged_buffer_bytes(buffer_bytes))?;
        let journal = Journal::unlogged(writer);
        let receipts = ReceiptCache::default();
        Ok(Self {
            buffer,
            journal,
            receipts,
            tables,
            highest_version: Version(0),
            highest_marker: None,
            highest_message: None,
            highest_until: None,
            has_truncates: false,
            has_extended_rows: false,
            tables_with_residency: TableFilter::default(),
        })
    }

    pub fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.journal.flush_if_full()?;
        if Keyspace::Records.contains_key(key) {
            let row = Row::decode(Some(value))?;
            self.has_truncates |= keys::is_table_tombstone(key);
            self.has_extended_rows |= !row.extension.is_empty();
            if !row.retained().residency.is_empty() {
                self.tables_with_residency.insert(key);
            }
            update_expiry_entry(&mut self.journal.buffer, key, None, row.expires_at())?;
        }
        Ok(self.journal.buffer.set(key, Some(value))?)
    }

    pub fn save<M: Meta>(&mut self, value: &M) -> Result<()> {
        self.set(&M::key(), &codec::encode(value))
    }

    /// The rows as they are now.
    pub fn view(&mut self) -> Result<BufferView> {
        self.receipts.flush(&mut self.journal.buffer)?;
        Ok(self.buffer.view(self.journal.buffer.sequence()))
    }

    pub fn copy(&mut self, rows: &impl Rows, keyspace: Keyspace) -> Result<()> {
        for_each_row(rows, keyspace.full_range(), |key, value| match keyspace {
            Keyspace::Markers => self.raise_marker(key, &decode_marker(value)?),
            Keyspace::Receipts => self.add_receipt(key, value),
            Keyspace::Operands => {
                self.load_operand(&OperandKey::parse(key)?, &StoredOperand::decode(value)?)
            }
            _ => self.set(key, value),
        })
    }

    pub fn marker(&self, record: &[u8]) -> Result<Option<Stamp>> {
        if self.highest_marker.is_none() {
            Ok(None)
        } else {
            read_marker(&self.journal.buffer, record)
        }
    }

    pub fn raise_marker(&mut self, key: &[u8], marker: &Stamp) -> Result<()> {
        if self.marker(key)?.is_some_and(|known| known.version >= marker.version) {
            return Ok(());
        }
        self.highest_marker = self.highest_marker.max(Some(marker.version));
        self.highest_version = self.highest_version.max(marker.version);
        self.set(&keys::with_keyspace(key, Keyspace::Markers), &codec::encode(marker))
    }

    pub fn load_operand(&mut self, key: &OperandKey, stored: &StoredOperand) -> Result<()> {
        self.journal.flush_if_full()?;
        let mut operands = OperandRows::new(&mut self.journal.buffer, key.record);
        operands.load(key.slot(), key.stamp.as_ref(), stored)?;
        self.highest_until = self.highest_until.max(operands.highest_until());
        Ok(())
    }

    pub fn add_receipt(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let (origin, keys) = decode_receipt(key, value)?;
        self.journal.flush_if_full()?;
        self.receipts.insert(&mut self.journal.buffer, &origin, keys)?;
        self.receipts.flush(&mut self.journal.buffer)
    }

    /// Merges writes into a record, and returns whether any of them had an effect. `may_be_ahead`
    /// says that they may have no receipt in either store.
    pub fn merge<'a>(
        &mut self,
        record: &[u8],
        writes: impl IntoIterator<Item = StampedWrite<'a>>,
        may_be_ahead: bool,
    ) -> Result<bool> {
        self.journal.flush_if_full()?;
        let stored = read_row(&self.journal.buffer, record)?;
        let tables = self.tables.clone();
        let rules = tables.get(record).rules();
        let mut merge = Merge::new(Row::decode(stored.as_deref())?, rules);
        let mut operands = OperandRows::new(&mut self.journal.buffer, record);
        let mut has_effect = false;
        if may_be_ahead {
            merge.allow_repeats();
        }
        for (stamp, write) in writes {
            has_effect |= merge.write(stamp, &write, &mut operands)? != WriteOutcome::Superseded;
        }
        if may_be_ahead {
            merge.allow_repeats();
        }
        self.highest_until = self.highest_until.max(operands.highest_until());
        if has_effect {
            self.set(record, &merge.into_row()?)?;
            if keys::is_table_tombstone(record) {
                truncate_table(&mut self.journal, record, rules, |_| false, |_, _, _, _| Ok(()))?;
            }
        }
        Ok(has_effect)
    }

    /// Merges each forget marker into its record.
    pub fn apply_markers(&mut self) -> Result<()> {
        for_each_row(&self.view()?, Keyspace::Markers.full_range(), |key, value| {
            let marker = decode_marker(value)?;
            self.merge(
                &keys::with_keyspace(key, Keyspace::Records),
                [build_forget_write(&marker)],
                false,
            )
            .map(drop)
        })
    }

    pub fn merge_markers(&mut self, other: &impl Rows) -> Result<()> {
        self.copy(other, Keyspace::Markers)?;
        self.apply_markers()
    }

    /// Records a forget, to be purged and certified, for each marker that no request accounts for.
    pub fn request_new_forgets(&mut self, now: Time, position: Position) -> Result<()> {
        let rows = self.view()?;
        for_each_row(&rows, Keyspace::Markers.full_range(), |key, value| {
            let record = keys::with_keyspace(key, Keyspace::Records);
            let marker = decode_marker(value)?;
            let forgets = read_forgets_of(&rows, &record)?;
            if forgets.iter().all(|forget| forget.version < marker.version) {
                self.journal.flush_if_full()?;
                StoredForget::from_marker(&record, marker, now).stage_rows(
                    &mut self.journal,
                    position,
                    false,
                )?;
            }
            Ok(())
        })
    }

    /// Closes the engine, with rows that reflect the log up to `position`.
    pub fn finish(mut self, position: Position) -> Result<()> {
        let Self { highest_version, highest_marker, highest_message, has_truncates, .. } = self;
        let highest_collectable = Some(highest_version).max(self.highest_until);
        self.receipts.flush(&mut self.journal.buffer)?;
        self.save(&TransferScan::default())?;
        self.save(&Progress {
            position,
            highest_version,
            highest_marker,
            highest_message,
            highest_collectable,
            has_truncates,
            has_extended_rows: self.has_extended_rows,
            tables_with_residency: self.tables_with_residency,
            replicated_versions: ReplicatedVersions::Unknown,
        })?;
        self.journal.buffer.freeze()?;
        Ok(self.buffer.wait_for_checkpoint()?)
    }
}

/// The write that is equivalent to `marker`.
fn build_forget_write(marker: &Stamp) -> StampedWrite<'_> {
    build_stamped_write(marker.as_ref(), Op::Erased { forgotten_at: marker.version })
}
