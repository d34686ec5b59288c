//! Bodies that only some members hold.

use applyonce::{Builder, InstallMode, Op, Patch, Residency, State, TableOptions, Write, fields};
use applyonce_mesh::{Error, Event, Fetched, Result, Written};
use applyonce_tests::{Engine, on_each_engine};

use crate::cluster::{Cluster, TABLE, configure_short_log, ms};
use crate::host::format_secret;

on_each_engine!(
    a_body_reaches_no_file_of_a_non_resident,
    a_quorum_counts_only_residents_with_the_body,
    a_residency_must_name_a_member,
    the_old_holder_drops_a_relocated_body_last,
    more_bodies_than_one_round_holds_are_moved,
    a_non_resident_reads_through_a_holder_and_stores_nothing,
    an_evicted_body_is_fetched_on_request,
    a_fetched_body_is_not_stored_once_the_record_has_moved_on,
    a_projection_of_a_write_without_a_residency_does_not_count,
    a_read_does_not_miss_an_earlier_patch,
    a_body_that_cannot_be_sent_blocks_no_other,
    a_patch_to_an_evicted_record_meets_its_quorum,
    a_body_is_released_while_the_horizon_advances,
    the_only_copy_blocks_a_removal_and_a_replace,
    a_damaged_body_is_divergence_and_a_pending_transfer_is_not,
);

const CACHE: &str = "cache";

fn declare_tables(builder: Builder) -> Builder {
    let options = || TableOptions::new().stub_fields(["name"]);
    configure_short_log(builder).table(TABLE, options()).table(CACHE, options().cache())
}

fn create_cluster(engine: Engine) -> Cluster {
    Cluster::with_config(engine, 3, declare_tables, |config| {
        config.digest_interval = Some(ms(1000))
    })
}

fn try_put(
    cluster: &mut Cluster,
    name: &str,
    key: &str,
    residents: &[&str],
) -> Result<Written<()>> {
    let fields = fields! { "name": "Ada", "email": format_secret(1) };
    let residency: Residency = residents.iter().collect();
    let op = Op::Put { fields: fields.as_ref(), residency: residency.as_ref() };
    cluster.write(name, |tx| tx.write(Write::new(TABLE, key.as_bytes(), op)))
}

fn put(cluster: &mut Cluster, name: &str, residents: &[&str]) -> Written<()> {
    try_put(cluster, name, "ada", residents).unwrap()
}

fn patch(cluster: &mut Cluster, name: &str) -> Written<()> {
    let patch = Patch::new().set("phone", format_secret(2));
    cluster.write(name, |tx| tx.patch(TABLE, "ada", patch)).unwrap()
}

fn has_body(cluster: &Cluster, name: &str) -> bool {
    let record = cluster.store(name).get(TABLE, "ada").unwrap();
    record.exists() && !record.lacks_body()
}

#[track_caller]
fn wait_for_transfers(cluster: &mut Cluster) {
    cluster.run_until("the transfers", |cluster| {
        let is_idle =
            |name: &String| cluster.store(name).list_transfers(None, 1).unwrap().is_empty();
        cluster.has_equal_receipts() && cluster.names().iter().all(is_idle)
    });
    cluster.run(ms(1000));
}

fn fetch(cluster: &mut Cluster, name: &str, table: &str) -> Result<Box<Fetched>> {
    let now = cluster.now;
    cluster.node(name).fetch(now, table, b"ada")?;
    cluster.wait_for_event(name, |event| match event {
        Event::Fetched(_, result) => Some(result.clone()),
        _ => None,
    })
}

fn a_body_reaches_no_file_of_a_non_resident(engine: Engine) {
    let mut cluster = create_cluster(engine);
    // n2 can get the writes only through n3, which is no resident.
    cluster.network.block_link("n1", "n2");
    put(&mut cluster, "n1", &["n1", "n2"]);
    patch(&mut cluster, "n1");
    cluster.converge();
    assert_eq!(cluster.store("n2").get(TABLE, "ada").unwrap().state(), State::Stub);
    cluster.network.heal();
    wait_for_transfers(&mut cluster);

    for name in ["n3", "n2"] {
        assert!(cluster.hosts["n3"].find_secrets_in_files().is_empty());
        for number in 0..30 {
            cluster.write("n1", |tx| tx.put("padding", "key", fields! { "n": number })).unwrap();
        }
        cluster.converge();
        cluster.hosts.values_mut().for_each(|host| host.maintain());
        cluster.reseed(name);
        wait_for_transfers(&mut cluster);
    }
    assert!(cluster.snapshots >= 2);
    assert!(cluster.hosts["n3"].find_secrets_in_files().is_empty());
    let stub = cluster.store("n3").get(TABLE, "ada").unwrap();
    assert_eq!((stub.state(), stub.field("name")), (State::Relocated, Some("Ada".into())));
    let record = cluster.store("n2").get(TABLE, "ada").unwrap();
    assert_eq!(record.field("email"), Some(format_secret(1).into()));
    assert_eq!(record.field("phone"), Some(format_secret(2).into()));
}

