//! Moving bodies between nodes. Requests, bodies and confirmations are bytes for the host's
//! transport.

use applyonce::integration::codec;
use applyonce::residency::{Body, BodyRequest, Confirmation, TransferKind};
use applyonce::{Store, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::{Failure, Result};
use crate::output::Output;
use crate::promise::Response;
use crate::scan::Key;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub enum BodyCommand {
    ListTransfers { after: Option<(String, Key)>, limit: usize },
    Request { table: String, key: Key },
    Export {},
    Install {},
    Read {},
    Confirm {},
    Release {},
}

impl BodyCommand {
    /// Runs the command on the messages that are concatenated in `bytes`.
    pub fn run(self, store: &Store, mut bytes: &[u8]) -> Result<Response> {
        let messages = &mut bytes;
        let mut output = Output::new(store.versions());
        match self {
            Self::Request { table, key } => {
                return Ok(encode_message(Some(store.view().request_body(&table, key.0)?)));
            }
            Self::Export {} => {
                let request = take_message("request", messages)?;
                return Ok(encode_message(store.view().export_body(&request)?));
            }
            Self::Confirm {} => {
                let request = take_message("request", messages)?;
                return Ok(encode_message(store.view().confirm_body(&request)?));
            }
            Self::ListTransfers { after, limit } => {
                let after = after.as_ref().map(|(table, key)| (table.as_str(), key.0.as_slice()));
                let transfers = store.list_transfers(after, limit)?;
                output.write_array(|output| {
                    for transfer in transfers {
                        write_transfer(output.begin_item(), transfer.kind, &transfer.request);
                    }
                });
            }
            Self::Install {} => {
                output.write_plain(store.install_body(&take_message("body", messages)?)?);
            }
            Self::Read {} => {
                let body: Body = take_message("body", messages)?;
                let Some(record) = store.view().read_body(&body)? else {
                    return Ok(Response::default());
                };
                output.write_table_entry(&record);
            }
            Self::Release {} => {
                let request = take_message("request", messages)?;
                let mut confirmations: Vec<Confirmation> = Vec::new();
                while !messages.is_empty() {
                    confirmations.push(take_message("confirmation", messages)?);
                }
                output.write_plain(store.release_body(&request, &confirmations)?);
            }
        }
        Ok(Response::from_json(output.finish()))
    }
}

fn encode_message(message: Option<impl Serialize>) -> Response {
    Response { json: None, bytes: message.map(|message| codec::encode(&message)) }
}

fn take_message<T: DeserializeOwned>(name: &str, messages: &mut &[u8]) -> Result<T> {
    codec::take(messages).ok_or_else(|| Failure::invalid(format!("the {name} is malformed")))
}

fn write_transfer(output: &mut Output, kind: TransferKind, request: &BodyRequest) {
    output.write_object(|output| {
        let kind_name = if kind == TransferKind::Fetch { "fetch" } else { "release" };
        output.begin_member("kind").write_plain(kind_name);
        output.begin_member("table").write_plain(&request.table);
        output.begin_member("key").write_key(&request.key);
        output.begin_member("residents").write_plain(&request.residents);
        output.begin_member("request").write_value(&Value::from(codec::encode(request)));
    });
}
