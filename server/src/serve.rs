//! Starts a node, and shuts it down.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use applyonce::{Clock, Store, SystemClock};
use applyonce_mesh::JoinSecret;
use applyonce_mesh::net::Mesh;
use aws_lc_rs::digest::{SHA256, digest};
use metrics_exporter_prometheus::PrometheusHandle;
use rustix::process::geteuid;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::ConfigFile;
use crate::error::{Error, Result};
use crate::fence::open_fence;
use crate::http::{self, App, Server};
use crate::tls::NodeTls;
use crate::{directory, store};

const BACKLOG: u32 = 4096;

/// Runs a node until SIGTERM or SIGINT, and then closes its store.
///
/// It calls `on_listening` once the ports are bound. It installs the process's metrics recorder,
/// so a process can call it only once.
///
/// # Errors
/// If a file of the node is invalid, a port cannot be bound, or the store fails to open or close.
pub fn run_node(file: &ConfigFile, on_listening: impl FnOnce()) -> Result {
    let runtime = tokio::runtime::Runtime::new()
        .map_err(Error::with_context("cannot start the async runtime"))?;
    runtime.block_on(serve(file, on_listening))
}

async fn serve(file: &ConfigFile, on_listening: impl FnOnce()) -> Result {
    let config = &file.config;
    let token = file.read_token()?;
    let stop = register_stop_signals()?;
    let metrics = install_metrics()?;
    check_owner(&file.get_membership_file())?;
    let tls = NodeTls::start(file)?;
    let store = open_store(file)?;
    let http_listener = bind_listener(config.http)?;
    let mesh_listener = bind_listener(config.mesh)?;
    let fence = open_fence(file, &store)?;

    let mut mesh_config = config.build_mesh_config();
    mesh_config.membership_file = Some(file.get_membership_file());
    mesh_config.is_founder = directory::take_first_start(&file.resolve(".".as_ref()))?;
    mesh_config.is_joining &= !mesh_config.is_founder;
    mesh_config.join_secret = Some(derive_join_secret(&token));
    // An idempotency key must not raise the quorum of the write that it comes with.
    mesh_config.table_quorums.insert(http::IDEMPOTENCY_TABLE.into(), 1);
    let mesh = Mesh::start(store.clone(), mesh_config, mesh_listener, tls.mesh)?;
    let app = App::new(mesh.clone(), fence, file, metrics, tls.status);
    on_listening();
    Server::new(app, &token, tls.https).run(http_listener, stop).await;

    mesh.shutdown().await;
    Ok(store.close()?)
}

/// The cluster's token already permits adding members, so the derived secret grants nothing more.
fn derive_join_secret(token: &str) -> JoinSecret {
    let hash = digest(&SHA256, format!("applyonce join secret{token}").as_bytes());
    JoinSecret::new(std::array::from_fn(|index| hash.as_ref()[index]))
}

fn open_store(file: &ConfigFile) -> Result<Store> {
    let config = &file.config;
    let path = file.resolve(&file.config.store);
    let offset_micros = config.clock_offset_ms.unwrap_or(0).saturating_mul(1000);
    let clock = move || SystemClock.now_micros().saturating_add_signed(offset_micros);
    let mut builder = Store::builder(&path).node(&config.node).clock(clock);
    if let Some(unit) = config.version_unit {
        builder = builder.versions(unit.into());
    }
    if let Some(delay) = config.purge_delay_ms {
        builder = builder.purge_delay(delay.into());
    }
    if let Some(retention) = config.get_retention() {
        builder = builder.retention(retention);
    }
    for (table, table_config) in config.tables.iter().flatten() {
        builder = builder.table(table, table_config.build_options());
    }
    if let Some(engine) = config.engine {
        builder = engine.configure(builder)?;
    }
    let store = store::add_path_context(&path, builder.open())?;
    store::check_not_read_only(&store)?;
    for (name, index) in config.indexes.iter().flatten() {
        store.create_index_in_background(index.build_index(name))?;
    }
    Ok(store)
}

/// Running as root would create files that the node's own user cannot open.
fn check_owner(membership_file: &Path) -> Result {
    if geteuid().is_root() && membership_file.metadata().is_ok_and(|metadata| metadata.uid() != 0) {
        let reason = "it belongs to another user; run the node as that user";
        return Err(Error::invalid_file(membership_file, reason));
    }
    Ok(())
}

fn bind_listener(address: SocketAddr) -> Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    let listener = socket.and_then(|socket| {
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    });
    listener.map_err(Error::with_context(format!("cannot listen on {address}")))
}

/// Registers the handlers immediately, so that a signal during startup is not lost.
fn register_stop_signals() -> Result<impl Future<Output = ()>> {
    let register =
        |kind| signal(kind).map_err(Error::with_context("cannot register a signal handler"));
    let mut terminate = register(SignalKind::terminate())?;
    let mut interrupt = register(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn install_metrics() -> Result<PrometheusHandle> {
    http::install_recorder().map_err(|cause| {
        Error::with_context("cannot install the metrics recorder")(std::io::Error::other(cause))
    })
}