fn a_quorum_counts_only_residents_with_the_body(engine: Engine) {
    let mut cluster = create_cluster(engine);
    let assert_quorum = |cluster: &mut Cluster, written, expected| {
        let quorum = cluster.wait_for_quorum("n1", written);
        assert_eq!((quorum.quorum_met, quorum.acks, quorum.needed), expected);
    };
    let written = put(&mut cluster, "n1", &["n2"]);
    assert_quorum(&mut cluster, written, (true, 1, 1));
    let written = put(&mut cluster, "n1", &["n1", "n2"]);
    assert_quorum(&mut cluster, written, (true, 2, 2));

    cluster.network.block_link("n1", "n2");
    let written = patch(&mut cluster, "n1");
    let identity = written.committed.identity.clone().unwrap();
    assert_quorum(&mut cluster, written, (false, 1, 2));
    let written = try_put(&mut cluster, "n1", "bob", &["n2"]).unwrap();
    assert_quorum(&mut cluster, written, (false, 0, 1));

    // n2 has the patch as a projection from n3, so a retry at n3 finds one resident with the body.
    cluster.converge();
    let retry = cluster.store("n1").read_logged(&identity).unwrap().unwrap();
    let claim = cluster.node("n3").writer().claim_writes(identity, retry.writes()).unwrap();
    let now = cluster.now;
    cluster.node("n3").await_quorum(now, claim);
    let quorum = cluster.wait_for_event("n3", |event| match event {
        Event::Quorum(_, quorum) => Some(*quorum),
        _ => None,
    });
    assert_eq!((quorum.quorum_met, quorum.acks), (false, 1));
}

fn a_residency_must_name_a_member(engine: Engine) {
    let mut cluster = create_cluster(engine);
    assert!(matches!(try_put(&mut cluster, "n1", "ada", &["n9"]), Err(Error::NoResident)));
    let relocated = cluster.write("n1", |tx| tx.relocate(TABLE, "ada", &["n9"]));
    assert!(matches!(relocated, Err(Error::NoResident)));
    assert!(try_put(&mut cluster, "n1", "ada", &["n2", "n9"]).is_ok());
}

fn the_old_holder_drops_a_relocated_body_last(engine: Engine) {
    let mut cluster = create_cluster(engine);
    put(&mut cluster, "n1", &["n1"]);
    cluster.converge();
    cluster.isolate("n3");
    cluster.write("n2", |tx| tx.relocate(TABLE, "ada", &["n2", "n3"])).unwrap();
    cluster.run(ms(10_000));
    assert!(has_body(&cluster, "n1") && has_body(&cluster, "n2"));
    assert_eq!(cluster.get_status("n1").transfers.releases, 1);
    assert_eq!(cluster.get_peer_status("n2", "n1").transfers.releases, 1);

    cluster.network.heal();
    wait_for_transfers(&mut cluster);
    assert!(!has_body(&cluster, "n1") && has_body(&cluster, "n3"));
    assert_eq!(cluster.get_status("n1").transfers.releases, 0);
    cluster.store("n1").purge().unwrap();
    assert!(cluster.hosts["n1"].find_secrets_in_files().is_empty());
}

fn more_bodies_than_one_round_holds_are_moved(engine: Engine) {
    let mut cluster = Cluster::new(engine, 2);
    let keys: Vec<_> = (0..300).map(|number| number.to_string()).collect();
    let body = fields! { "text": "x".repeat(3000) };
    for resident in ["n1", "n2"] {
        let written = cluster.write("n1", |tx| {
            keys.iter().try_for_each(|key| {
                if resident == "n1" {
                    tx.put(TABLE, key, &body)?;
                }
                tx.relocate(TABLE, key, &[resident])
            })
        });
        written.unwrap();
        wait_for_transfers(&mut cluster);
    }
    for key in &keys {
        assert!(cluster.store("n1").get(TABLE, key).unwrap().lacks_body());
        assert_eq!(cluster.store("n2").get(TABLE, key).unwrap().fields(), Some(body.as_ref()));
    }
}

fn a_non_resident_reads_through_a_holder_and_stores_nothing(engine: Engine) {
    let mut cluster = create_cluster(engine);
    put(&mut cluster, "n2", &["n2"]);
    cluster.converge();
    let fetched = fetch(&mut cluster, "n3", TABLE).unwrap();
    assert_eq!(fetched.holder, "n2");
    assert_eq!(fetched.record.field("email"), Some(format_secret(1).into()));
    assert!(!cluster.node("n3").writer().install_fetched(&fetched).unwrap());
    assert!(cluster.hosts["n3"].find_secrets_in_files().is_empty());

    cluster.isolate("n2");
    let error = fetch(&mut cluster, "n3", TABLE).unwrap_err();
    assert!(matches!(&error, Error::BodyUnavailable { residents } if residents == &["n2"]));

    // The origin reads its own copy while the resident lacks it.
    put(&mut cluster, "n3", &["n2"]);
    let fetched = fetch(&mut cluster, "n3", TABLE).unwrap();
    assert_eq!(fetched.record.field("email"), Some(format_secret(1).into()));
}

