//! The calls that can be slow, and so run on a thread of their own.

use applyonce::changes::ChangePosition;
use applyonce::index::Index;
use applyonce::{Fields, LogKey, Op, Position, Record, Store};
use serde::{Deserialize, Serialize};

use crate::bodies::BodyCommand;
use crate::commit::parse_revision;
use crate::failure::{Failure, Result, check_injected_panic};
use crate::feed::{encode_receipts, has_receipts};
use crate::input::Input;
use crate::numbers::HostNumber;
use crate::options::TableConfig;
use crate::output::Output;
use crate::promise::Response;
use crate::scan::Key;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
pub enum Command {
    SetTableOptions {
        table: String,
        options: TableConfig,
    },
    ListTables {},
    CreateIndex {
        name: String,
        table: String,
        fields: Vec<String>,
        unique: bool,
        multi_entry: bool,
    },
    DropIndex {
        name: String,
    },
    ListViolations {
        name: String,
        limit: usize,
    },
    Fill {
        table: String,
        key: Key,
        revision: String,
    },
    Evict {
        table: String,
        key: Key,
        revision: String,
    },
    Body(BodyCommand),
    GetReceipts {},
    HasReceipts {},
    HasReceived {
        origin: String,
        log_key: HostNumber,
    },
    SaveCursor {
        name: String,
        position: Position,
    },
    RemoveCursor {
        name: String,
    },
    SaveChangeCursor {
        name: String,
        position: ChangePosition,
    },
    PromiseHorizon {
        version: HostNumber,
    },
    AdvanceHorizon {
        version: HostNumber,
    },
    GetCertificate {
        table: String,
        key: Key,
    },
    GetDigest {},
    GetStatus {},
    Purge {},
    Compact {},
    Verify {},
}

impl Command {
    /// Runs the command. `bytes` is its binary argument, if it has one.
    pub fn run(self, store: &Store, bytes: &[u8]) -> Result<Response> {
        let unit = store.versions();
        match self {
            Self::SetTableOptions { table, options } => {
                report(store, store.set_table_options(&table, options.to_options()?)?)
            }
            Self::ListTables {} => report(store, store.view().list_tables()?),
            Self::CreateIndex { name, table, fields, unique, multi_entry } => {
                let mut index = Index::new(&name, &table, fields);
                index.is_unique = unique;
                index.is_multi_entry = multi_entry;
                report(store, store.create_index(index)?)
            }
            Self::DropIndex { name } => {
                check_injected_panic(&name);
                report(store, store.drop_index(&name)?)
            }
            Self::ListViolations { name, limit } => list_violations(store, &name, limit),
            Self::Fill { table, key, revision } => {
                let stub = read_if_unchanged(store, &table, &key, &revision)?;
                let body = decode_body(store, bytes)?;
                report(store, stub.map_or(Ok(false), |stub| store.fill(&stub, &body))?)
            }
            Self::Evict { table, key, revision } => {
                let record = read_if_unchanged(store, &table, &key, &revision)?;
                report(store, record.map_or(Ok(false), |record| store.evict(&record))?)
            }
            Self::Body(command) => command.run(store, bytes),
            Self::GetReceipts {} => {
                encode_receipts(store, store.view().receipts()?).map(Response::from_bytes)
            }
            Self::HasReceipts {} => report(store, has_receipts(store, bytes)?),
            Self::HasReceived { origin, log_key } => {
                let log_key = LogKey(log_key.encode("logKey", unit)?);
                report(store, store.view().receipts()?.contains(&origin, log_key))
            }
            Self::SaveCursor { name, position } => {
                report(store, store.save_cursor(&name, position)?)
            }
            Self::RemoveCursor { name } => {
                store.remove_change_cursor(&name)?;
                report(store, store.remove_cursor(&name)?)
            }
            Self::SaveChangeCursor { name, position } => {
                report(store, store.save_change_cursor(&name, position)?)
            }
            Self::PromiseHorizon { version } => {
                let receipts = store.promise_horizon(version.encode_version("version", unit)?)?;
                encode_receipts(store, receipts).map(Response::from_bytes)
            }
            Self::AdvanceHorizon { version } => {
                report(store, store.advance_horizon(version.encode_version("version", unit)?)?)
            }
            Self::GetCertificate { table, key } => {
                let Some(certificate) = store.view().certificate(&table, key.0)? else {
                    return Ok(Response::default());
                };
                let mut document = serde_json::to_value(&certificate)?;
                document["text"] = certificate.to_string().into();
                report(store, document)
            }
            Self::GetDigest {} => report(store, store.view().digest()?.to_string()),
            Self::GetStatus {} => {
                let mut status = serde_json::to_value(store.status()?)?;
                // They can be large, and `getReceipts` has them.
                status.as_object_mut().map(|members| members.remove("receipts"));
                report(store, status)
            }
            Self::Purge {} => report(store, store.purge()?),
            Self::Compact {} => report(store, store.compact().map(drop)?),
            Self::Verify {} => {
                let problems = store.verify()?.problems;
                report(store, Vec::from_iter(problems.iter().map(ToString::to_string)))
            }
        }
    }
}

fn report(store: &Store, value: impl Serialize) -> Result<Response> {
    let mut output = Output::new(store.versions());
    output.write_report(&serde_json::to_value(value)?);
    Ok(Response::from_json(output.finish()))
}

fn read_if_unchanged(
    store: &Store,
    table: &str,
    key: &Key,
    revision: &str,
) -> Result<Option<Record>> {
    let record = store.get(table, &key.0)?;
    Ok((record.revision() == parse_revision(revision)?).then_some(record))
}

/// The fields of the put that is encoded in `bytes`.
fn decode_body(store: &Store, bytes: &[u8]) -> Result<Fields> {
    let mut body = Fields::default();
    Input::new(bytes, store.versions()).take_write(|write| {
        let Op::Put { fields, .. } = write.op else { return Err(Failure::invalid("not a put")) };
        body = fields.into();
        Ok(())
    })?;
    Ok(body)
}

fn list_violations(store: &Store, name: &str, limit: usize) -> Result<Response> {
    let view = store.view();
    let table = view.index(name)?.definition().table.clone();
    let mut output = Output::new(store.versions());
    output.write_array(|output| -> Result<()> {
        for violation in view.violations(name)?.take(limit) {
            let violation = violation?;
            output.begin_item().write_object(|output| {
                output.begin_member("table").write_plain(&table);
                output.begin_member("values").write_array(|output| {
                    for value in &violation.values {
                        output.begin_item().write_value(value);
                    }
                });
                output.begin_member("keys").write_array(|output| {
                    for key in &violation.keys {
                        output.begin_item().write_key(key);
                    }
                });
            });
        }
        Ok(())
    })?;
    Ok(Response::from_json(output.finish()))
}
