//! The routes that fetch a record's body from another member, and that evict it.

use std::sync::Arc;

use applyonce::{Fields, Record, State as RecordState, Store, json};
use applyonce_mesh::Fetched;
use hyper::{HeaderMap, Uri};

use super::records::check_readable;
use crate::api::EvictionResult;
use crate::http::app::{App, State};
use crate::http::conditions::Conditions;
use crate::http::error::Result;
use crate::http::{response, target};
use crate::json::write_record_members;

pub async fn fetch_and_store(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let record = target::parse_record_without_query(&uri)?;
    app.check_writable().await?;
    fetch_record(&app, &headers, record, true).await
}

/// Responds with the record as a resident reads it.
pub async fn fetch_record(
    app: &App,
    headers: &HeaderMap,
    (table, key): (String, Vec<u8>),
    should_store: bool,
) -> Result {
    // An `ETag` describes this node's record, which is not the one in the response.
    Conditions::reject_any(headers)?;
    // Read first, so that a fill is refused if a write arrives during the fetch.
    let local = app.read(move |store| store.get(&table, &key)).await?;
    let (local, has_fill) = app
        .with_store(move |_| {
            let has_fill = local.state() == RecordState::Relocated && local.try_filled()?.is_some();
            Ok((local, has_fill))
        })
        .await?;
    if has_fill {
        let render = move |store: &Store, _| {
            let mut text = Vec::new();
            write_record_members(&local, RecordState::Live, local.try_filled()?, &mut text);
            Ok((finish_response(text, store.node(), should_store.then_some(true)), ()))
        };
        return Ok(response::from_rendered(app.render(render).await?.0));
    }

    let fetched = Arc::new(app.mesh.fetch(local.table(), local.key()).await?);
    check_readable(&fetched.record)?;
    let is_stored =
        if should_store { Some(store_body(app, local, Arc::clone(&fetched)).await?) } else { None };
    let render = move |_: &Store, _| {
        let Fetched { record, holder, .. } = &*fetched;
        let mut text = Vec::new();
        write_record_members(record, record.state(), record.try_fields()?, &mut text);
        Ok((finish_response(text, holder, is_stored), ()))
    };
    Ok(response::from_rendered(app.render(render).await?.0))
}

/// Returns whether this node holds the body afterwards. It does not if a write has intervened.
async fn store_body(app: &App, local: Record, fetched: Arc<Fetched>) -> Result<bool> {
    let writer = app.mesh.writer().clone();
    app.with_store(move |store| {
        if local.state() != RecordState::Relocated {
            return Ok(writer.install_fetched(&fetched)?);
        }
        if fetched.record.state() != RecordState::Live {
            return Ok(false);
        }
        let fields = fetched.record.try_fields()?.unwrap_or_default();
        Ok(store.fill(&local, &Fields::from_iter(fields.iter()))?)
    })
    .await
}

/// Adds the members of a fetch to the open JSON object `text`, and closes it.
fn finish_response(mut text: Vec<u8>, holder: &str, is_stored: Option<bool>) -> Vec<u8> {
    text.extend_from_slice(br#","holder":"#);
    json::write_string(holder, &mut text);
    if let Some(is_stored) = is_stored {
        text.extend(format!(r#","stored":{is_stored}"#).bytes());
    }
    text.push(b'}');
    text
}

pub async fn evict_record(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let (table, key) = target::parse_record_without_query(&uri)?;
    Conditions::reject_any(&headers)?;
    app.check_writable().await?;
    let evicted = app.with_store(move |store| Ok(store.evict(&store.get(&table, key)?)?)).await?;
    Ok(response::ok(&EvictionResult { evicted }))
}
