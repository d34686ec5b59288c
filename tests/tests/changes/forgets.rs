//! A forget hides its images at once, and tells the reader.

use applyonce::{Patch, State, Transaction, fields};
use applyonce_tests::transactions::{add, delete, forget, put};
use applyonce_tests::{Engine, apply_new, on_each_engine};

use crate::{drain, open};

on_each_engine!(
    a_forget_erases_its_images_and_no_others,
    a_late_forget_erases_later_images_that_hold_a_covered_value,
    a_certificate_lists_a_cursor_until_it_passes_the_forget,
);

fn a_forget_erases_its_images_and_no_others(engine: Engine) {
    let mut store = open(engine);
    let mut feed = store.changes().subscribe().unwrap();
    let start = feed.position();
    let shared = add("a", 2, "k", 1).put("t", "other", fields! { "v": 7 });
    apply_new(&store, &[put("a", 1, "k", 1), shared, delete("a", 3, "k"), put("a", 4, "k", 4)]);
    feed.recv().unwrap();
    apply_new(&store, &[forget("a", 5, "k"), put("a", 6, "k", 6), forget("a", 7, "never")]);
    let expected = [
        "k: absent -> erased",
        "k: erased -> erased, other: absent -> 7",
        "k: erased -> deleted",
        "k: deleted -> erased",
        "k: erased -> forgotten (forget)",
        "k: forgotten -> 6",
        "never: absent -> forgotten (forget)",
    ];
    assert_eq!(drain(&mut feed), expected[1..]);

    store.purge().unwrap();
    store.crash();
    assert_eq!(drain(&mut store.changes().read_from(start).unwrap()), expected);
    let erased = store.changes().read_from(start).unwrap().recv().unwrap().changes.remove(0).new;
    assert_eq!((erased.state(), erased.fields()), (State::Forgotten, None));
}

fn a_late_forget_erases_later_images_that_hold_a_covered_value(engine: Engine) {
    let store = open(engine);
    let mut feed = store.changes().subscribe().unwrap();
    let secret = Transaction::new("a", 1).put("t", "k", fields! { "email": "ada@example.org" });
    let later = Transaction::new("a", 5).patch("t", "k", Patch::new().set("v", 5));
    apply_new(&store, &[secret, later, put("a", 8, "newer", 8)]);
    apply_new(&store, &[forget("b", 3, "k"), forget("b", 4, "newer"), add("a", 9, "k", 1)]);
    let expected = [
        "k: absent -> erased",
        "k: erased -> erased",
        "newer: absent -> 8",
        "k: erased -> 5 (forget)",
        "newer: 8 -> 8 (forget)",
        "k: 5 -> 6",
    ];
    assert_eq!(drain(&mut feed), expected);
}

fn a_certificate_lists_a_cursor_until_it_passes_the_forget(engine: Engine) {
    let mut store = open(engine);
    let mut feed = store.changes().subscribe().unwrap();
    let uncaptured = Transaction::new("a", 3).forget("u", "k", "request-2", "gdpr_art17");
    apply_new(&store, &[put("a", 1, "k", 1), forget("a", 2, "k"), uncaptured]);
    let before = feed.recv().unwrap().position;
    store.save_change_cursor("behind", before).unwrap();
    store.save_change_cursor("current", feed.recv().unwrap().position).unwrap();
    store.crash();
    let list_lagging =
        |table| store.view().certificate(table, "k").unwrap().unwrap().lagging_cursors;
    assert_eq!(list_lagging("t"), ["behind"]);
    assert!(list_lagging("u").is_empty());
    store.save_change_cursor("behind", feed.position()).unwrap();
    assert!(list_lagging("t").is_empty());
}
