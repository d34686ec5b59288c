//! `Idempotency-Key`: a retried write takes effect once.
//!
//! A member that has the original replays its result. At one that does not, the retry is a second
//! transaction, whose adds and merges `Draft::deduplicate` counts once when the two meet.
//!
//! The key's record is part of the write's transaction, so the two replicate together. It holds
//! the transaction's identity and a hash of its ops, tables and keys. It holds no hash of a value,
//! which would let someone confirm a guess after a forget. A retry's values are compared with the
//! log instead, where a forget erases them.
//!
//! Reusing an expired key must not cancel the edits of its earlier use. With clock versions, the
//! record is kept until their request tokens have expired. With sequence versions they never
//! expire, so the record keeps a generation, which gives each use different tokens.

use std::ops::Bound;
use std::time::Duration;

use applyonce::integration::{codec, get_origin_node};
use applyonce::{
    Edit, Fields, Identity, LogKey, Op, Patch, Record, Store, Transaction, Version, Versions,
    fields,
};
use hyper::{HeaderMap, StatusCode};

use super::app::App;
use super::error::{ApiError, Result};
use super::task::run_blocking;
use super::write_request::{WriteRequest, WriteResult};

pub const TABLE: &str = "_applyonce_idempotency";

/// The one field that outlives the expiry of a record.
const NEXT_GENERATION: &str = "next_generation";
const MAX_KEY_BYTES: usize = 255;
const SWEEPS_PER_LIFETIME: u32 = 24;
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(100);
const SWEEP_BATCH_SIZE: usize = 500;

pub fn parse_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>> {
    let mut keys = headers.get_all("idempotency-key").iter();
    match (keys.next(), keys.next()) {
        (None, _) => Ok(None),
        (Some(key), None) if (1..=MAX_KEY_BYTES).contains(&key.len()) => {
            Ok(Some(key.as_bytes().into()))
        }
        _ => Err(ApiError::invalid("send one Idempotency-Key, of 1 to 255 bytes")),
    }
}

/// The write that first used a key, as its record stores it.
struct FirstUse {
    identity: Identity,
    /// The version of the client's last write.
    version: Version,
    /// The transaction's version, which is lower if a write had to exceed its record's version.
    base_version: Version,
    /// The hash of the ops, tables and keys.
    shape: i64,
    /// In microseconds since 1970.
    made_at: u64,
}

impl FirstUse {
    fn to_fields(&self, next_generation: i64) -> Fields {
        let fields = fields! {
            "origin": &*self.identity.origin,
            "log_key": self.identity.log_key.0.cast_signed(),
            "version": self.version.0.cast_signed(),
            "base_version": self.base_version.0.cast_signed(),
            "shape": self.shape,
            "made_at": self.made_at.cast_signed(),
        };
        let generation = (next_generation > 0).then(|| (NEXT_GENERATION, next_generation.into()));
        fields.as_ref().iter().chain(generation).collect()
    }

    fn from_record(record: &Record) -> Option<Self> {
        let get_number = |name| Some(record.field(name)?.as_int()?.cast_unsigned());
        let origin = (*record.field("origin")?.as_str()?).into();
        Some(Self {
            identity: Identity { origin, log_key: LogKey(get_number("log_key")?) },
            version: Version(get_number("version")?),
            base_version: Version(get_number("base_version").or(get_number("version"))?),
            shape: get_number("shape")?.cast_signed(),
            made_at: get_number("made_at")?,
        })
    }
}

fn compute_shape_hash(transaction: &Transaction) -> i64 {
    let mut bytes = Vec::new();
    for write in transaction.writes() {
        codec::append(&mut bytes, &(write.op.name(), write.table, write.key));
    }
    xxhash_rust::xxh3::xxh3_64(&bytes).cast_signed()
}

fn has_add_or_merge(transaction: &Transaction) -> bool {
    transaction.writes().any(|write| match write.op {
        Op::Patch(patch) => {
            patch.iter().any(|(_, edit)| matches!(edit, Edit::Add(_) | Edit::Merge(..)))
        }
        _ => false,
    })
}

fn get_next_generation(record: &Record) -> i64 {
    record.field(NEXT_GENERATION).and_then(|value| value.as_int()).unwrap_or(0)
}

/// A header value cannot contain a line feed, so the result is no other client's key.
fn build_token_key(key: &[u8], generation: i64) -> Vec<u8> {
    if generation == 0 { key.to_vec() } else { [key, b"\n", &generation.to_be_bytes()].concat() }
}

