//! A small document database: three replicas in one tokio process, with their own transport.
//!
//! Run it with `cargo run --example replicated_host`.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use applyonce::index::Index;
use applyonce::{BoxError, Clock, Error, Fields, MergeFunction, Patch, State, Store};
use applyonce::{SystemClock, TableOptions, Value, key};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use yrs::updates::decoder::Decode;
use yrs::{Doc, GetString, Text, Transact, Update};

type Result<T = ()> = std::result::Result<T, BoxError>;

const SESSION_LIFETIME: Duration = Duration::from_mins(30);

/// The example advances the replicas' clock instead of sleeping.
static CLOCK_OFFSET_MICROS: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct User {
    email: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Session {
    user_id: u64,
}

fn advance_clock(duration: Duration) {
    CLOCK_OFFSET_MICROS.fetch_add(duration.as_micros() as u64, Ordering::Relaxed);
}

fn merge_updates(_field: &str, state: Option<&Value>, update: &Value) -> Result<Value<'static>> {
    let mut updates = Vec::new();
    for value in state.into_iter().chain([update]) {
        updates.push(value.as_bytes().ok_or("a yrs update must be bytes")?);
    }
    Ok(yrs::merge_updates_v1(updates)?.into())
}

fn open_replica(directory: &Path, node: &str) -> Result<Store> {
    let builder = Store::builder(directory.join(node))
        .node(node)
        .clock(|| SystemClock.now_micros() + CLOCK_OFFSET_MICROS.load(Ordering::Relaxed))
        .index(Index::new("by_email", "users", ["email"]).unique())
        .table("users", TableOptions::new().capture_changes())
        // Update-only, so that a renewal after the expiry does not create an empty session.
        .table("sessions", TableOptions::new().update_only().capture_changes())
        .table("notes", TableOptions::new().merge(MergeFunction::new("yrs_v1", merge_updates)));
    Ok(builder.open()?)
}

/// The transport: a channel that carries the whole log of `sender`. A transaction that returns to
/// a replica is a duplicate there, and goes no further.
fn connect(sender: &Store, receiver: &Store, tasks: &mut JoinSet<Result>) -> Result {
    sender.view().merge_schema()?.check_matches(&receiver.view().merge_schema()?)?;
    let (outgoing, mut incoming) = mpsc::channel::<Vec<u8>>(64);
    let mut log = sender.read_log();
    tasks.spawn(async move {
        loop {
            let logged = log.recv_async().await?;
            outgoing.send(logged.transaction.as_bytes().to_vec()).await?;
        }
    });
    let receiver = receiver.clone();
    tasks.spawn(async move {
        while let Some(encoded) = incoming.recv().await {
            receiver.submit(encoded).await?;
        }
        Ok(())
    });
    Ok(())
}

async fn wait_for_replication([paris, tokyo, lima]: &[Store; 3]) -> Result {
    loop {
        let receipts = paris.view().receipts()?;
        if receipts == tokyo.view().receipts()? && receipts == lima.view().receipts()? {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

async fn sign_up(store: &Store, user_id: u64, email: &str) -> applyonce::Result<()> {
    let user = User { email: email.into() };
    store.submit_write(move |tx| tx.put_row("users", key::encode(user_id), &user)).await?;
    Ok(())
}

async fn start_session(store: &Store, token: &'static str, user_id: u64) -> Result {
    let fields = Fields::from_row(&Session { user_id })?;
    let pending = store.submit_write(move |tx| {
        tx.put_expiring("sessions", token, fields, tx.version_after(SESSION_LIFETIME)?)
    });
    pending.await?;
    Ok(())
}

async fn renew_session(store: &Store, token: &'static str) -> Result {
    let pending = store.submit_write(move |tx| {
        tx.set_expiry("sessions", token, tx.version_after(SESSION_LIFETIME)?)
    });
    pending.await?;
    Ok(())
}

fn load_note(store: &Store) -> Result<Doc> {
    let note = Doc::new();
    if let Some(Value::Bytes(state)) = store.get("notes", "plan")?.field("state") {
        note.transact_mut().apply_update(Update::decode_v1(&state)?)?;
    }
    Ok(note)
}

async fn append_to_note(store: &Store, note: Doc, line: &str) -> Result {
    let text = note.get_or_insert_text("text");
    let update = {
        let mut editing = note.transact_mut();
        text.push(&mut editing, line);
        editing.encode_update_v1()
    };
    let patch = Patch::new().merge("state", update);
    store.submit_write(|tx| tx.patch("notes", "plan", patch)).await?;
    Ok(())
}

async fn run_clients(replicas: &[Store; 3]) -> Result {
    let [paris, tokyo, lima] = replicas;

    // A subscriber in Lima hears of a sign-up in Paris, and the unique index then rejects a copy.
    let mut users = lima.changes().table("users").subscribe()?;
    sign_up(paris, 1, "ada@example.org").await?;
    let ada = users.recv_async().await?.changes.remove(0).new;
    println!("new user {}: {:?}", ada.decode_key::<u64>()?, ada.to_row::<User>()?);
    let second = sign_up(lima, 2, "ada@example.org").await;
    assert!(matches!(second, Err(Error::UniqueViolation { .. })));

    // Two sessions start in Paris, and Tokyo renews one. Only the other expires.
    start_session(paris, "laptop", 1).await?;
    start_session(paris, "phone", 1).await?;
    wait_for_replication(replicas).await?;
    advance_clock(Duration::from_mins(20));
    renew_session(tokyo, "phone").await?;
    wait_for_replication(replicas).await?;
    let mut sessions = lima.changes().table("sessions").subscribe()?;
    advance_clock(Duration::from_mins(20));
    let ended = sessions.recv_async().await?.changes.remove(0).new;
    assert_eq!((ended.key(), ended.state()), (&b"laptop"[..], State::Expired));
    println!("session {} has expired", ended.key().escape_ascii());

    // Both editors start from the same note, and both edits survive.
    let (note_in_paris, note_in_tokyo) = (load_note(paris)?, load_note(tokyo)?);
    append_to_note(paris, note_in_paris, "Book a room. ").await?;
    append_to_note(tokyo, note_in_tokyo, "Order lunch. ").await?;
    wait_for_replication(replicas).await?;

    for replica in replicas {
        let note = load_note(replica)?;
        let text = note.get_or_insert_text("text").get_string(&note.transact());
        println!("the note in {}: {text}", replica.node());
        assert!(text.contains("Book a room.") && text.contains("Order lunch."));
        assert_eq!(replica.get_row("sessions", "phone")?, Some(Session { user_id: 1 }));
        assert_eq!(replica.view().digest()?, paris.view().digest()?);
    }
    Ok(())
}

fn main() -> Result {
    let directory = tempfile::tempdir()?;
    let open = |node| open_replica(directory.path(), node);
    let replicas = [open("paris")?, open("tokyo")?, open("lima")?];
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut transport = JoinSet::new();
        for sender in &replicas {
            for receiver in replicas.iter().filter(|other| other.node() != sender.node()) {
                connect(sender, receiver, &mut transport)?;
            }
        }
        tokio::select! {
            result = run_clients(&replicas) => result,
            Some(failure) = transport.join_next() => failure?,
        }
    })
}

#[test]
fn the_example_runs() -> Result {
    main()
}