fn an_evicted_body_is_fetched_on_request(engine: Engine) {
    let mut cluster = create_cluster(engine);
    cluster.write("n1", |tx| tx.put(CACHE, "ada", fields! { "page": "hello" })).unwrap();
    cluster.converge();
    let read = |cluster: &Cluster| cluster.store("n2").get(CACHE, "ada").unwrap();
    assert!(cluster.store("n2").evict(&read(&cluster)).unwrap());
    cluster.run(ms(3000));
    let fetched = fetch(&mut cluster, "n2", CACHE).unwrap();
    assert!(read(&cluster).lacks_body());
    assert!(cluster.node("n2").writer().install_fetched(&fetched).unwrap());
    assert_eq!(read(&cluster).field("page"), Some("hello".into()));
}

fn the_only_copy_blocks_a_removal_and_a_replace(engine: Engine) {
    let mut cluster = create_cluster(engine);
    put(&mut cluster, "n3", &["n3"]);
    try_put(&mut cluster, "n3", "bob", &["n3", "n9"]).unwrap();
    try_put(&mut cluster, "n3", "cy", &["n2", "n3"]).unwrap();
    wait_for_transfers(&mut cluster);
    let count_only_copies = |result: Result<()>| match result {
        Err(Error::OnlyCopy { record_count, .. }) => record_count,
        result => panic!("{result:?}"),
    };
    assert_eq!(count_only_copies(cluster.node("n1").remove_member("n3")), 2);
    assert_eq!(count_only_copies(cluster.resync("n3", "n1", InstallMode::Replace)), 2);

    // The bodies are still only on n3 while their new resident cannot reach it.
    cluster.network.block_link("n2", "n3");
    for key in ["ada", "bob"] {
        cluster.write("n1", |tx| tx.relocate(TABLE, key, &["n2"])).unwrap();
    }
    for _ in 0..20 {
        assert_eq!(count_only_copies(cluster.node("n1").remove_member("n3")), 2);
        cluster.run(ms(50));
    }
    cluster.isolate("n2");
    cluster.run(ms(3000));
    assert_eq!(count_only_copies(cluster.node("n1").remove_member("n3")), 3);

    cluster.network.heal();
    wait_for_transfers(&mut cluster);
    cluster.node("n1").remove_member("n3").unwrap();
    assert!(has_body(&cluster, "n2"));
}

fn a_damaged_body_is_divergence_and_a_pending_transfer_is_not(engine: Engine) {
    let mut cluster = create_cluster(engine);
    put(&mut cluster, "n3", &["n3"]);
    try_put(&mut cluster, "n1", "bob", &["n1", "n2"]).unwrap();
    cluster.converge();
    cluster.network.block_link("n2", "n3");
    cluster.write("n1", |tx| tx.relocate(TABLE, "ada", &["n1", "n2"])).unwrap();
    cluster.run_until("the fetch", |cluster| has_body(cluster, "n1"));
    // Without its jobs, n2 cannot fetch the body.
    let is_body_job = |job: &applyonce_mesh::Job| format!("{job:?}").contains("Bodies");
    let end = cluster.now + ms(10_000);
    while cluster.step(end) {
        cluster.host("n2").jobs.retain(|(_, job)| !is_body_job(job));
    }
    assert!(!has_body(&cluster, "n2"));
    let status = cluster.get_peer_status("n1", "n2");
    assert!(status.digest.is_some_and(|check| check.is_equal));

    let version = cluster.store("n2").view().highest_version().unwrap().next();
    let damage = applyonce::Transaction::new("import", 1).version(version);
    let fields = fields! { "name": "Ada", "email": "other" };
    let residency: Residency = ["n1", "n2"].iter().collect();
    let op = Op::Put { fields: fields.as_ref(), residency: residency.as_ref() };
    let damage = damage.write(Write::new(TABLE, b"bob", op));
    cluster.host("n2").crash();
    let mut import = cluster.store("n2").import("damage").unwrap();
    import.add(&damage).unwrap();
    import.finish(&Default::default()).unwrap();
    cluster.start("n2");
    cluster.run_until("the divergence", |cluster| {
        cluster.get_peer_status("n1", "n2").divergent_keys.iter().any(|key| key.key == b"bob")
    });
}

