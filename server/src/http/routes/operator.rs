//! The routes for health, status, metrics, backups and membership.

use std::io::Write;
use std::time::Duration;

use applyonce::{InstallMode, Store, View};
use applyonce_mesh::Error::{OnlyCopy, Refused};
use applyonce_mesh::{Member, Node};
use axum::body::Body;
use hyper::{StatusCode, Uri};
use serde_json::json;
use tokio::runtime::Handle;

use crate::api::{
    MemberAddressBody, MemberList, NodeStatus, ResyncRequestBody, VerificationReport,
};
use crate::config::parse_member_address;
use crate::http::app::{App, State, VERIFY_ERASURE};
use crate::http::error::{ApiError, Result};
use crate::http::target::{self, Query};
use crate::http::{response, stream};

const COMPARED_WITH: &str = "compared_with";

pub async fn get_health(app: State) -> Result {
    // This route needs no token, so it omits the cause, which can contain paths.
    let (code, message) = match app.check_health() {
        Ok(()) => return Ok(response::ok(&json!({ "healthy": true }))),
        Err(ApiError { code: "starting", .. }) => {
            ("starting", "the node has not yet joined its peers and caught up with them")
        }
        Err(_) => ("unavailable", "the node rejects writes; see write_failure in /v1/status"),
    };
    Err(ApiError::unavailable(code, message))
}

pub async fn get_status(app: State) -> Result {
    let mesh = app.with_node(|node, now| node.status(now)).await?;
    let write_failure = app.check_health().err().map(|failure| failure.error);
    let tls = app.tls_status.lock().clone();
    // It lists every receipt interval, so it can be large.
    let render = move |store: &Store, _| {
        let status = NodeStatus {
            mesh: mesh.clone(),
            store: store.status()?,
            write_failure: write_failure.clone(),
            tls: tls.clone(),
        };
        let text = serde_json::to_vec(&status).map_err(std::io::Error::from)?;
        Ok((text, ()))
    };
    let (body, ()) = app.render(render).await?;
    Ok(response::from_rendered(body))
}

/// A view whose digest also covers the bodies that this node shares with `other_node`.
fn take_compared_view(store: &Store, other_node: Option<&str>) -> View {
    match other_node {
        Some(node) => store.view().compared_with(node),
        None => store.view(),
    }
}

pub async fn get_digest(app: State, uri: Uri) -> Result {
    let other_node = Query::parse(&uri, &[COMPARED_WITH])?.get_text(COMPARED_WITH)?;
    let compute = move |store: &Store| take_compared_view(store, other_node.as_deref()).digest();
    let digest = app.read(compute).await?;
    Ok(response::ok(&json!({ "digest": digest.to_string() })))
}

pub async fn verify_store(app: State) -> Result {
    Ok(response::ok(&VerificationReport::from(app.read(|store| store.verify()).await?)))
}

pub async fn get_hashes(app: State, uri: Uri) -> Result {
    let query = Query::parse(&uri, &[COMPARED_WITH])?;
    let other_node = query.get_text(COMPARED_WITH)?;
    app.admit_read(&query).await?;
    let reservation = app.responses.reserve_stream().await?;
    let view = take_compared_view(app.mesh.store(), other_node.as_deref());
    Ok(stream::stream_json_lines(reservation, view.key_hashes()))
}

pub async fn create_backup(app: State, uri: Uri) -> Result {
    stream_copy(&app, &uri, |store, label, out| store.backup(label, out)).await
}

pub async fn create_snapshot(app: State, uri: Uri) -> Result {
    stream_copy(&app, &uri, |store, label, out| store.snapshot(label, out)).await
}

