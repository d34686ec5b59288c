//! Scans of a table or an index, which JavaScript reads a page at a time.

use std::mem;
use std::ops::Bound;

use applyonce::{Record, Value, Versions, View, json};
use napi_derive::napi;
use serde::Deserialize;

use crate::failure::{Result, run_export};
use crate::output::{Output, load_values};

/// A page ends with the entry that takes it past this size.
const PAGE_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
pub struct Key(#[serde(with = "json::key")] pub Vec<u8>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Query {
    source: Source,
    /// How many records to skip, without loading their values.
    offset: u64,
    /// Whether a page holds keys in place of entries.
    keys_only: bool,
}

/// The values of an index query are JSON text.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Source {
    Table {
        name: String,
        range: (Bound<Key>, Bound<Key>),
        reverse: bool,
    },
    Index {
        name: String,
        equal: Vec<String>,
        range: (Bound<String>, Bound<String>),
        prefix: Option<String>,
        reverse: bool,
    },
}

type Records = Box<dyn Iterator<Item = applyonce::Result<Record>>>;

#[napi]
pub struct Cursor {
    /// `None` after the last page, so that the view is released.
    records: Option<Records>,
    /// What remains of the query's offset.
    skip_count: u64,
    keys_only: bool,
    unit: Versions,
}

impl Cursor {
    pub fn open(view: &View, query: Query, unit: Versions) -> Result<Self> {
        let records: Records = match query.source {
            Source::Table { name, range: (lower, upper), reverse } => {
                let range = (lower.map(|key| key.0), upper.map(|key| key.0));
                let scan = view.scan(&name).range::<Vec<u8>>(range);
                Box::new(if reverse { scan.reverse() } else { scan })
            }
            Source::Index { name, equal, range: (lower, upper), prefix, reverse } => {
                let mut scan = view.index(&name)?;
                for text in &equal {
                    scan = scan.equal(Value::json(text)?);
                }
                let range = (parse_bound(&lower)?, parse_bound(&upper)?);
                if range != (Bound::Unbounded, Bound::Unbounded) {
                    scan = scan.range::<Value>(range);
                }
                if let Some(text) = &prefix {
                    scan = scan.prefix(Value::json(text)?);
                }
                Box::new(if reverse { scan.reverse() } else { scan })
            }
        };
        let Query { offset: skip_count, keys_only, .. } = query;
        Ok(Self { records: Some(records), skip_count, keys_only, unit })
    }

    /// Unlike [`Iterator::skip`], this reports an error among the skipped records.
    fn skip_offset(&mut self) -> Result<()> {
        let skip_count = usize::try_from(mem::take(&mut self.skip_count)).unwrap_or(usize::MAX);
        for record in self.records.iter_mut().flatten().take(skip_count) {
            record?;
        }
        Ok(())
    }
}

fn parse_bound(bound: &Bound<String>) -> Result<Bound<Value<'_>>> {
    Ok(match bound {
        Bound::Included(text) => Bound::Included(Value::json(text)?),
        Bound::Excluded(text) => Bound::Excluded(Value::json(text)?),
        Bound::Unbounded => Bound::Unbounded,
    })
}

#[napi]
impl Cursor {
    /// An array of up to `max_count` entries or keys, which is empty at the end.
    #[napi]
    pub fn read_page(&mut self, max_count: u32) -> napi::Result<String> {
        run_export(|| {
            self.skip_offset()?;
            let mut output = Output::new(self.unit);
            output.write_array(|output| -> Result<()> {
                for record in self.records.iter_mut().flatten().take(max_count as usize) {
                    let record = record?;
                    if self.keys_only {
                        output.begin_item().write_key(record.key());
                    } else {
                        load_values(&record)?;
                        output.begin_item().write_table_entry(&record);
                    }
                    if output.size_bytes() > PAGE_BYTES {
                        break;
                    }
                }
                Ok(())
            })?;
            Ok(output.finish())
        })
    }

    #[napi]
    pub fn close(&mut self) {
        self.records = None;
    }
}
