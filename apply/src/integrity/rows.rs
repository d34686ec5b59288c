//! Checking that one stored row decodes, and is consistent with the rows that it depends on.

use applyonce_audit::{Position, Value, Version};
use applyonce_engine::Rows;

use super::changes::{check_change_bounds, check_change_entry};
use super::report::{Problem, RecordKey};
use crate::erasure::{Purge, StoredCopy};
use crate::error::{Error, Result};
use crate::hook::HookTables;
use crate::index::{Entry, IndexCatalog};
use crate::merge::{
    Field, FieldTable, Fold, FoldContext, OperandKind, Row, Slot, StampRange, StoredOperand,
    apply_range, decode_partial_result,
};
use crate::model::do_values_match;
use crate::storage::{
    CHANGE_CURSOR_SUFFIX, ChangeBounds, ChangeHead, CountedTables, ExpiryWatermark, FencedRanges,
    ForgetBacklog, ForgetLocation, ForgetPositionBound, HookVersions, Horizon, ImportGaps,
    Keyspace, LogBounds, LoggedValueBytes, Meta, OldestDroppedBody, OperandKey, PendingLogEntry,
    Progress, ReadOnlyOperands, RestoreCount, Retention, StoredForget, StoredTables,
    StoredVersionUnit, TokenUses, TransferKind, TransferScan, UnloggedChanges, ValueOwner,
    build_expiry_key, check_record_key, check_row, check_usage_row, decode_change_cursor,
    decode_marker, decode_receipt, keys, metadata, parse_expiry_key,
};
use crate::table::Tables;

pub fn check_stored_row(
    rows: &impl Rows,
    tables: &Tables,
    progress: Option<Progress>,
    key: &[u8],
    value: &[u8],
) -> Result<Option<Problem>> {
    // Other keys can hold payloads, as a hook's do.
    let is_of_record = Keyspace::Records.contains_key(key) || Keyspace::Markers.contains_key(key);
    let record = || is_of_record.then(|| RecordKey::from_row_key(key)).flatten();
    let checked = match Keyspace::from_key(key) {
        Some(Keyspace::Records) => check_record(rows, tables, progress, key, value),
        Some(keyspace) => check_other_row(rows, keyspace, progress, key, value).map(|()| None),
        None => Err(Error::DamagedRow("key")),
    };
    match checked {
        Ok(counter) => {
            Ok(counter.and_then(|field| Some(Problem::Counter { record: record()?, field })))
        }
        Err(Error::DamagedRow(what)) => Ok(Some(Problem::Row { what, record: record() })),
        Err(Error::Invalid(_)) => Ok(Some(Problem::Row { what: "record", record: record() })),
        Err(error) => Err(error),
    }
}

fn check_other_row(
    rows: &impl Rows,
    keyspace: Keyspace,
    progress: Option<Progress>,
    key: &[u8],
    value: &[u8],
) -> Result<()> {
    let check_name = || keys::split_key(key).map(drop).ok_or(Error::DamagedRow("key"));
    match keyspace {
        Keyspace::Operands => {
            StoredOperand::decode(value)?.validate(OperandKey::parse(key)?.slot())
        }
        Keyspace::PartialResults => {
            OperandKey::parse(key)?;
            decode_partial_result(value).map(drop)
        }
        Keyspace::Transfers => metadata::decode::<TransferKind>(value, "transfer").map(drop),
        Keyspace::CacheUsage | Keyspace::EvictionQueue => check_usage_row(rows, key),
        Keyspace::DroppedBodies => check_record_key(key),
        Keyspace::Expiries => check_record_key(parse_expiry_key(key)?.1),
        Keyspace::ValueOwners => {
            ValueOwner::parse_key(key)?;
            check_record_key(ValueOwner::decode(value)?.record)
        }
        Keyspace::LoggedValueBytes => LoggedValueBytes::decode(value).map(drop),
        Keyspace::TokenUses => TokenUses::decode(value).map(drop),
        Keyspace::Copies => metadata::decode::<StoredCopy>(value, "record of a copy").map(drop),
        Keyspace::Changes => check_change_entry(rows, key, value),
        Keyspace::Cursors if keys::get_suffix(key) == CHANGE_CURSOR_SUFFIX => {
            check_name()?;
            decode_change_cursor(value).map(drop)
        }
        Keyspace::Cursors => {
            check_name()?;
            metadata::decode::<Position>(value, "cursor").map(drop)
        }
        Keyspace::Forgets => check_record_key(StoredForget::decode(value)?.record),
        Keyspace::ForgetsByRecord => {
            keys::parse_number(key)?;
            ForgetLocation::decode(value).map(drop)
        }
        Keyspace::HookRows
        | Keyspace::Imports
        | Keyspace::Metadata
        | Keyspace::NodeState
        | Keyspace::Records => check_name(),
        Keyspace::IndexEntries => Entry::decode(key, value).map(drop),
        Keyspace::Markers => {
            check_record_key(key)?;
            let marker = decode_marker(value)?;
            // Readers and commits look for no marker above this.
            let is_found =
                progress.is_none_or(|progress| Some(marker.version) <= progress.highest_marker);
            require(marker.is_forget && is_found, "forget marker")
        }
        Keyspace::Receipts => require(!decode_receipt(key, value)?.1.is_empty(), "receipt"),
        Keyspace::Purges => metadata::decode::<Purge>(value, "purge record").map(drop),
        Keyspace::Meta if *key == *ChangeBounds::key() => check_change_bounds(rows),
        Keyspace::Meta => {
            check_meta_row::<ChangeHead>(key, value)?;
            check_meta_row::<UnloggedChanges>(key, value)?;
            check_meta_row::<ForgetBacklog>(key, value)?;
            check_meta_row::<ForgetPositionBound>(key, value)?;
            check_meta_row::<FencedRanges>(key, value)?;
            check_meta_row::<RestoreCount>(key, value)?;
            check_meta_row::<HookVersions>(key, value)?;
            check_meta_row::<HookTables>(key, value)?;
            check_meta_row::<IndexCatalog>(key, value)?;
            check_meta_row::<StoredTables>(key, value)?;
            check_meta_row::<ExpiryWatermark>(key, value)?;
            check_meta_row::<CountedTables>(key, value)?;
            check_meta_row::<TransferScan>(key, value)?;
            check_meta_row::<OldestDroppedBody>(key, value)?;
            check_meta_row::<Horizon>(key, value)?;
            check_meta_row::<LogBounds>(key, value)?;
            check_meta_row::<ImportGaps>(key, value)?;
            check_meta_row::<StoredVersionUnit>(key, value)?;
            check_meta_row::<PendingLogEntry>(key, value)?;
            check_meta_row::<Progress>(key, value)?;
            check_meta_row::<Retention>(key, value)
        }
    }
}

