//! A running node's status: a row for each peer, and then the warnings.

use std::fmt;

use applyonce_mesh::{MeshStatus, PeerStatus, Stuck, TransferCounts};
use applyonce_server::api::NodeStatus;
use serde::Serialize;

use crate::escape::escape_line_feeds;
use crate::output::{format_count, format_record_key};

/// `--json` lists more, and `forgets --pending` lists all.
const MAX_LISTED_FORGETS: usize = 10;
/// The offset from which the store, too, warns of versions ahead of its clock.
const CLOCK_WARNING_OFFSET_MS: u64 = 30_000;

#[derive(Serialize)]
pub struct Report(pub NodeStatus);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let NodeStatus { mesh, store, write_failure, tls } = &self.0;
        let state = match mesh {
            MeshStatus { is_removed: true, .. } => "has been removed",
            MeshStatus { is_joining: true, .. } => "is catching up",
            MeshStatus { is_ready: false, .. } => "is starting",
            _ if write_failure.is_some() => "accepts no writes",
            _ => "is serving",
        };
        let reachable_count = 1 + mesh.peers.iter().filter(|peer| peer.is_reachable).count();
        let members = format_count(1 + mesh.peers.len() as u64, "member");
        writeln!(f, "{} {state}, and reaches {reachable_count} of {members}\n", mesh.node)?;
        write_peers(f, &mesh.peers)?;

        let mut warnings = list_warnings(mesh);
        warnings.extend(write_failure.clone().map(|cause| ("writes fail", cause)));
        warnings.extend(tls.warnings.iter().map(|warning| ("tls", warning.clone())));
        for (name, text) in &warnings {
            writeln!(f, "{name:<16} {}", escape_line_feeds(text))?;
        }
        if !warnings.is_empty() {
            writeln!(f)?;
        }
        super::store::Report(store).fmt(f)
    }
}

fn write_peers(f: &mut fmt::Formatter, peers: &[PeerStatus]) -> fmt::Result {
    let heading = ["peer", "address", "state", "behind", "ahead", "responded", "digest"];
    let rows: Vec<_> =
        [heading.map(String::from)].into_iter().chain(peers.iter().map(format_peer_row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells =
            row.iter().enumerate().map(|(index, cell)| format!("{cell:<0$}  ", width(index)));
        writeln!(f, "{}", cells.collect::<String>().trim_end())?;
    }
    writeln!(f)
}

fn format_peer_row(peer: &PeerStatus) -> [String; 7] {
    let state = match peer {
        PeerStatus { incompatible_protocol: Some(_), .. } => "INCOMPATIBLE",
        PeerStatus { is_reachable: false, .. } => "UNREACHABLE",
        PeerStatus { table_mismatch: Some(_), .. } => "INCOMPATIBLE",
        _ if !peer.stuck_here.is_empty() || !peer.stuck_there.is_empty() => "STUCK",
        PeerStatus { is_joining: true, .. } => "JOINING",
        PeerStatus { is_lagging: true, .. } => "LAGGING",
        _ => "ok",
    };
    let count = |count: Option<u64>| count.map_or("?".into(), |count| count.to_string());
    let ago = |ms| format!("{:.1} s ago", ms as f64 / 1000.0);
    let digest =
        peer.digest.map_or("unchecked", |check| if check.is_equal { "equal" } else { "DIFFERS" });
    [
        peer.name.clone(),
        peer.address.escape_debug().to_string(),
        state.into(),
        count(peer.lacks),
        count(peer.has_more),
        peer.answered_ms_ago.map_or("never".into(), ago),
        digest.into(),
    ]
}

fn list_warnings(mesh: &MeshStatus) -> Vec<(&'static str, String)> {
    let mut warnings = Vec::new();
    for peer in &mesh.peers {
        let there =
            peer.stuck_there.iter().map(|stuck| describe_stuck(&peer.name, &mesh.node, stuck));
        let here =
            peer.stuck_here.iter().map(|stuck| describe_stuck(&mesh.node, &peer.name, stuck));
        warnings.extend(there.chain(here).map(|text| ("stuck", text)));
        if let Some(check) = peer.digest
            && !check.is_equal
        {
            let time = check.checked_at;
            let text = format!("{} had equal receipts but different records at {time}", peer.name);
            warnings.push(("diverged", text));
        }
        for divergent in &peer.divergent_keys {
            let record = format_record_key(&divergent.table, &divergent.key);
            warnings.push(("diverged", format!("{record} differs on {}", peer.name)));
        }
        if let Some(mismatch) = &peer.table_mismatch {
            warnings.push(("incompatible", format!("{}: {mismatch}", peer.name)));
        }
        if let Some(version) = peer.incompatible_protocol {
            let text = format!(
                "{} uses protocol version {version}; run one release on every member",
                peer.name
            );
            warnings.push(("incompatible", text));
        }
        if let Some(offset_ms) = peer.clock_offset_ms
            && offset_ms.unsigned_abs() > CLOCK_WARNING_OFFSET_MS
        {
            let seconds = offset_ms.unsigned_abs() / 1000;
            warnings.push((
                "clock",
                format!("{} differs from {} by {seconds} s", peer.name, mesh.node),
            ));
        }
    }
    let peer_transfers = mesh.peers.iter().map(|peer| (&peer.name, &peer.transfers));
    for (member, transfers) in [(&mesh.node, &mesh.transfers)].into_iter().chain(peer_transfers) {
        let TransferCounts { fetches, releases, .. } = *transfers;
        if fetches > 0 || releases > 0 {
            let text =
                format!("{member} has bodies to move: {fetches} to fetch, {releases} to drop");
            warnings.push(("transfers", text));
        }
    }
    if !mesh.horizon.waiting_for.is_empty() {
        warnings.push(("horizon", format!("waits for {}", mesh.horizon.waiting_for.join(", "))));
    }
    for forget in mesh.pending_forgets.iter().take(MAX_LISTED_FORGETS) {
        let record = format_record_key(&forget.table, &forget.key);
        let members = forget.degraded.join(", ");
        let text = format!("{record} waits for {members}, since {}", forget.requested_at);
        warnings.push(("forget", text));
    }
    if mesh.pending_forgets.len() > MAX_LISTED_FORGETS {
        let keys = format_count(mesh.divergence as u64, "key");
        warnings.push(("forget", format!("{keys} in all; `forgets --pending` lists them")));
    }
    if let Some(member) = &mesh.installing_from {
        warnings.push(("installing", format!("a snapshot of {member}")));
    }
    if let Some(cause) = &mesh.job_failure {
        warnings.push(("failed", cause.clone()));
    }
    warnings
}

fn describe_stuck(receiver: &str, sender: &str, stuck: &Stuck) -> String {
    let Stuck { identity, reason, attempts, .. } = stuck;
    let attempts = format_count(*attempts, "attempt");
    format!("{receiver} refuses {identity} from {sender}, after {attempts}: {reason}")
}
