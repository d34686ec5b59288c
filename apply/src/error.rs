//! The crate's error type.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use applyonce_audit::key::KeyError;
use applyonce_audit::{Identity, Invalid, LogKey, Position, RowError, Version, log};

use crate::model::{ChangePosition, Versions};

/// The result type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error that the host defines.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An error that the host's code returned. It dereferences to that error, which is also the
/// `source()` of the [`Error`] that holds it.
// If it implemented `std::error::Error` itself, `source()` would give this wrapper instead.
#[derive(Clone, Debug)]
pub struct HostError(Arc<dyn std::error::Error + Send + Sync>);

impl From<BoxError> for HostError {
    fn from(error: BoxError) -> Self {
        Self(error.into())
    }
}

impl std::ops::Deref for HostError {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Display for HostError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Lets `?` on an error of the host's abort any write closure. The call then fails with
/// [`Error::Aborted`], and [`Error::downcast_ref`] returns the host's error.
///
/// ```
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// #[derive(Debug, PartialEq, thiserror::Error)]
/// #[error("sold out")]
/// struct SoldOut;
///
/// impl applyonce::AbortError for SoldOut {}
///
/// let result = store.write(|tx| {
///     tx.get("stock", "kettle")?.field("left").ok_or(SoldOut)?;
///     tx.add("stock", "kettle", "left", -1)
/// });
/// assert_eq!(result.unwrap_err().downcast_ref(), Some(&SoldOut));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait AbortError: std::error::Error + Send + Sync + 'static {}

impl<E: AbortError> From<E> for Error {
    fn from(cause: E) -> Self {
        Self::abort(cause)
    }
}

/// Why a call failed. Unless the outcome is [unknown](Self::OutcomeUnknown), a transaction that
/// fails changes no row and gets no receipt. No message of the library contains a payload.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input is malformed or exceeds a limit.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// A value does not convert to a record's fields, or the fields to the requested type.
    #[error(transparent)]
    Row(#[from] RowError),
    /// A record's key is not the encoding of the requested type.
    #[error(transparent)]
    Key(#[from] KeyError),
    /// [`Draft::set_identity`](crate::Draft::set_identity) was called in an ordered source.
    #[error("the transaction of an ordered source has the identity that `submit_with` was given")]
    IdentityFixed,
    /// The transaction contradicts one in the log. Its origin has reused a log key.
    #[error("identity conflict: {identity} {conflict}")]
    IdentityConflict {
        /// The rejected transaction.
        identity: Identity,
        /// How it contradicts the log.
        conflict: Conflict,
    },
    /// A version is more than 24 hours ahead of this node's clock.
    #[error(
        "version {version} is past the limit of 24 hours ahead of this node's clock ({now}, in {} \
         since 1970); if versions have another unit, set the store's version unit \
         (`Builder::versions`, or `--version-unit`)",
        unit.name()
    )]
    VersionAhead {
        /// The write's version.
        version: Version,
        /// The clock's reading, as a version.
        now: Version,
        /// The store's version unit.
        unit: Versions,
    },
    /// A local add, max or min is on a field that holds something other than a number or null.
    #[error(
        "cannot apply an add, max or min to field {field:?} of a record in table {table:?}: it is \
         not a number"
    )]
    NotANumber {
        /// The record's table.
        table: Box<str>,
        /// The field.
        field: Box<str>,
    },
    /// The table's merge function refused an operand of a local write.
    #[error(
        "the merge function of table {table:?} refused the operand for field {field:?}: {cause}"
    )]
    MergeRefused {
        /// The record's table.
        table: Box<str>,
        /// The field.
        field: Box<str>,
        /// The error that the function returned.
        #[source]
        cause: HostError,
    },
    /// A write has a `merge` edit, and its table has no merge function.
    #[error("table {0:?} has no merge function; set one in its table options")]
    NoMergeFunction(Box<str>),
    /// A table has a merge function that this program does not provide. The program can only read
    /// the store, and after a crash may be unable to recover it.
    #[error(
        "this program lacks merge function {function:?} of table {table:?}, which writes and \
         recovery need; use the program that provides it"
    )]
    MissingMergeFunction {
        /// The table.
        table: Box<str>,
        /// The function's name.
        function: Box<str>,
    },
    /// A peer or a snapshot has other options for a table, so the two would not converge.
    #[error("the options of table {table:?} differ: here {local}; on the other store {other}")]
    TableMismatch {
        /// The table.
        table: Box<str>,
        /// This store's options.
        local: Box<str>,
        /// The other store's options.
        other: Box<str>,
    },
    /// New options for a table would change the meaning of writes that it already holds.
    #[error(
        "table {table:?} has records, so its options ({remembered}) cannot change to ({given}); \
         truncate it first, or use a new table"
    )]
    TableNotEmpty {
        /// The table.
        table: Box<str>,
        /// The stored options.
        remembered: Box<str>,
        /// The options that the caller passed.
        given: Box<str>,
    },
    /// Dropping a body could remove the last copy of a write.
    #[error(
        "cannot drop the body of a record in table {table:?}: it may be the last copy. Relocate the \
         record and release it once a resident has confirmed, or declare the table a cache"
    )]
    LastCopy {
        /// The record's table.
        table: Box<str>,
    },
    /// A body from another node does not decode.
    #[error("the body that another node sent is malformed")]
    BadBody,
    /// A write has an expiry, and the store's versions are a sequence.
    #[error(
        "expires_at needs versions that are times, and this store's version unit is a sequence"
    )]
    ExpiryWithoutClock,
    /// Code that a commit or a maintenance job called, such as a host's engine, panicked. The
    /// commit was rolled back; the job will be retried.
    #[error("the operation was rolled back, because code that it called panicked")]
    Panicked,
    /// An unseen transaction has a write at or below the horizon.
    #[error(
        "version {version} is at or below the horizon, {horizon}, where no write can be ordered"
    )]
    BelowHorizon {
        /// The write's version.
        version: Version,
        /// The store's horizon.
        horizon: Version,
    },
    /// A store and a snapshot cannot be merged: one has writes that the other lacks, at or below
    /// the other's horizon.
    #[error(
        "store and snapshot cannot be merged: only one has these transactions, which are at or below \
         the other's horizon ({horizon}): {}. Nothing has changed; replacing would drop all that the snapshot lacks",
        transactions.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    )]
    UnsharedBelowHorizon {
        /// The identities of up to 100 such transactions.
        transactions: Vec<Identity>,
        /// The higher of the two horizons.
        horizon: Version,
    },
    /// An install has removed a transaction that an ordered source had applied, so continuing would
    /// skip it.
    #[error("the store no longer holds {0}; resume the source after its watermark")]
    SourceAhead(Box<Identity>),
    /// A snapshot, backup or list of markers is damaged, or is of the wrong kind.
    #[error("the snapshot, backup or marker list cannot be used: {0}")]
    BadStream(&'static str),
    /// An import was given a patch, publish or truncate, which describes a change and not a state.
    #[error("a {0} cannot be imported; import the record as it now is")]
    NotImportable(&'static str),
    /// A purge or compaction stopped before it filled the disk.
    #[error(
        "a purge or compaction needs room for a second copy of the live records, and only \
         {free_bytes} bytes were free in the store's file system; nothing is lost, and forgets \
         stay pending"
    )]
    NoRoomToPurge {
        /// The free space of the file system when it stopped.
        free_bytes: u64,
    },
    /// An install was cancelled because it was still reading its input when a purge's timeout
    /// expired.
    #[error(
        "the install was cancelled by an overdue purge: reading its input exceeded the purge delay; \
         nothing has changed. Retry, or raise Builder::purge_delay"
    )]
    InstallGaveWay,
    /// The sync failed, so the commit may or may not have happened. Applying the same transaction
    /// again is safe; for a local write, look for the identity in the receipts.
    #[error("the outcome{} is unknown: {cause}", identity.as_ref().map(|identity| format!(" of {identity}")).unwrap_or_default())]
    OutcomeUnknown {
        /// The transaction, if the commit had one.
        identity: Option<Box<Identity>>,
        /// Why the sync failed.
        #[source]
        cause: log::Error,
    },
    /// A hook failed or panicked. This is how a hook vetoes a local write.
    #[error("hook {hook:?} refused the change: {cause}")]
    Hook {
        /// The hook's name.
        hook: Box<str>,
        /// The error that the hook returned.
        #[source]
        cause: HostError,
        /// Whether it rejected a local write. Otherwise the call can be retried.
        is_veto: bool,
    },
    /// The store keeps rows for a hook that this program lacks, or has in an older version.
    #[error(
        "this program can read the store but not write to it, as it lacks hook {hook:?} version {version}"
    )]
    MissingHook {
        /// The hook's name.
        hook: Box<str>,
        /// The version that the store has rows for.
        version: u32,
    },
    /// The store has no hook with this name, or its backfill has not finished.
    #[error("the store has no hook called {0:?}, or its backfill has not finished")]
    UnknownHook(Box<str>),
    /// The store has no index with this name.
    #[error("the store has no index called {0:?}")]
    UnknownIndex(Box<str>),
    /// The index with this name cannot be read until its build has finished.
    #[error("index {0:?} is still being built; retry once it is ready")]
    IndexNotReady(Box<str>),
    /// An index's definition, or a scan of it, is invalid.
    #[error("index {index:?}: {reason}")]
    InvalidIndex {
        /// The index's name.
        index: Box<str>,
        /// What is wrong.
        reason: Box<str>,
    },
    /// A local transaction would have ended with a new duplicate in a unique index.
    #[error("unique index {index:?}: another record of table {table:?} has the same values")]
    UniqueViolation {
        /// The index's name.
        index: Box<str>,
        /// Its table.
        table: Box<str>,
    },
    /// A conditional write found that the record had changed.
    #[error("the record has changed since it was read")]
    Changed,
    /// The host's write closure aborted the transaction.
    #[error("the write was aborted: {0}")]
    Aborted(#[source] HostError),
    /// A local write to a fenced shard had no [permit](crate::Draft::permit).
    #[error(
        "shard {shard:?} is fenced: it takes writes only under its current lease, on its host{}",
        host.as_ref().map(|host| format!(", {host:?}")).unwrap_or_default()
    )]
    Fenced {
        /// The shard.
        shard: Box<str>,
        /// The node that hosts the shard, if that is fixed.
        host: Option<Box<str>>,
    },
    /// The store was opened as a follower.
    #[error("this store is a follower and takes no local writes")]
    Follower,
    /// A hook or write closure called a method that takes its own store's commit lock, which would
    /// deadlock.
    #[error("a hook or write closure cannot call a method that takes its store's commit lock")]
    Reentered,
    /// The log does not hold the requested entries: they were pruned or never logged, or the
    /// position is from before a restore or install, or beyond the end.
    #[error(
        "the log does not hold the requested entries (it is complete from position {first}); a snapshot is needed"
    )]
    NeedsSnapshot {
        /// The first position from which the log holds every change.
        first: Position,
    },
    /// A change feed cannot continue from a position, so its reader must start over with
    /// [`subscribe_with_view`](crate::changes::ChangeQuery::subscribe_with_view).
    #[error(
        "the change feed cannot continue from position {position}: {reason}; copy the records again"
    )]
    ChangesUnavailable {
        /// The rejected position.
        position: ChangePosition,
        /// Why it was rejected.
        reason: &'static str,
    },
    /// A change feed selects this table, which has no change capture; or no table has it.
    #[error(
        "{} change capture; enable it with `TableOptions::capture_changes`, or `capture_changes` in \
         node.toml or the `table` command",
        .0.as_ref().map_or("no table has".into(), |table| format!("table {table:?} has no"))
    )]
    NotCaptured(Option<Box<str>>),
    /// Another process, or another handle in this one, has the store open.
    #[error("the store {} is in use by another process or handle", .0.display())]
    InUse(Box<Path>),
    /// The store is write-protected or belongs to another user, so it was opened for reading only.
    #[error("the store {} is read-only: {reason}", path.display())]
    ReadOnly {
        /// The store's directory.
        path: Box<Path>,
        /// The cause, and its remedy.
        reason: Box<str>,
    },
    /// The directory is missing, or holds something else.
    #[error("{} is not an applyonce store: {reason}", path.display())]
    NotAStore {
        /// The directory.
        path: Box<Path>,
        /// Why it is not a store.
        reason: &'static str,
    },
    /// The target directory of a restore already holds a store.
    #[error("{} already holds a store; restore into a new directory", .0.display())]
    AlreadyAStore(Box<Path>),
    /// A store or stream has the format of a later release. It has not been modified.
    #[error("format {0} is not supported by this release; upgrade")]
    Format(u64),
    /// The store was created with another engine or node name, or a source for another origin.
    #[error("the store's {what} is {remembered:?}, not {given:?}")]
    Mismatch {
        /// The setting that differs.
        what: &'static str,
        /// The stored value.
        remembered: Box<str>,
        /// The value that the caller passed.
        given: Box<str>,
    },
    /// The store's engine is not part of this build.
    #[error("this build lacks the engine {0:?}; enable its Cargo feature, or pass its driver")]
    MissingEngine(Box<str>),
    /// A stored row does not decode.
    #[error("damaged {0}: the stored row fails to decode or validate; restore a backup")]
    DamagedRow(&'static str),
    /// The stored row of a record does not decode.
    #[error("damaged record in table {table:?}: the stored row fails to decode; restore a backup")]
    DamagedRecord {
        /// The record's table.
        table: Box<str>,
    },
    /// The file of a large value does not have the size and checksum that were stored for it.
    #[error(
        "the large value in {} fails its checksum; restore a backup, or write the field again",
        .0.display()
    )]
    DamagedValue(Box<Path>),
    /// The file of a large value does not exist.
    #[error(
        "the large value in {} has been erased or collected since its record was read, or is lost; \
         read the record again, and restore a backup if this repeats",
        .0.display()
    )]
    ValueUnavailable(Box<Path>),
    /// The store has been closed.
    #[error("the store is closed")]
    Closed,
    /// The log failed.
    #[error(transparent)]
    Log(log::Error),
    /// The engine failed, or a view has expired.
    #[error(transparent)]
    Engine(#[from] applyonce_engine::Error),
    /// I/O on another file, or on a caller's stream, failed.
    #[error("input or output failed: {0}")]
    Io(#[source] Arc<io::Error>),
}

/// How a transaction contradicts the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Conflict {
    /// The identity is known, with other writes.
    #[error("is already logged with other writes")]
    OtherWrites,
    /// The `prev` of this logged transaction says that the log key is unused.
    #[error("is ruled out by the prev of log key {0}")]
    RuledOutBy(LogKey),
    /// Its `prev` says that this log key, which is logged, is unused.
    #[error("has a prev that rules out log key {0}, which is logged")]
    RulesOut(LogKey),
    /// Its randomized log keys partly overlap the receipts, so its origin has forked. An install
    /// in `Merge` mode joins the branches.
    #[error("is on another branch of its origin, whose machine was rolled back")]
    OtherBranch,
}

