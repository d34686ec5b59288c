//! Compares a sample of a handler's records with a sequential model.

use applyonce::{Op, Version};
use applyonce_audit::TransactionRef;
use foldhash::HashMap;

use crate::handlers::{Handler, StoredRecord, apply_patch, build_index_entry};
use crate::{Result, require};

const MAX_SAMPLES: usize = 400;
/// Reading a sample warms caches, so at most one in this many transactions is sampled.
const MIN_STEP: usize = 101;

/// The sampled records, as they were before the stream.
pub struct Model<'a>(HashMap<&'a [u8], Option<StoredRecord>>);

impl<'a> Model<'a> {
    pub fn sample(handler: &dyn Handler, transactions: &[&'a [u8]]) -> Result<Self> {
        // An odd step also samples the lagging origins.
        let step = (transactions.len() / MAX_SAMPLES).max(MIN_STEP) | 1;
        let sample = |encoded: &&'a [u8]| {
            let key = TransactionRef::decode(encoded)?.writes[0].key;
            Ok((key, handler.get_record(key)?))
        };
        transactions.iter().step_by(step).map(sample).collect::<Result<_>>().map(Self)
    }

    /// Applies `delivered` to the sample, and fails unless `handler` has the same records and index.
    pub fn check(
        mut self,
        handler: &dyn Handler,
        delivered: &[&[u8]],
        has_index: bool,
    ) -> Result<()> {
        let build_entry = |key, record: &Option<StoredRecord>| match record {
            Some(record) if has_index => build_index_entry(key, Some(record.fields.as_ref())),
            _ => None,
        };
        let old_entries: HashMap<_, _> =
            self.0.iter().map(|(&key, record)| (key, build_entry(key, record))).collect();
        for encoded in delivered {
            let transaction = TransactionRef::decode(encoded)?;
            for write in &transaction.writes {
                if let Some(record) = self.0.get_mut(write.key) {
                    apply(record, write.op, transaction.header.version_of(write));
                }
            }
        }
        for (key, expected) in self.0 {
            let old = &old_entries[key];
            let new = build_entry(key, &expected);
            let [actual, expected] =
                [handler.get_record(key)?, expected].map(|record| Some(record?.fields));
            require(actual == expected, "a record differs from the model's")?;
            for entry in old.iter().chain(&new) {
                let is_expected = handler.is_in_index(entry)? == (Some(entry) == new.as_ref());
                require(is_expected, "the index differs from the model's")?;
            }
        }
        Ok(())
    }
}

/// In the workloads only puts arrive late, and only to records that exist.
fn apply(record: &mut Option<StoredRecord>, op: Op, version: Version) {
    let fields = match (op, &record) {
        (Op::Put { .. }, Some(old)) if version < old.version => return,
        (Op::Put { fields, .. }, _) => Some(fields.into()),
        (Op::Patch(patch), old) => {
            Some(apply_patch(old.as_ref().map(|record| record.fields.as_ref()), patch))
        }
        _ => None,
    };
    *record = fields.map(|fields| StoredRecord { version, fields });
}
