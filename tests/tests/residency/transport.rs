//! What a host's transport does between two stores.

use applyonce::residency::TransferKind;
use applyonce::{InstallMode, Store};

/// Sends `target` the projections of every transaction in the log of `source`.
pub fn relay_log(source: &Store, target: &Store) {
    for logged in source.read_log().for_node(target.node()) {
        target.apply(logged.unwrap().transaction).unwrap();
    }
}

pub fn install_snapshot(source: &Store, target: &Store) {
    let mut snapshot = Vec::new();
    source.snapshot_for(target.node(), "test", &mut snapshot).unwrap();
    target.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
}

/// Tries each transfer of `store` once. Returns how many there were.
pub fn run_transfers(store: &Store, peers: &[&Store]) -> usize {
    let transfers = store.list_transfers(None, usize::MAX).unwrap();
    for transfer in &transfers {
        let request = &transfer.request;
        if transfer.kind == TransferKind::Fetch {
            for body in peers.iter().filter_map(|peer| peer.view().export_body(request).unwrap()) {
                store.install_body(&body).unwrap();
            }
            continue;
        }
        let confirm = |node: &String| {
            peers.iter().find(|peer| peer.node() == node)?.view().confirm_body(request).unwrap()
        };
        if let Some(confirmations) =
            request.residents.iter().map(confirm).collect::<Option<Vec<_>>>()
        {
            store.release_body(request, &confirmations).unwrap();
        }
    }
    transfers.len()
}
