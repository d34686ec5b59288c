//! The table options of random streams. A table's suffix selects them.

use applyonce::{MergeFunction, TableOptions, Value};

/// The suffixes: `o` has an order-dependent merge function, `c` a commutative one, and `u` is
/// update-only.
pub const SUFFIXES: [&str; 4] = ["+o", "+c", "+uo", "+uc"];

/// The names and options of the tables of the stream with `label`.
pub fn get_options(label: &str) -> [(String, TableOptions); 4] {
    SUFFIXES.map(|suffix| {
        let table = format!("{label}{suffix}");
        let function = MergeFunction::new(suffix, move |_, value, operand| {
            merge(suffix, value, operand).ok_or_else(|| "the operand is refused".into())
        });
        let function = if suffix.ends_with('c') { function.commutative() } else { function };
        let options = TableOptions::new().set_update_only(is_update_only(&table)).merge(function);
        (table, options)
    })
}

/// Whether `table` is update-only.
pub fn is_update_only(table: &str) -> bool {
    table.ends_with("+uo") || table.ends_with("+uc")
}

/// The merge function of `table`. Both refuse an operand that is not an integer.
pub fn merge(table: &str, value: Option<&Value>, operand: &Value) -> Option<Value<'static>> {
    let operand = operand.as_int()?;
    // It tells a missing field from 0, and 1 from 1.0.
    let current = match value {
        None => 7,
        Some(Value::Int(number)) => *number,
        Some(Value::Json(text)) => text.len() as i64,
        Some(Value::Bytes(bytes)) => bytes.len() as i64,
    };
    let merged = if table.ends_with('c') {
        current ^ operand
    } else {
        (current % 1009 * 31 + operand) % 1009
    };
    Some(Value::Int(merged))
}