fn check_meta_row<M: Meta>(key: &[u8], value: &[u8]) -> Result<()> {
    if *key == *M::key() { M::decode(Some(value.to_vec())).map(drop) } else { Ok(()) }
}

fn require(is_valid: bool, what: &'static str) -> Result<()> {
    if is_valid { Ok(()) } else { Err(Error::DamagedRow(what)) }
}

/// Returns the first field that does not match its operand rows.
fn check_record(
    rows: &impl Rows,
    tables: &Tables,
    progress: Option<Progress>,
    key: &[u8],
    value: &[u8],
) -> Result<Option<String>> {
    let row = Row::decode(Some(value))?;
    let mut highest = Version(0);
    check_row(&mut highest, key, &row)?;
    require(
        progress.is_none_or(|progress| progress.has_truncates || !keys::is_table_tombstone(key)),
        "truncate",
    )?;
    // A write above this replaces a record without reading it.
    // The tombstone of a collected expiry is the stamp of no write, and is at or below the horizon.
    let is_bounded = progress.is_none_or(|progress| highest <= progress.highest_version);
    require(is_bounded || Some(highest) <= Horizon::load(rows)?.effective, "stamp")?;

    // Collection removes an entry that the watermark has passed.
    if let Some(expires_at) = row.expires_at() {
        let entry = build_expiry_key(expires_at, key);
        require(rows.get(&entry)?.is_some() || *entry < *ExpiryWatermark::load(rows)?.0, "expiry")?;
    }
    find_wrong_fold(rows, tables, key, row)
}

fn find_wrong_fold(
    rows: &impl Rows,
    tables: &Tables,
    record: &[u8],
    row: Row,
) -> Result<Option<String>> {
    if row.folds().next().is_none() {
        return Ok(None);
    }
    let fields = FieldTable::from_row(&row.retained());
    let expiry = row.decode_extension().into_expiry();
    let gaps = Field {
        fold: Fold { count: row.gaps().patch_count, ..Fold::default() },
        ..Field::default()
    };
    let rules = &tables.get(record).rules();
    let rows = &mut ReadOnlyOperands { rows, record };
    for (slot, counted_above) in row.folds() {
        let (name, field) = match slot {
            Slot::Field(name) => (name, fields.get(name).ok_or(Error::DamagedRow("record"))?),
            Slot::Expiry => ("expires_at", &expiry),
            Slot::Gap => ("projected", &gaps),
        };
        let mut value = field.fold.base.clone();
        let context = &mut FoldContext { rules, rows, slot };
        let count = match apply_range(context, &mut value, StampRange::above(counted_above)) {
            // Only a program with the function can check its results.
            Err(Error::MissingMergeFunction { .. }) => continue,
            // The check of the files reports these.
            Err(Error::ValueUnavailable(_) | Error::DamagedValue(_)) => continue,
            Err(Error::NoMergeFunction(_)) => return Ok(Some(name.into())),
            count => count?,
        };
        let is_wrapped_sum = field.fold.kind == OperandKind::Add
            && wrap_to_64_bits(value.as_ref())
                .is_some_and(|sum| field.value == Some(Value::Int(sum)));
        if count != field.fold.count
            || !(do_values_match(value.as_ref(), field.value.as_ref()) || is_wrapped_sum)
        {
            return Ok(Some(name.into()));
        }
    }
    Ok(None)
}

/// The sum as format 1 computed it.
fn wrap_to_64_bits(sum: Option<&Value>) -> Option<i64> {
    Some(applyonce_audit::Number::from_value(sum?)?.to_i128()? as i64)
}
