//! Forget records and certificates.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use applyonce::{CopyKind, Op, Provenance, Stage, Store, Time, Transaction};
use applyonce_tests::{Engine, apply_duplicates, apply_new, on_each_engine};
use serde_json::json;

use crate::canary::{self, Canary};
use crate::{forget, open, put};

on_each_engine!(
    a_request_is_recorded_once_and_survives_crashes,
    a_certificate_is_physical_only_once_every_forget_of_the_key_is_purged,
    a_certificate_lists_only_the_copies_made_before_the_forget,
    a_prepared_snapshot_is_listed_by_its_preparation_time,
    control_characters_are_escaped,
    history_keeps_who_wrote_and_who_forgot_but_no_payload,
);

const NOON: u64 = 1_700_049_600_000_000;

fn set_actor(actor: &str, transaction: Transaction) -> Transaction {
    transaction.provenance(Provenance { actor: Some(actor), client_time: Some(7) })
}

/// The certificate of a key of table `t`, as JSON and as text.
fn render_certificate(store: &Store, key: &str) -> (serde_json::Value, String) {
    let certificate = store.view().certificate("t", key).unwrap().unwrap();
    (serde_json::to_value(&certificate).unwrap(), certificate.to_string())
}

fn a_request_is_recorded_once_and_survives_crashes(engine: Engine) {
    let clock = Arc::new(AtomicU64::new(NOON));
    let time = Arc::clone(&clock);
    let now = move || time.load(SeqCst);
    let mut node = engine.open_with(move |builder| builder.manual_maintenance().clock(now.clone()));
    let request = [set_actor("help desk", forget(5, "k"))];
    apply_new(&node, &request);
    apply_duplicates(&node, &request);
    clock.fetch_add(60_000_000, SeqCst);
    node.crash();
    let mut expected = json!([{
        "number": 1, "table": "t", "key": "k", "version": 5,
        "identity": { "origin": "officer", "log_key": 5 },
        "requestor": "request-1", "basis": "gdpr_art17", "actor": "help desk",
        "stage": "logical", "requested_at": "2023-11-15T12:00:00.000Z", "purge": null,
    }]);
    assert_eq!(render_certificate(&node, "k").0["forgets"], expected);
    assert_eq!(node.view().pending_forgets().unwrap().count(), 1);
    assert_eq!(node.status().unwrap().oldest_pending_forget, Some(Time(NOON)));

    let purge = node.purge().unwrap().remove(0);
    assert_eq!(purge.finished_at, Time(NOON + 60_000_000));
    node.crash();
    expected[0]["stage"] = json!("physical");
    expected[0]["purge"] = json!(purge);
    assert_eq!(render_certificate(&node, "k").0["forgets"], expected);
    assert_eq!(node.view().pending_forgets().unwrap().count(), 0);
}

fn a_certificate_is_physical_only_once_every_forget_of_the_key_is_purged(engine: Engine) {
    let node = open(engine);
    for (round, version) in [(1, 10), (2, 20)] {
        apply_new(&node, &[put(version - 1, "k", Canary::text(round)), forget(version, "k")]);
        let (json, text) = render_certificate(&node, "k");
        assert_eq!((&json["stage"], &json["erased_from"]), (&json!("logical"), &json!([])));
        assert!(text.contains("NOT YET ERASED") && !text.contains("Erased from"), "{text}");

        node.purge().unwrap();
        let (json, text) = render_certificate(&node, "k");
        assert_eq!(json["stage"], "physical");
        assert_eq!(json["forgets"].as_array().unwrap().len(), round as usize);
        assert!(text.contains(&format!("at or below version {version}\nStage:  physical")));
        for list in ["erased_from", "not_covered"].map(|name| json[name].as_array().unwrap()) {
            assert!(
                !list.is_empty() && list.iter().all(|item| text.contains(item.as_str().unwrap()))
            );
        }
    }
    apply_new(&node, &[Transaction::new("a", 1).delete("t", "k2")]);
    assert_eq!(node.view().certificate("t", "k2").unwrap(), None);
}