fn a_fetched_body_is_not_stored_once_the_record_has_moved_on(engine: Engine) {
    let mut cluster = create_cluster(engine);
    put(&mut cluster, "n1", &["n1"]);
    cluster.converge();
    let request = cluster.store("n2").view().request_body(TABLE, "ada").unwrap();
    let export = |cluster: &Cluster| cluster.store("n1").view().export_body(&request).unwrap();
    assert!(!cluster.store("n2").install_body(&export(&cluster).unwrap()).unwrap());

    // n2 takes itself for a resident, but the body's row is newer and excludes it.
    cluster.isolate("n2");
    cluster.write("n2", |tx| tx.relocate(TABLE, "ada", &["n2"])).unwrap();
    cluster.run(ms(10));
    put(&mut cluster, "n1", &["n1"]);
    assert!(!cluster.store("n2").install_body(&export(&cluster).unwrap()).unwrap());
    assert!(cluster.hosts["n2"].find_secrets_in_files().is_empty());
}

fn a_projection_of_a_write_without_a_residency_does_not_count(engine: Engine) {
    let mut cluster = create_cluster(engine);
    cluster.isolate("n3");
    let written = put(&mut cluster, "n1", &[]);
    cluster.write("n1", |tx| tx.relocate(TABLE, "ada", &["n3"])).unwrap();
    let quorum = cluster.wait_for_quorum("n1", written);
    assert_eq!((quorum.quorum_met, quorum.acks), (false, 1));
    assert!(cluster.has_record("n2", "ada"));
}

fn a_read_does_not_miss_an_earlier_patch(engine: Engine) {
    let mut cluster = create_cluster(engine);
    put(&mut cluster, "n2", &["n2"]);
    cluster.converge();
    cluster.isolate("n1");
    patch(&mut cluster, "n1");
    cluster.run(ms(10));
    cluster.write("n2", |tx| tx.add(TABLE, "ada", "logins", 1)).unwrap();
    cluster.run(ms(10));
    for logged in cluster.store("n1").read_log().for_node("n3") {
        cluster.store("n3").apply(logged.unwrap().transaction).unwrap();
    }
    let view = cluster.store("n3").view();
    let request = view.request_body(TABLE, "ada").unwrap();
    let body = cluster.store("n2").view().export_body(&request).unwrap().unwrap();
    assert!(view.read_body(&body).unwrap().is_none());
}

fn a_body_that_cannot_be_sent_blocks_no_other(engine: Engine) {
    let limit_size = |builder: Builder| {
        builder.limits(applyonce::Limits { transaction_bytes: 128 << 10, ..Default::default() })
    };
    let mut cluster = Cluster::with_config(engine, 2, limit_size, |_| {});
    put(&mut cluster, "n1", &["n1"]);
    try_put(&mut cluster, "n1", "bob", &["n1"]).unwrap();
    for number in 0..12 {
        let patch = Patch::new().set(&number.to_string(), "x".repeat(100 << 10));
        cluster.write("n1", |tx| tx.patch(TABLE, "ada", patch)).unwrap();
    }
    cluster.converge();
    for key in ["ada", "bob"] {
        cluster.write("n1", |tx| tx.relocate(TABLE, key, &["n2"])).unwrap();
    }
    cluster.run(ms(3000));
    assert_eq!(cluster.store("n2").get(TABLE, "bob").unwrap().state(), State::Live);
    assert!(has_body(&cluster, "n1") && !has_body(&cluster, "n2"));
}

fn a_patch_to_an_evicted_record_meets_its_quorum(engine: Engine) {
    let mut cluster = create_cluster(engine);
    let written = cluster.write("n1", |tx| {
        tx.put(CACHE, "ada", fields! { "page": "hello" })?;
        tx.relocate(CACHE, "ada", &["n1", "n2"])
    });
    written.unwrap();
    cluster.converge();
    for store in ["n1", "n2"].map(|name| cluster.store(name)) {
        assert!(store.evict(&store.get(CACHE, "ada").unwrap()).unwrap());
    }
    let written = cluster.write("n1", |tx| tx.add(CACHE, "ada", "hits", 1)).unwrap();
    assert!(cluster.wait_for_quorum("n1", written).quorum_met);
}

fn a_body_is_released_while_the_horizon_advances(engine: Engine) {
    let mut cluster = create_cluster(engine);
    let version = put(&mut cluster, "n1", &["n2"]).committed.version;
    let request = cluster.store("n1").view().request_body(TABLE, "ada").unwrap();
    cluster.run_until("the body", |cluster| has_body(cluster, "n2"));
    let confirmation = cluster.store("n2").view().confirm_body(&request).unwrap().unwrap();
    cluster.store("n1").promise_horizon(version).unwrap();
    cluster.store("n1").advance_horizon(version).unwrap();
    assert!(cluster.store("n1").release_body(&request, &[confirmation]).unwrap());
}
