//! Large values move with their body, and leave the nodes that drop it.

use applyonce::{InstallMode, MergeFunction, Patch, State, TableOptions, Value, fields};
use applyonce_tests::{Engine, TestStore, on_each_engine};

use crate::{NO_RETENTION, configure, generate_value, list_stored_seeds, read_body};

on_each_engine!(a_relocated_body_takes_its_values_along, an_eviction_frees_its_values);

/// The stub field `thumbnail` is large too. A merge keeps its operand.
fn open_node(engine: Engine, name: &'static str) -> TestStore {
    let replace = MergeFunction::new("replace", |_, _, operand| Ok(operand.clone().into_owned()));
    let options = TableOptions::new().stub_fields(["thumbnail"]).merge(replace);
    engine.open_with(move |builder| configure(builder).node(name).table("t", options.clone()))
}

fn a_relocated_body_takes_its_values_along(engine: Engine) {
    let old = open_node(engine, "old");
    let mut new = open_node(engine, "new");
    let mut feed = old.subscribe().for_node("new");
    old.write(|tx| {
        tx.put("t", "k", fields! { "body": generate_value(1), "thumbnail": generate_value(2) })?;
        tx.relocate("t", "k", &["old"])?;
        tx.patch("t", "k", Patch::new().merge("notes", generate_value(3)))
    })
    .unwrap();
    new.apply(feed.recv().unwrap().transaction).unwrap();
    assert_eq!(list_stored_seeds(&new), [2]);

    let seeded = open_node(engine, "seeded");
    let mut snapshot = Vec::new();
    old.snapshot_for("seeded", "test", &mut snapshot).unwrap();
    seeded.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
    assert_eq!(list_stored_seeds(&seeded), [2]);
    let thumbnail = Some(Value::from(generate_value(2)));
    assert!(seeded.get("t", "k").unwrap().field("thumbnail") == thumbnail);

    old.write(|tx| tx.relocate("t", "k", &["new"])).unwrap();
    new.apply(feed.recv().unwrap().transaction).unwrap();
    let fetch = new.list_transfers(None, 10).unwrap().remove(0);
    let body = old.view().export_body(&fetch.request).unwrap().unwrap();
    assert_eq!(read_body(&seeded.view().read_body(&body).unwrap().unwrap()), generate_value(1));
    assert!(new.install_body(&body).unwrap());
    new.crash();
    let record = new.get("t", "k").unwrap();
    assert_eq!(read_body(&record), generate_value(1));
    assert!(record.field("notes") == Some(generate_value(3).into()));
    assert!(list_stored_seeds(&new).contains(&1));

    let release = old.list_transfers(None, 10).unwrap().remove(0);
    let confirmation = new.view().confirm_body(&release.request).unwrap().unwrap();
    assert!(old.release_body(&release.request, &[confirmation]).unwrap());
    old.purge().unwrap();
    assert_eq!(list_stored_seeds(&old), [2]);
    assert!(old.get("t", "k").unwrap().field("thumbnail") == thumbnail);
    for node in [&old, &new, &seeded] {
        assert_eq!(node.verify().unwrap().problems, []);
    }
    assert_eq!(old.view().diff(&new.view()).count(), 0);
}

fn an_eviction_frees_its_values(engine: Engine) {
    let node = engine.open_with(|builder| {
        let builder = builder.table("t", TableOptions::new().cache());
        configure(builder).retention(NO_RETENTION).segment_bytes(1)
    });
    node.write(|tx| tx.put("t", "k", fields! { "body": generate_value(1) })).unwrap();
    assert!(node.evict(&node.get("t", "k").unwrap()).unwrap());
    node.maintain().unwrap();
    assert_eq!(node.get("t", "k").unwrap().state(), State::Stub);
    assert_eq!(list_stored_seeds(&node), [] as [u64; 0]);
}
