//! A text that several replicas edit at once. Each edit is a `yrs` update in a `merge`, so all of
//! them survive. With `put` or `set`, only the last would.
//!
//! Run it with `cargo run --example shared_document`.

use std::path::Path;

use applyonce::{BoxError, MergeFunction, Patch, Store, TableOptions, Value};
use yrs::updates::decoder::Decode;
use yrs::{Doc, GetString, Text, TextRef, Transact, TransactionMut, Update};

const TABLE: &str = "documents";
const KEY: &str = "shopping list";
const FIELD: &str = "state";

/// It is not declared commutative: another order gives the same text, but can give other bytes.
fn merge_updates(
    _field: &str,
    state: Option<&Value>,
    update: &Value,
) -> Result<Value<'static>, BoxError> {
    let mut updates = Vec::new();
    for value in state.into_iter().chain([update]) {
        updates.push(value.as_bytes().ok_or("a yrs update must be bytes")?);
    }
    Ok(yrs::merge_updates_v1(updates)?.into())
}

fn open_replica(directory: &Path, node: &str) -> applyonce::Result<Store> {
    let options = TableOptions::new().merge(MergeFunction::new("yrs_v1", merge_updates));
    Store::builder(directory.join(node)).node(node).table(TABLE, options).open()
}

fn load_document(store: &Store) -> Result<(Doc, TextRef), BoxError> {
    let document = Doc::new();
    let text = document.get_or_insert_text("text");
    if let Some(Value::Bytes(state)) = store.get(TABLE, KEY)?.field(FIELD) {
        document.transact_mut().apply_update(Update::decode_v1(&state)?)?;
    }
    Ok((document, text))
}

fn read_text(store: &Store) -> Result<String, BoxError> {
    let (document, text) = load_document(store)?;
    Ok(text.get_string(&document.transact()))
}

/// Commits only the update that `edit` makes, and not the whole document.
fn edit_text(store: &Store, edit: impl Fn(&TextRef, &mut TransactionMut)) -> Result<(), BoxError> {
    let (document, text) = load_document(store)?;
    let mut editing = document.transact_mut();
    edit(&text, &mut editing);
    let patch = Patch::new().merge(FIELD, editing.encode_update_v1());
    store.write(|tx| tx.patch(TABLE, KEY, patch))?;
    Ok(())
}

/// Delivers every log to every replica, newest transaction first, to show that order does not matter.
fn exchange_logs(replicas: &[Store]) -> applyonce::Result<()> {
    for sender in replicas {
        let log: Vec<_> = sender.read_log().collect::<Result<_, _>>()?;
        for receiver in replicas {
            for logged in log.iter().rev() {
                receiver.apply(&logged.transaction)?;
            }
        }
    }
    Ok(())
}

fn main() -> Result<(), BoxError> {
    let directory = tempfile::tempdir()?;
    let open = |node| open_replica(directory.path(), node);
    let replicas = [open("paris")?, open("tokyo")?, open("lima")?];
    let [paris, tokyo, lima] = &replicas;

    edit_text(paris, |text, editing| text.push(editing, "eggs, stale bread"))?;
    exchange_logs(&replicas)?;

    // No replica sees another's edit before it makes its own.
    edit_text(paris, |text, editing| text.insert(editing, 0, "milk, "))?;
    edit_text(tokyo, |text, editing| text.push(editing, ", tea"))?;
    edit_text(tokyo, |text, editing| text.push(editing, ", rice"))?;
    edit_text(lima, |text, editing| text.remove_range(editing, 6, 6))?;
    for replica in &replicas {
        println!("{} has {:?}", replica.node(), read_text(replica)?);
    }

    exchange_logs(&replicas)?;
    for replica in &replicas {
        assert_eq!(read_text(replica)?, "milk, eggs, bread, tea, rice");
        assert_eq!(replica.view().digest()?, paris.view().digest()?);
    }
    println!("after the exchange, all have {:?}", read_text(paris)?);
    Ok(())
}

#[test]
fn the_example_runs() -> Result<(), BoxError> {
    main()
}
