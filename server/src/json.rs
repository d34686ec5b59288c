//! The JSON forms of records, log entries and changes, in responses and in the commands' output.

use applyonce::changes::ChangeBatch;
use applyonce::index::Violation;
use applyonce::{FieldsRef, Logged, Record, State, json};

/// Appends a record as a JSON object.
///
/// # Errors
/// If one of its large values cannot be read. Nothing is appended then.
pub fn write_record(record: &Record, out: &mut Vec<u8>) -> applyonce::Result<()> {
    write_record_members(record, record.state(), record.try_fields()?, out);
    out.push(b'}');
    Ok(())
}

/// Appends a record with the given `state` and `fields`, and leaves its object open.
pub(crate) fn write_record_members(
    record: &Record,
    state: State,
    fields: Option<FieldsRef>,
    out: &mut Vec<u8>,
) {
    out.extend_from_slice(br#"{"table":"#);
    json::write_string(record.table(), out);
    out.extend_from_slice(br#","key":"#);
    json::write_key(record.key(), out);
    out.extend_from_slice(br#","state":"#);
    json::write_string(state.name(), out);
    if let Some(fields) = fields {
        out.extend_from_slice(br#","fields":"#);
        fields.write_json(out);
    }
    let residency = record.residency();
    if !residency.is_empty() {
        out.extend_from_slice(br#","residency":"#);
        residency.write_json(out);
    }
    if let Some(expires_at) = record.expires_at() {
        out.extend(format!(r#","expires_at":{expires_at}"#).bytes());
    }
}

/// Appends a transaction with its position. It may hold only some of the writes, so the wrapper
/// object also keeps `apply` from accepting it as a whole transaction.
pub fn write_logged(logged: &Logged, out: &mut Vec<u8>) {
    out.extend(format!(r#"{{"position":{},"transaction":"#, logged.position).bytes());
    logged.write_json(out);
    out.push(b'}');
}

/// Appends the duplicates in a unique index as a JSON object.
pub fn write_violation(violation: &Violation, out: &mut Vec<u8>) {
    out.extend_from_slice(br#"{"values":"#);
    write_array(&violation.values, out, |value, out| value.write_json(out));
    out.extend_from_slice(br#","keys":"#);
    write_array(&violation.keys, out, |key, out| json::write_key(key, out));
    out.extend(format!(r#","record_count":{}}}"#, violation.record_count).bytes());
}

fn write_array<T>(items: &[T], out: &mut Vec<u8>, write_item: impl Fn(&T, &mut Vec<u8>)) {
    out.push(b'[');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_item(item, out);
    }
    out.push(b']');
}

/// Appends a batch of the change feed. The flags of a change are omitted when they are false.
///
/// # Errors
/// As [`write_record`]. `out` then ends in a part of the batch.
pub fn write_change_batch(batch: &ChangeBatch, out: &mut Vec<u8>) -> applyonce::Result<()> {
    out.extend(format!(r#"{{"position":"{}""#, batch.position).bytes());
    if let Some(identity) = &batch.identity {
        out.extend_from_slice(br#","origin":"#);
        json::write_string(&identity.origin, out);
        out.extend(format!(r#","log_key":{}"#, identity.log_key).bytes());
    }
    out.extend(format!(r#","ends_transaction":{},"changes":["#, batch.ends_transaction).bytes());
    for (index, change) in batch.changes.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        out.extend_from_slice(br#"{"old":"#);
        write_record(&change.old, out)?;
        out.extend_from_slice(br#","new":"#);
        write_record(&change.new, out)?;
        let flags = [
            ("is_forget", change.is_forget),
            ("is_old_erased", change.is_old_erased),
            ("is_new_erased", change.is_new_erased),
        ];
        for (name, _) in flags.into_iter().filter(|(_, is_set)| *is_set) {
            out.extend(format!(r#","{name}":true"#).bytes());
        }
        out.push(b'}');
    }
    out.extend_from_slice(b"]}");
    Ok(())
}