pub async fn write_once(app: &App, key: Vec<u8>, request: WriteRequest) -> Result<WriteResult> {
    let shape = compute_shape_hash(&request.transaction);
    let made_at = app.mesh.store().now().0;
    let lifetime = app.idempotency_lifetime;
    let needs_generation =
        app.mesh.store().versions() == Versions::Sequence && has_add_or_merge(&request.transaction);
    let written = app.mesh.write(move |draft| {
        let record = draft.get(TABLE, &key)?;
        if let (Some(first), Some(fields)) = (FirstUse::from_record(&record), record.fields()) {
            let key_write = Transaction::new("", 0).put(TABLE, &key, fields);
            return Ok((first, Some((request, key_write))));
        }
        let base_version = draft.version();
        let generation = get_next_generation(&record);
        draft.deduplicate(&build_token_key(&key, generation), lifetime);
        request.add_to(draft)?;
        let first = FirstUse {
            identity: draft.identity(),
            version: draft.version(),
            base_version,
            shape,
            made_at,
        };
        let next_generation = generation.saturating_add(needs_generation.into());
        draft.put(TABLE, &key, first.to_fields(next_generation))?;
        Ok((first, None))
    });
    let (committed, quorum) = written.await?;
    match committed.value {
        (first, None) => {
            WriteResult::new(committed.identity, committed.commit.as_ref(), first.version, quorum)
        }
        (first, Some(_)) if first.shape != shape => Err(build_reuse_error()),
        (first, Some((request, key_write))) => {
            let retry = run_blocking(move || Ok(request.into_transaction()?)).await?;
            replay_result(app, first, key_write.writes().fold(retry, Transaction::write)).await
        }
    }
}

/// Returns the original result. `retry` is compared with the logged transaction of `first`.
async fn replay_result(app: &App, first: FirstUse, retry: Transaction) -> Result<WriteResult> {
    let FirstUse { identity, version, base_version, .. } = first;
    let claim = app.mesh.writer().claim_writes(identity.clone(), retry.writes())?;
    let original = Transaction::new(&identity.origin, identity.log_key).version(base_version);
    let differs =
        move |store: &Store| Ok(store.conflicts_with_log(retry.under(&original.header()))?);
    if app.with_store(differs).await? {
        return Err(build_reuse_error());
    }
    let quorum = app.mesh.await_quorum(claim).await?;
    Ok(WriteResult { quorum, identity, version, replayed: true, no_record_writes: None })
}

fn build_reuse_error() -> ApiError {
    let message = "this Idempotency-Key was used for a different request";
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "idempotency_key_reused", message)
}

pub async fn run_expiry_loop(app: &App) {
    app.mesh.ready().await;
    loop {
        if app.mesh.check_writable().is_ok()
            && let Err(ApiError { error, .. }) = expire_keys(app).await
        {
            tracing::warn!(error, "expiring idempotency keys failed; the next sweep retries");
        }
        let interval = app.idempotency_lifetime / SWEEPS_PER_LIFETIME;
        tokio::time::sleep(interval.max(MIN_SWEEP_INTERVAL)).await;
    }
}

async fn expire_keys(app: &App) -> Result<()> {
    let mut after = Bound::Unbounded;
    loop {
        let read = move |store: &Store| {
            let scan = store.view().scan(TABLE).range((after.clone(), Bound::Unbounded));
            scan.take(SWEEP_BATCH_SIZE).collect()
        };
        let mut records: Vec<Record> = app.read(read).await?;
        let Some(last) = records.last() else { return Ok(()) };
        after = Bound::Excluded(last.key().to_vec());
        records.retain(|record| has_expired(app, record));
        if !records.is_empty() {
            app.mesh.write(move |draft| expire_unchanged(records, draft)).await?;
        }
    }
}

/// A member expires its own records after one lifetime, by the clock that set `made_at`. It expires
/// those of other members after two, in case they are down.
fn has_expired(app: &App, record: &Record) -> bool {
    let store = app.mesh.store();
    let Some(first) = FirstUse::from_record(record) else {
        return get_next_generation(record) == 0;
    };
    let lifetime_count =
        if get_origin_node(&first.identity.origin) == store.node() { 1 } else { 2 };
    let retention_micros = (app.idempotency_lifetime * lifetime_count).as_micros() as u64;
    let cutoff_micros = store.now().0.saturating_sub(retention_micros);
    // The write's version, from which its tokens' lifetime counts, can be ahead of the clock.
    let cutoff_version = store.versions().version_at(applyonce::Time(cutoff_micros));
    first.made_at < cutoff_micros && cutoff_version.is_none_or(|version| first.version < version)
}

fn expire_unchanged(records: Vec<Record>, draft: &mut applyonce::Draft) -> applyonce::Result<()> {
    for record in records {
        match draft.require_unchanged(TABLE, record.key(), record.revision()) {
            Ok(()) if get_next_generation(&record) == 0 => draft.delete(TABLE, record.key())?,
            Ok(()) => {
                // A put could overwrite a higher generation from a concurrent reuse elsewhere.
                let fields = record.fields().into_iter().flat_map(|fields| fields.iter());
                let expired = fields.filter(|(name, _)| *name != NEXT_GENERATION);
                let patch: Patch = expired.map(|(name, _)| (name, Edit::Unset)).collect();
                draft.patch(TABLE, record.key(), patch)?;
            }
            Err(applyonce::Error::Changed) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
