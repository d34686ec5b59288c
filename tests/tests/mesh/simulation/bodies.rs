//! Where the records' bodies are.
//!
//! A body can be lost only with the stores that hold it. A write's *fault budget* is the number of
//! residents that its quorum counted, or the size of its key's smallest residency if that is lower.
//! Until as many stores with part of that key's body have been lost, the body must survive.

use std::collections::BTreeSet;

use applyonce::Store;
use applyonce::residency::{Transfer, TransferKind};

use super::workload::KEYS;
use crate::cluster::{Cluster, TABLE};

/// The keys of which `store` holds any part of the body.
pub fn list_held_bodies(store: &Store) -> BTreeSet<&'static str> {
    let view = store.view();
    let is_held = |key: &&str| {
        let request = view.request_body(TABLE, key).unwrap();
        view.export_body(&request).unwrap().is_some()
    };
    KEYS.into_iter().filter(is_held).collect()
}

/// Whether every body is on exactly its residents, except where that is impossible and `may_be_lost`.
pub fn are_bodies_placed(cluster: &Cluster, may_be_lost: &BTreeSet<&str>) -> bool {
    let stores: Vec<&Store> = cluster.list_members().map(|(_, host)| &*host.disk).collect();
    let is_impossible = |store: &Store, Transfer { kind, request, .. }: &Transfer| {
        let is_excused = may_be_lost.contains(str::from_utf8(&request.key).unwrap());
        if *kind == TransferKind::Fetch {
            let bodies =
                stores.iter().filter_map(|holder| holder.view().export_body(request).unwrap());
            let mut complete = bodies.filter_map(|body| store.view().read_body(&body).unwrap());
            return is_excused && complete.next().is_none();
        }
        let is_resident =
            |store: &&&Store| request.residents.iter().any(|name| name == store.node());
        let mut residents = stores.iter().filter(is_resident).peekable();
        // An expired record can lack its body too, which a read does not show.
        let lacks_body = |resident: &&Store| {
            let transfers = resident.list_transfers(None, usize::MAX).unwrap();
            transfers.iter().any(|transfer| transfer.request.key == request.key)
        };
        residents.peek().is_none() || is_excused && residents.any(lacks_body)
    };
    stores.iter().all(|store| {
        let transfers = store.list_transfers(None, usize::MAX).unwrap();
        transfers.iter().all(|transfer| is_impossible(store, transfer))
    })
}

/// Whether the members agree on every record, apart from the bodies that a resident lacks.
pub fn have_equal_records(cluster: &Cluster) -> bool {
    let views: Vec<_> = cluster.list_members().map(|(_, host)| host.disk.view()).collect();
    views.iter().zip(&views[1..]).all(|(left, right)| {
        left.diff(right).map(Result::unwrap).all(|difference| {
            let lacks_body = |view: &applyonce::View| {
                view.get(&difference.table, &difference.key).unwrap().lacks_body()
            };
            lacks_body(left) || lacks_body(right)
        })
    })
}

/// Each member's records and transfers, for a failure message.
pub fn describe_records(cluster: &Cluster) -> String {
    let mut lines = Vec::new();
    for key in KEYS {
        for (name, host) in cluster.list_members() {
            let record = host.disk.get(TABLE, key).unwrap();
            let request = host.disk.view().request_body(TABLE, key).unwrap();
            lines.push(format!(
                "{key} on {name}: lacks body: {}, {record:?} {request:?}",
                record.lacks_body()
            ));
        }
    }
    lines.join("\n")
}
