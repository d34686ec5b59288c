//! The Rust examples in the manual of release 0.1 still compile and work.
//!
//! `programs/` holds verbatim copies of them. Never edit those files: a failure here is a breaking
//! change for programs that follow that manual.

use std::thread;

use applyonce::{Error, Store, Transaction, Versions, fields};
use applyonce_tests::{
    Engine, assert_fails, block_on, create_temp_directory, get_integer, on_each_engine, wait_until,
};

/// Defines module `$name` from the file of that name, and exports its `$function` as `ENTRY_POINT`.
macro_rules! include_program {
    ($name:ident :: $function:ident as $signature:ty) => {
        mod $name {
            include!(concat!("programs/", stringify!($name), ".rs"));
            pub const ENTRY_POINT: $signature = $function;
        }
    };
}

include_program!(readme::main as fn() -> applyonce::Result<()>);
include_program!(erasure::main as fn() -> Result<(), Box<dyn std::error::Error>>);
include_program!(apply::on_replicated as fn(&Store) -> Result<()>);
include_program!(hook::open as fn() -> Result<Store>);
include_program!(view::report as fn(&Store) -> Result<()>);
include_program!(local_write::verify as fn(&Store) -> Result<()>);
include_program!(relay::relay as fn(&Store, &Store) -> Result<()>);
include_program!(tuning::open as fn() -> Result<Store>);

mod pipeline {
    include!("programs/pipeline.rs");

    pub async fn submit_frames(store: &Store, frames: &[Vec<u8>]) -> Result<()> {
        on_frames(store, frames).await
    }
}

/// Compiled but not run, because it connects to fixed ports.
#[expect(dead_code)]
mod mesh {
    include!("programs/mesh.rs");
}

on_each_engine!(the_write_programs_commit, the_relay_program_replicates);

/// One test, because the programs open `data` in the process's working directory.
#[test]
fn the_programs_that_open_a_store_work() {
    let checks: [fn(); 3] = [check_readme_program, check_hook_program, check_tuning_program];
    let original_directory = std::env::current_dir().unwrap();
    for check in checks {
        let directory = create_temp_directory();
        std::env::set_current_dir(&directory).unwrap();
        check();
        std::env::set_current_dir(&original_directory).unwrap();
    }
}

fn check_readme_program() {
    readme::ENTRY_POINT().unwrap();
    let store = Store::builder("data").open_existing().unwrap();
    assert_eq!(get_integer(store.get("users", "ada"), "logins"), Some(2));

    // The local write must not outrank the origin's next transaction.
    store.apply(Transaction::new("b", 8).put("users", "ada", fields! { "logins": 9 })).unwrap();
    assert_eq!(get_integer(store.get("users", "ada"), "logins"), Some(9));
}

fn check_hook_program() {
    let store = hook::ENTRY_POINT().unwrap();
    for key in ["2026-01", "2026-02"] {
        store.write(|tx| tx.put("orders", key, fields! { "total": 5 })).unwrap();
    }
    view::ENTRY_POINT(&store).unwrap();
    assert_eq!(store.view().hook_row("counts", "orders").unwrap().unwrap(), 2_i64.to_be_bytes());
}

fn check_tuning_program() {
    assert_eq!(tuning::ENTRY_POINT().unwrap().versions(), Versions::Sequence);
}

/// The program asserts the stage of its certificate.
#[test]
fn the_erasure_program_works() {
    erasure::ENTRY_POINT().unwrap();
}

fn the_write_programs_commit(engine: Engine) {
    let store = engine.open();
    apply::ENTRY_POINT(&store).unwrap();
    apply::ENTRY_POINT(&store).unwrap();
    assert_eq!(get_integer(store.get("stats", "users"), "count"), Some(1));

    local_write::ENTRY_POINT(&store).unwrap();
    assert_eq!(store.get("users", "ada").unwrap().field("verified"), Some(true.into()));

    let transactions = (1..=2500).map(|key| Transaction::new("c", key).add("t", "k", "v", 1));
    let frames = Vec::from_iter(transactions.map(|transaction| transaction.as_bytes().to_vec()));
    block_on(pipeline::submit_frames(&store, &frames)).unwrap();
    assert_eq!(get_integer(store.get("t", "k"), "v"), Some(2500));
}

fn the_relay_program_replicates(engine: Engine) {
    let mut source = engine.open();
    let replica = engine.open();
    apply::ENTRY_POINT(&source).unwrap();
    let expected = source.view().digest().unwrap();

    let (from, to) = (Store::clone(&source), Store::clone(&replica));
    let relay = thread::spawn(move || relay::ENTRY_POINT(&from, &to));
    wait_until("the replica converges", || replica.view().digest().unwrap() == expected);
    source.close_store();
    assert_fails!(relay.join().unwrap(), Error::Closed);
}