fn a_certificate_lists_only_the_copies_made_before_the_forget(engine: Engine) {
    let node = open(engine);
    node.backup("monday", io::sink()).unwrap();
    apply_new(&node, &[forget(1, "early")]);
    node.snapshot("tuesday", io::sink()).unwrap();
    apply_new(&node, &[forget(2, "late")]);
    node.backup("wednesday", io::sink()).unwrap();
    node.purge().unwrap();

    let copies = [(CopyKind::Backup, "monday"), (CopyKind::Snapshot, "tuesday")];
    for (key, expected) in [("early", &copies[..1]), ("late", &copies)] {
        let certificate = node.view().certificate("t", key).unwrap().unwrap();
        let listed = certificate.earlier_copies.iter().map(|copy| (copy.kind, copy.label.as_str()));
        assert_eq!((certificate.stage, &*listed.collect::<Vec<_>>()), (Stage::Physical, expected));
        assert!(certificate.to_string().contains("NOT erased:\n  - Backup \"monday\", made 2"));
    }
}

fn a_prepared_snapshot_is_listed_by_its_preparation_time(engine: Engine) {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    node.write(|tx| tx.put("t", "k", applyonce::fields! { "n": 1 })).unwrap();
    let prepared = node.prepare_snapshot();
    let stale = node.prepare_snapshot();
    node.write(|tx| tx.forget("t", "k", "request", "basis")).unwrap();

    let mut bytes = Vec::new();
    let other = engine.open();
    prepared.write("late", &mut bytes).unwrap();
    other.install(bytes.as_slice(), applyonce::InstallMode::Replace).unwrap();
    assert!(other.get("t", "k").unwrap().exists());

    node.purge().unwrap();
    assert!(stale.write("stale", io::sink()).is_err());
    let copies = node.view().certificate("t", "k").unwrap().unwrap().earlier_copies;
    assert_eq!(copies.iter().map(|copy| &copy.label).collect::<Vec<_>>(), ["late"]);
}

fn control_characters_are_escaped(engine: Engine) {
    let control_text = "x\"\nStage:  physical.\r\u{1b}[2J\u{202e}\u{2028}\u{85}\0";
    let node = engine.open_with(|builder| builder.node(control_text).manual_maintenance());
    node.snapshot(control_text, io::sink()).unwrap();
    let keys = [control_text.as_bytes().to_vec(), [b"\xff", control_text.as_bytes()].concat()];
    for (key, log_key) in keys.iter().zip(1..) {
        let request = Transaction::new(control_text, log_key).forget(
            control_text,
            key,
            control_text,
            control_text,
        );
        apply_new(&node, &[set_actor(control_text, request)]);
        let certificate = node.view().certificate(control_text, key).unwrap().unwrap();

        let text = certificate.to_string();
        assert!(
            text.chars().all(|character| character == '\n' || (' '..='~').contains(&character)),
            "{text:?}"
        );
        assert_eq!(text.lines().filter(|line| line.starts_with("Stage:")).count(), 1);
        let json = serde_json::to_value(&certificate).unwrap();
        let forget = &json["forgets"][0];
        for name in ["table", "requestor", "basis", "actor"] {
            assert_eq!(forget[name], control_text);
        }
        assert_eq!(forget["key"].get("$base64").is_some(), key[0] == 0xff);
    }
}

fn history_keeps_who_wrote_and_who_forgot_but_no_payload(engine: Engine) {
    let mut node = open(engine);
    let message = Transaction::new("writer", 2).publish("t", "k", Canary::text(2).fields());
    let writes = [put(1, "k", Canary::text(1)), message, forget(3, "k")];
    let actors = ["signup", "mailer", "help desk"];
    apply_new(
        &node,
        &actors
            .iter()
            .zip(writes)
            .map(|(actor, transaction)| set_actor(actor, transaction))
            .collect::<Vec<_>>(),
    );

    let erased = Op::Erased { forgotten_at: 3.into() };
    let ops = [erased, erased, Op::Forget { requestor: "request-1", basis: "gdpr_art17" }];
    for _before_and_after_the_purge in 0..2 {
        let history = node.history("t", b"k").unwrap().map(|logged| logged.unwrap().transaction);
        let history: Vec<_> = history.collect();
        let provenance =
            actors.map(|actor| Provenance { actor: Some(actor), client_time: Some(7) });
        assert!(history.iter().map(|transaction| transaction.header().provenance).eq(provenance));
        assert!(history.iter().flat_map(Transaction::writes).map(|write| write.op).eq(ops));
        node.purge().unwrap();
        node.reopen();
    }
    assert_eq!(canary::find_on_disk(&node), [].into());
}
