//! The merge functions that every program has. Stores refold with them, so their results must never
//! change.

use std::collections::{BTreeMap, BTreeSet};

use applyonce_audit::{Value, json};
use serde_json::value::RawValue;

use super::options::MergeFunction;
use crate::error::BoxError;

const JSON_MERGE_PATCH: &str = "json_merge_patch";
const SET_UNION: &str = "set_union";

impl MergeFunction {
    /// The built-in function called `name`, which every program has.
    pub fn built_in(name: &str) -> Option<Self> {
        match name {
            JSON_MERGE_PATCH => Some(Self::json_merge_patch()),
            SET_UNION => Some(Self::set_union()),
            _ => None,
        }
    }

    /// Applies the operand as a JSON merge patch (RFC 7386): objects merge member by member, `null`
    /// removes a member, and any other value, bytes included, replaces the target.
    pub fn json_merge_patch() -> Self {
        Self::new(JSON_MERGE_PATCH, |_, value, operand| apply_merge_patch(value, operand))
    }

    /// Adds the items of the operand, an array, to the array in the field, and drops repeats. The
    /// result has the 64-bit integers in order, and then the other items in byte order of their JSON.
    /// It is commutative, and refuses an operand or a field that is not an array; a null field is empty.
    pub fn set_union() -> Self {
        Self::new(SET_UNION, |_, value, operand| unite_arrays(value, operand)).commutative()
    }
}

/// The values stay text, so that numbers keep their spelling.
type Members<'a> = BTreeMap<String, &'a RawValue>;

fn get_json_text<'a>(value: &'a Value) -> Option<&'a str> {
    if let Value::Json(text) = value { Some(text) } else { None }
}

/// Returns `None` unless `text` is an object. `{"$base64": …}` means bytes, so it is not one.
fn parse_object(text: &str) -> Result<Option<Members<'_>>, BoxError> {
    if !text.starts_with('{') {
        return Ok(None);
    }
    let members: Members =
        serde_json::from_str(text).map_err(|_| "a member's name has a lone surrogate")?;
    let is_bytes = members.len() == 1 && members.contains_key("$base64");
    Ok(if is_bytes { None } else { Some(members) })
}

fn apply_merge_patch(value: Option<&Value>, operand: &Value) -> Result<Value<'static>, BoxError> {
    let Some(patch) = get_json_text(operand) else { return Ok(operand.clone().into_owned()) };
    let mut merged = Vec::new();
    write_merged(value.and_then(get_json_text), patch, &mut merged)?;
    Ok(Value::json(str::from_utf8(&merged)?)?.into_owned())
}

fn write_merged(target: Option<&str>, patch: &str, out: &mut Vec<u8>) -> Result<(), BoxError> {
    let Some(patch_members) = parse_object(patch)? else {
        out.extend_from_slice(patch.as_bytes());
        return Ok(());
    };
    let target_members = parse_object(target.unwrap_or_default())?.unwrap_or_default();
    let names: BTreeSet<&String> = target_members.keys().chain(patch_members.keys()).collect();

    out.push(b'{');
    let members_offset = out.len();
    for name in names {
        let target = target_members.get(name).map(|value| value.get());
        let patch = patch_members.get(name).map(|value| value.get());
        if patch == Some("null") {
            continue;
        }
        if out.len() > members_offset {
            out.push(b',');
        }
        json::write_string(name, out);
        out.push(b':');
        match patch {
            Some(patch) => write_merged(target, patch, out)?,
            None => out.extend_from_slice(target.unwrap_or_default().as_bytes()),
        }
    }
    out.push(b'}');
    Ok(())
}

fn parse_array<'a>(value: &'a Value) -> Option<Vec<&'a RawValue>> {
    serde_json::from_str(get_json_text(value)?).ok()
}

fn unite_arrays(value: Option<&Value>, operand: &Value) -> Result<Value<'static>, BoxError> {
    let added = parse_array(operand).ok_or("the operand is not an array")?;
    let stored = match value {
        Some(value) if !value.is_null() => parse_array(value).ok_or("the field is not an array")?,
        _ => Vec::new(),
    };
    // Values are canonical, so equal items have equal text.
    let mut items = Vec::from_iter(stored.into_iter().chain(added).map(RawValue::get));
    items.sort_by_key(|&text| (text.parse::<i64>().map_err(drop), text));
    items.dedup();
    Ok(Value::Json(format!("[{}]", items.join(",")).into()))
}
