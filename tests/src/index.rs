//! A hook that indexes every field and counts the records, and a check of its rows.

use std::collections::BTreeMap;

use applyonce::{BoxError, Builder, Change, HookRows, Record, Store};

/// The hook's name.
pub const NAME: &str = "index";
const COUNT: &[u8] = b"count";

/// Adds the hook to a builder.
pub fn install(builder: Builder) -> Builder {
    builder.hook(NAME, 1, hook)
}

/// Updates the index for `change`.
///
/// # Errors
///
/// If the rows do not match `change.old`, which detects a missed or repeated call.
pub fn hook(change: &Change, rows: &mut HookRows) -> Result<(), BoxError> {
    for entry in list_entries(change.old) {
        rows.get(&entry)?.ok_or("the old record was never indexed")?;
        rows.delete(entry)?;
    }
    list_entries(change.new).into_iter().try_for_each(|entry| rows.put(entry, []))?;
    let count = rows.get(COUNT)?.map_or(0, |row| i64::from_be_bytes(row.try_into().unwrap()));
    match count + i64::from(change.new.exists()) - i64::from(change.old.exists()) {
        0 => Ok(rows.delete(COUNT)?),
        count => Ok(rows.put(COUNT, count.to_be_bytes())?),
    }
}

/// Asserts that the hook's rows equal an index rebuilt from the records.
#[track_caller]
pub fn assert_matches_records(store: &Store) {
    let view = store.view();
    let records: Vec<_> = view.records().map(Result::unwrap).collect();
    let mut expected: BTreeMap<_, _> = records
        .iter()
        .flat_map(list_entries)
        .map(|entry| (entry.into_bytes(), Vec::new()))
        .collect();
    if !records.is_empty() {
        expected.insert(COUNT.into(), (records.len() as i64).to_be_bytes().into());
    }
    let stored: BTreeMap<_, _> = view.hook_rows(NAME).unwrap().map(Result::unwrap).collect();
    assert_eq!(stored, expected);
}

fn list_entries(record: &Record) -> Vec<String> {
    let record_key = (record.table(), record.key());
    let state = record.exists().then(|| format!("{:?}", (record.state(), record.residency())));
    let fields = record.fields().unwrap_or_default().iter().map(|field| format!("{field:?}"));
    state.into_iter().chain(fields).map(|term| format!("{term} in {record_key:?}")).collect()
}
