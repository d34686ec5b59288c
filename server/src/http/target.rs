//! Parses a request's path and query. Keys are arbitrary bytes, which axum's extractors reject.

use applyonce::Limits;
use hyper::{StatusCode, Uri};
use percent_encoding::percent_decode_str;

use super::error::{ApiError, Result};
use crate::api::{RESERVED_PREFIX, is_reserved};

pub fn check_table(table: &str) -> Result<()> {
    Limits::check_name("table name", table)?;
    if is_reserved(table) {
        let message = format_args!("tables whose names begin with {RESERVED_PREFIX} are reserved");
        return Err(ApiError::new(StatusCode::FORBIDDEN, "reserved_table", message));
    }
    Ok(())
}

/// Returns the third path segment, as in `/v1/tables/{name}` or `/v1/members/{name}`.
pub fn parse_name(uri: &Uri) -> Result<String> {
    decode_name(uri, 3)
}

pub fn parse_table(uri: &Uri) -> Result<String> {
    let table = parse_name(uri)?;
    check_table(&table)?;
    Ok(table)
}

/// The table and key of `/v1/tables/{table}/records/{key}`.
pub fn parse_record(uri: &Uri) -> Result<(String, Vec<u8>)> {
    let key = parse_key(uri)?;
    Ok((parse_table(uri)?, key))
}

/// Returns the index's name in `/v1/shards/{shard}/indexes/{name}`.
pub fn parse_shard_index(uri: &Uri) -> Result<String> {
    decode_name(uri, 5)
}

/// Returns the field's name in `/v1/tables/{table}/records/{key}/fields/{field}`. It may be empty.
pub fn parse_field(uri: &Uri) -> Result<String> {
    let field = decode_name(uri, 7)?;
    if !field.is_empty() {
        Limits::check_name("field name", &field)?;
    }
    Ok(field)
}

fn decode_name(uri: &Uri, index: usize) -> Result<String> {
    String::from_utf8(decode_segment(uri, index))
        .map_err(|_| ApiError::invalid("a name must be UTF-8"))
}

/// Returns the fifth path segment: the key of a record, or the ID of an issuer's key.
pub fn parse_key(uri: &Uri) -> Result<Vec<u8>> {
    let key = decode_segment(uri, 5);
    Limits::check_key(&key)?;
    Ok(key)
}

/// As [`parse_record`], but rejects a query. An unescaped `?` may have been meant as part of the
/// key, and ignoring the rest would write to another record.
pub fn parse_record_without_query(uri: &Uri) -> Result<(String, Vec<u8>)> {
    match uri.query() {
        Some(_) => Err(ApiError::invalid("the route takes no query; in a key, write `?` as %3F")),
        None => parse_record(uri),
    }
}

fn decode_segment(uri: &Uri, index: usize) -> Vec<u8> {
    percent_decode_str(uri.path().split('/').nth(index).unwrap_or_default()).collect()
}

/// The parameters of a request.
pub struct Query(Vec<(&'static str, Vec<u8>)>);

impl Query {
    /// Rejects parameters that are not in `known`, so that a misspelled one is not ignored.
    pub fn parse(uri: &Uri, known: &[&'static str]) -> Result<Self> {
        Self::parse_with_repeats(uri, known, &[])
    }

    /// As [`parse`](Self::parse), but accepts several values for the `repeatable` parameters.
    pub fn parse_with_repeats(
        uri: &Uri,
        known: &[&'static str],
        repeatable: &[&str],
    ) -> Result<Self> {
        let mut query = Self(Vec::new());
        for pair in uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let is_repeated = query.get_bytes(name).is_some() && !repeatable.contains(&name);
            let known_name = known.iter().find(|known_name| **known_name == name);
            let (Some(name), false) = (known_name, is_repeated) else {
                return Err(ApiError::invalid(format_args!(
                    "a parameter is unknown or repeated; this route takes [{}]",
                    known.join(", ")
                )));
            };
            query.0.push((name, percent_decode_str(&value.replace('+', " ")).collect()));
        }
        Ok(query)
    }

    pub fn get_bytes(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().find(|(known, _)| *known == name).map(|(_, value)| &value[..])
    }

    pub fn get_all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter(move |(known, _)| *known == name).map(|(_, value)| &value[..])
    }

    pub fn get_text(&self, name: &str) -> Result<Option<String>> {
        self.parse_value(name, "UTF-8")
    }

    pub fn get_number(&self, name: &str) -> Result<Option<u64>> {
        self.parse_value(name, "a non-negative integer")
    }

    pub fn get_flag(&self, name: &str) -> Result<bool> {
        Ok(self.parse_value(name, "true or false")?.unwrap_or(false))
    }

    /// Returns the maximum number of items in a page.
    pub fn get_limit(&self) -> Result<usize> {
        match self.get_number("limit")?.unwrap_or(1000) {
            limit @ 1..=10_000 => Ok(limit as usize),
            _ => Err(ApiError::invalid("limit must be from 1 to 10000")),
        }
    }

    fn parse_value<T: std::str::FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let parse = |value| {
            let parsed = str::from_utf8(value).ok().and_then(|text| text.parse().ok());
            parsed.ok_or_else(|| ApiError::invalid(format_args!("{name} must be {expected}")))
        };
        self.get_bytes(name).map(parse).transpose()
    }
}