async fn stream_copy(
    app: &App,
    uri: &Uri,
    write: fn(&Store, &str, &mut dyn Write) -> applyonce::Result<()>,
) -> Result {
    let label = Query::parse(uri, &["label"])?.get_text("label")?;
    let label = label.unwrap_or_else(|| "a copy taken over HTTP".into());
    app.check_readable().await?;
    let mesh = app.mesh.clone();
    let reservation = app.responses.reserve_stream().await?;
    Ok(stream::stream_bytes(reservation, stream::BINARY, move |out| {
        let written = write(mesh.store(), &label, out);
        // Certificates must list the copy, even a partial one, even if this store is lost.
        let recorded = Handle::current().block_on(mesh.record_copies());
        written?;
        recorded
    }))
}

pub async fn get_markers(app: State, uri: Uri) -> Result {
    app.admit_read(&Query::parse(&uri, &[VERIFY_ERASURE])?).await?;
    let store = app.mesh.store().clone();
    let reservation = app.responses.reserve_stream().await?;
    Ok(stream::stream_bytes(reservation, stream::BINARY, move |out| Ok(store.export_markers(out)?)))
}

pub async fn get_members(app: State) -> Result {
    Ok(response::ok(&MemberList { members: app.with_node(|node, _| Ok(node.members())).await? }))
}

pub async fn put_member(app: State, uri: Uri, body: Body) -> Result {
    const EXPECTED: &str = r#"an object with "address", which is "host:port""#;
    let MemberAddressBody { address } = app.bodies.parse_json(body, EXPECTED).await?;
    let address = parse_member_address(&address).map_err(ApiError::invalid)?;
    let member = Member::new(target::parse_name(&uri)?, address);
    change_members(&app, |node, _| node.add_member(member)).await
}

pub async fn remove_member(app: State, uri: Uri) -> Result {
    let name = target::parse_name(&uri)?;
    let query = Query::parse(&uri, &["force", "discard_bodies"])?;
    let is_forced = query.get_flag("force")?;
    let discards_bodies = query.get_flag("discard_bodies")?;
    // Peers ignore a removed member, so they would never receive its own removal.
    if name == app.mesh.store().node() {
        return Err(
            Refused("a member cannot remove itself; send the request to another member").into()
        );
    }
    app.check_not_removed()?;
    // A running member may hold writes that no other has yet.
    let peers = app.with_node(|node, now| node.status(now)).await?.peers;
    if !is_forced && peers.iter().any(|peer| peer.name == name && peer.is_reachable) {
        return Err(
            Refused("that member is still reachable; stop it first, or force its removal").into()
        );
    }
    if discards_bodies {
        return change_members(&app, move |node, _| node.force_remove_member(&name)).await;
    }
    if let Err(cause) = app.mesh.remove_member(&name).await {
        let is_only_copy = matches!(cause, OnlyCopy { .. });
        let mut error = ApiError::from(cause);
        if is_only_copy {
            error.error += "; to lose those bodies, pass --discard-bodies (discard_bodies=true)";
        }
        return Err(error);
    }
    get_members(app).await
}

async fn change_members(
    app: &App,
    change: impl FnOnce(&mut Node, Duration) -> applyonce_mesh::Result<()> + Send + 'static,
) -> Result {
    app.check_not_removed()?;
    let apply_change = |node: &mut Node, now| {
        change(node, now)?;
        Ok(node.members())
    };
    let members = app.with_node(apply_change).await?;
    Ok(response::ok(&MemberList { members }))
}

pub async fn resync_store(app: State, body: Body) -> Result {
    const EXPECTED: &str = r#"an object with "from", a member's name, and optionally "replace""#;
    let resync: ResyncRequestBody = app.bodies.parse_json(body, EXPECTED).await?;
    let mode = if resync.replace { InstallMode::Replace } else { InstallMode::Merge };
    app.check_not_removed()?;
    app.mesh.resync(&resync.from, mode).await?;
    Ok(response::ok(&resync))
}

pub async fn get_metrics(app: State) -> Result {
    let text = app.metrics.render();
    Ok(response::with_type(StatusCode::OK, "text/plain; version=0.0.4", text.into()))
}
