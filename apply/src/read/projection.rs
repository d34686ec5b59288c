//! Projections: what a node may be sent of a transaction.

use applyonce_audit::{
    Fields, Op, Patch, ResidencyRef, StampRef, Transaction, TransactionRef, Write,
};
use applyonce_engine::Rows;

use super::logged::Logged;
use super::view::View;
use crate::commit::drop_repeats;
use crate::error::Result;
use crate::merge::Row;
use crate::storage::{Keyspace, Meta, Progress, StoredTables, TransferScan, read_row};

/// Projects transactions for one node, by the residencies that `rows` have.
pub struct Projector<'a, R> {
    rows: &'a R,
    node: &'a str,
    progress: Progress,
    scan: TransferScan,
    /// Loaded for the first write that is projected.
    tables: Option<StoredTables>,
}

impl<'a, R: Rows> Projector<'a, R> {
    pub fn new(rows: &'a R, node: &'a str) -> Result<Self> {
        let (progress, scan) = (Progress::load(rows)?, TransferScan::load(rows)?);
        Ok(Self { rows, node, progress, scan, tables: None })
    }

    /// The projection of `logged`, or `None` if that is the transaction itself. Only the writes to
    /// the records that `is_selected` are projected.
    pub fn project_logged(
        &mut self,
        logged: &Logged,
        is_selected: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Transaction>> {
        let transaction = TransactionRef::decode(logged.transaction.as_bytes())?;
        self.project(&transaction, |index| logged.get_residency(index), is_selected)
    }

    /// `get_residency` gives the residency that a patch or a publish was committed under.
    fn project<'r>(
        &mut self,
        transaction: &TransactionRef,
        get_residency: impl Fn(usize) -> ResidencyRef<'r>,
        is_selected: impl Fn(&[u8]) -> bool,
    ) -> Result<Option<Transaction>> {
        let mut projected: Option<Transaction> = None;
        for (index, write) in transaction.writes.iter().enumerate() {
            let record = Keyspace::Records.build_key(write.table, write.key);
            let is_withheld = write.op.has_payload()
                && is_selected(&record)
                && !self.is_resident(
                    &record,
                    transaction.stamp(index),
                    write,
                    get_residency(index),
                )?;
            if is_withheld && self.has_body(write)? {
                let projected = projected.get_or_insert_with(|| {
                    let mut earlier = Transaction::with_header(&transaction.header);
                    transaction.writes[..index].iter().for_each(|write| earlier.push(*write));
                    earlier
                });
                self.push_projection(projected, write)?;
            } else if let Some(projected) = &mut projected {
                projected.push(*write);
            }
        }
        Ok(projected)
    }

    /// A write that is still part of its record goes where the record is now. Any other goes where
    /// it was written for.
    fn is_resident(
        &self,
        record: &[u8],
        stamp: StampRef,
        write: &Write,
        committed_under: ResidencyRef,
    ) -> Result<bool> {
        let was_resident = match write.op {
            Op::Put { residency, .. } | Op::Invalidate { residency, .. } => {
                residency.includes(self.node)
            }
            _ => committed_under.includes(self.node),
        };
        if was_resident && !self.scan.may_have_residency(&self.progress, record) {
            return Ok(true);
        }
        let stored = read_row(self.rows, record)?;
        let row = Row::decode(stored.as_deref())?.retained();
        let is_current = match write.op {
            Op::Put { .. } | Op::Invalidate { .. } => row.base_stamp() == Some(stamp),
            Op::Patch(_) => row.base_stamp() < Some(stamp) && row.patched >= Some(stamp),
            _ => false,
        };
        // A put that this store has not applied yet replaces the residency.
        let replaces_residency = write.op.replaces_record() && row.stamp() < Some(stamp);
        let is_resident_now = row.residency.includes(self.node);
        Ok(if is_current {
            is_resident_now
        } else {
            was_resident && (is_resident_now || replaces_residency)
        })
    }

    fn get_stub_fields(&mut self, table: &str) -> Result<&[Box<str>]> {
        if self.tables.is_none() {
            self.tables = Some(StoredTables::load(self.rows)?);
        }
        let options = self.tables.as_ref().and_then(|tables| tables.0.get(table));
        Ok(options.map_or(&[], |options| &options.stub_fields))
    }

    fn has_body(&mut self, write: &Write) -> Result<bool> {
        let stub_fields = self.get_stub_fields(write.table)?;
        let is_body = |name: &str| !stub_fields.iter().any(|stub_field| **stub_field == *name);
        Ok(match write.op {
            Op::Put { fields, .. } | Op::Invalidate { fields, .. } | Op::Publish(fields) => {
                fields.iter().any(|(name, _)| is_body(name))
            }
            Op::Patch(patch) => patch.iter().any(|(name, _)| is_body(name)),
            _ => false,
        })
    }

    fn push_projection(&mut self, transaction: &mut Transaction, write: &Write) -> Result<()> {
        let stub_fields = self.get_stub_fields(write.table)?;
        let is_stub = |name: &str| stub_fields.iter().any(|stub_field| **stub_field == *name);
        let (stub, patch): (Fields, Patch) = match write.op {
            Op::Put { fields, .. } | Op::Invalidate { fields, .. } | Op::Publish(fields) => {
                (fields.iter().filter(|(name, _)| is_stub(name)).collect(), Patch::new())
            }
            Op::Patch(patch) => {
                (Fields::default(), patch.iter().filter(|(name, _)| is_stub(name)).collect())
            }
            _ => Default::default(),
        };
        let fields = stub.as_ref();
        let op = match write.op {
            Op::Put { residency, .. } => Op::Put { fields, residency },
            Op::Invalidate { residency, .. } => Op::Invalidate { fields, residency },
            Op::Publish(_) => Op::Publish(fields),
            _ => Op::Patch(patch.as_ref()),
        };
        transaction.push(Write { op, is_projected: true, ..*write });
        Ok(())
    }
}

impl View {
    /// What `node` may be sent of `transaction`: the same identity and stamps, with only the stub
    /// fields of the records whose residency leaves it out.
    ///
    /// Take the view after the transaction was applied. For what is in the log, prefer
    /// [`Feed::for_node`](crate::Feed::for_node), which also knows the residency of a patch whose
    /// record has since been replaced.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `transaction` does not decode; if the view has
    /// expired; or on a storage error.
    pub fn project(&self, transaction: impl AsRef<[u8]>, node: &str) -> Result<Transaction> {
        let mut transaction = TransactionRef::decode(transaction.as_ref())?;
        // Projected writes are never dropped as no-ops, so the stamps would shift.
        drop_repeats(&mut transaction);
        let mut projector = Projector::new(&self.rows, node)?;
        let projected = projector.project(&transaction, |_| ResidencyRef::default(), |_| true)?;
        Ok(projected.unwrap_or_else(|| Transaction::from(&transaction)))
    }

    /// As [`project`](Self::project), for an entry of this store's log. Returns `None` if `node`
    /// may be sent the transaction as it is.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn project_logged(&self, logged: &Logged, node: &str) -> Result<Option<Transaction>> {
        Projector::new(&self.rows, node)?.project_logged(logged, |_| true)
    }
}
