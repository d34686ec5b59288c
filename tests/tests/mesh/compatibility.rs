//! Peers and stored state of protocol version 1.

use std::collections::BTreeMap;

use applyonce::integration::codec;
use applyonce::{Identity, Time, Version, fields};
use applyonce_mesh::Error;
use applyonce_tests::{Engine, assert_fails, on_each_engine};

use crate::cluster::{Cluster, TABLE, ms};
use crate::forgets::{assert_erased, is_acknowledged};
use crate::host::format_secret;

on_each_engine!(a_peer_of_version_1_is_refused_by_name, state_of_version_1_loads);

fn a_peer_of_version_1_is_refused_by_name(engine: Engine) {
    let mut cluster = Cluster::create_stopped(engine, 2, |builder| builder, |_| {});
    cluster.start("n1");
    cluster.network.captured_packets = Some(Vec::new());
    let rejected = cluster.node("n1").receive(ms(0), "n2", &[1, 7, 0]);
    assert_eq!(
        assert_fails!(rejected, Error::Protocol(1)).to_string(),
        "a peer speaks protocol version 1, and this release speaks version 2; upgrade every member"
    );
    cluster.run(ms(5000));
    assert_eq!(cluster.get_peer_status("n1", "n2").incompatible_protocol, Some(1));
    assert!(!cluster.get_status("n1").is_ready, "an empty store must not serve beside that peer");
    // Version 1 reads this byte, and names it in its own error.
    assert_eq!(cluster.network.captured_packets.take().unwrap()[0].bytes[0], 2);
}

/// The key and value of a forget's row as version 1 wrote them, which only n1 has passed.
fn encode_request(
    key: &str,
    id: &Identity,
    version: Version,
    is_complete: bool,
) -> (Vec<u8>, Option<Vec<u8>>) {
    let purged = BTreeMap::<String, (Version, Time, Vec<()>)>::new();
    let passed = vec!["n1"];
    let awaited = vec!["n1", "n2"];
    let head = (id, TABLE, key.as_bytes(), "dsar-1", "gdpr_art17", Time(5), (version, id));
    let row = codec::encode(&(head, passed, awaited, purged, is_complete));
    (codec::encode(&(TABLE, key.as_bytes(), id)), Some(row))
}

fn state_of_version_1_loads(engine: Engine) {
    let mut cluster = Cluster::create_stopped(engine, 2, |builder| builder, |_| {});
    cluster
        .store("n2")
        .write(|tx| tx.put(TABLE, "ada", fields! { "email": format_secret(1) }))
        .unwrap();
    let store = cluster.store("n1");
    let members = BTreeMap::from([("n2", (false, 1u64, "moved")), ("n3", (true, 0, ""))]);
    store.set_node_state("mesh members", &[(Vec::new(), Some(codec::encode(&members)))]).unwrap();
    for (name, key, is_complete) in
        [("mesh pending forgets", "ada", false), ("mesh forgets", "bob", true)]
    {
        let committed = store.write(|tx| tx.forget(TABLE, key, "dsar-1", "gdpr_art17")).unwrap();
        let row = encode_request(key, &committed.identity.unwrap(), committed.version, is_complete);
        store.set_node_state(name, &[row]).unwrap();
    }

    cluster.start("n1");
    cluster.wait_until_ready("n1");
    assert_eq!(cluster.get_peer_status("n1", "n2").address, "moved");
    assert_fails!(
        cluster.node("n1").add_member(applyonce_mesh::Member::new("n3", "")),
        Error::Removed(_)
    );
    assert_fails!(cluster.write("n1", |tx| tx.delete(TABLE, "ada")), Error::Barrier);
    cluster.start("n2");
    cluster.run_until("the forget", |cluster| is_acknowledged(cluster, "n1"));
    assert_erased(&cluster);
    cluster.restart("n1");
    assert_eq!(
        (cluster.list_forgets("n1", "ada").len(), cluster.get_status("n1").divergence),
        (1, 0)
    );
    assert!(cluster.list_forgets("n2", "bob")[0].acknowledged);
}
