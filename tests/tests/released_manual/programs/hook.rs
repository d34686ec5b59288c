use applyonce::{BoxError, Change, HookRows, Result, Store};

fn count_records(change: &Change, rows: &mut HookRows) -> Result<(), BoxError> {
    let table = change.new.table();
    let count = match rows.get(table)? {
        Some(row) => i64::from_be_bytes(row.as_slice().try_into()?),
        None => 0,
    };
    let step = i64::from(change.new.exists()) - i64::from(change.old.exists());
    Ok(rows.put(table, (count + step).to_be_bytes())?)
}

fn open() -> Result<Store> {
    Store::builder("data").node("a").hook("counts", 1, count_records).open()
}
