//! Subscribers and log readers.

use std::thread;
use std::time::Duration;

use applyonce::{Error, Op, State, Transaction, Version, fields};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, block_on, index, on_each_engine,
    read_transactions, set_tiny_sizes,
};

use crate::{delete, forget, put, puts};

on_each_engine!(
    a_subscriber_receives_new_transactions_only,
    a_subscriber_that_never_reads_blocks_nothing_and_misses_nothing,
    a_feed_resumes_from_its_position,
    waiting_subscribers_wake_for_commits_and_for_closing,
    a_forget_erases_what_a_feed_has_yet_to_read,
    a_relayed_erased_write_forgets,
);

fn a_subscriber_receives_new_transactions_only(engine: Engine) {
    let node = engine.open_with(index::install);
    apply_new(&node, &[put("a", 1, "k", 1)]);
    let mut feed = node.subscribe();
    apply_duplicates(&node, &[put("a", 1, "k", 1)]);
    assert_eq!(feed.recv_timeout(Duration::from_millis(1)).unwrap(), None);
    let message = put("a", 2, "k", 2).publish("t", "k", fields! { "text": "hi" });
    apply_new(&node, std::slice::from_ref(&message));
    assert_eq!(feed.recv().unwrap().transaction, message);
    assert!(feed.next().is_none());
}

fn a_subscriber_that_never_reads_blocks_nothing_and_misses_nothing(engine: Engine) {
    let node = engine.open_with(set_tiny_sizes);
    let feed = node.subscribe();
    apply_new(&node, &puts(1..500));
    assert_eq!(Vec::from_iter(feed.map(|logged| logged.unwrap().transaction)), puts(1..500));
}

fn a_feed_resumes_from_its_position(engine: Engine) {
    let mut node = engine.open_with(|builder| index::install(set_tiny_sizes(builder)));
    apply_new(&node, &puts(1..40));
    let mut position = node.read_log().position();
    node.reopen();
    for expected in puts(1..40) {
        let mut feed = node.read_log_from(position);
        assert_eq!(feed.recv().unwrap().transaction, expected);
        position = feed.position();
    }
    assert!(node.read_log_from(position).next().is_none());
}

fn waiting_subscribers_wake_for_commits_and_for_closing(engine: Engine) {
    let mut node = engine.open_with(set_tiny_sizes);
    let (sender, receiver) = std::sync::mpsc::channel();
    let subscribers = [false, true].map(|awaits| {
        let mut feed = node.subscribe();
        let sender = sender.clone();
        thread::spawn(move || {
            loop {
                match if awaits { block_on(feed.recv_async()) } else { feed.recv() } {
                    Ok(logged) => sender.send(logged.transaction).unwrap(),
                    closed => break closed,
                }
            }
        })
    });
    for transaction in puts(1..50) {
        node.apply(&transaction).unwrap();
        for _ in &subscribers {
            assert_eq!(receiver.recv_timeout(Duration::from_secs(60)).unwrap(), transaction);
        }
    }
    node.close_store();
    for subscriber in subscribers {
        assert_fails!(subscriber.join().unwrap(), Error::Closed);
    }
}

fn a_forget_erases_what_a_feed_has_yet_to_read(engine: Engine) {
    let node = engine.open();
    let every_kind = put("a", 2, "k", 1)
        .invalidate("t", "k", fields! { "v": 1 })
        .add("t", "k", "v", 1)
        .publish("t", "k", fields! { "v": 1 })
        .relocate("t", "k", &["far"])
        .delete("t", "k")
        .put("u", "k", fields! { "v": 1 });
    apply_new(&node, &[delete("a", 1, "first"), every_kind, put("a", 6, "k", 6)]);
    let mut feed = node.read_log();
    feed.recv().unwrap();
    apply_new(&node, &[forget("b", 5, "k")]);

    let read = feed.recv().unwrap().transaction;
    let ops: Vec<_> = read.writes().map(|write| write.op).collect();
    assert_eq!(ops[..4], [Op::Erased { forgotten_at: Version(5) }; 4]);
    assert_eq!(Vec::from_iter(ops[4..].iter().map(Op::name)), ["relocate", "delete", "put"]);
    assert_eq!(feed.recv().unwrap().transaction, put("a", 6, "k", 6));
}

fn a_relayed_erased_write_forgets(engine: Engine) {
    let source = engine.open();
    let relay = engine.open();
    apply_new(&source, &[put("a", 1, "k", 1), forget("a", 5, "k")]);
    apply_new(&relay, &[put("b", 4, "k", 4)]);
    apply_new(&relay, &read_transactions(&source)[..1]);
    assert_eq!(relay.get("t", "k").unwrap().state(), State::Forgotten);
    let log = read_transactions(&relay);
    assert!(log.iter().flat_map(Transaction::writes).all(|write| !write.op.has_payload()));
}