impl Error {
    /// The error with which a write closure aborts its transaction.
    pub fn abort(cause: impl Into<BoxError>) -> Self {
        Self::Aborted(HostError::from(cause.into()))
    }

    /// The host's error that aborted the write or failed a hook, if its type is `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        match self {
            Self::Aborted(cause) | Self::Hook { cause, .. } => cause.downcast_ref(),
            _ => None,
        }
    }

    /// Whether the same call can succeed later, with no change to the input or the program.
    pub fn is_retryable(&self) -> bool {
        use applyonce_engine::Error as Engine;
        matches!(
            self,
            Self::VersionAhead { .. }
                | Self::OutcomeUnknown { .. }
                | Self::Hook { is_veto: false, .. }
                | Self::IndexNotReady(_)
                | Self::InUse(_)
                | Self::NoRoomToPurge { .. }
                | Self::InstallGaveWay
                | Self::Log(log::Error::Io(_))
                | Self::Engine(Engine::Io(_) | Engine::ViewExpired)
                | Self::Io(_)
        )
    }

    pub(crate) fn outcome_unknown(identity: Option<Identity>, cause: log::Error) -> Self {
        Self::OutcomeUnknown { identity: identity.map(Box::new), cause }
    }
}

impl From<log::Error> for Error {
    fn from(cause: log::Error) -> Self {
        match cause {
            log::Error::Pruned { first, .. } => Self::NeedsSnapshot { first },
            log::Error::Closed => Self::Closed,
            other => Self::Log(other),
        }
    }
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Io(Arc::new(cause))
    }
}
