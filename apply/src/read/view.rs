//! A consistent view of a store's records and host rows.

use std::fmt;
use std::sync::Arc;

use applyonce_audit::{Position, Receipts, Version};
use applyonce_engine::{BufferView, Rows, Sequence};

use crate::error::{Error, Result};
use crate::hook::get_hook_row;
use crate::inner::StoreInner;
use crate::model::RecentReads;
use crate::record::{LocalNode, Record, Scan, ViewTime};
use crate::storage::{
    ExpiryWatermark, HookVersions, Horizon, Keyspace, Meta, PositionOffset, Progress, StoredTables,
    parse_expiry_key, read_marker, read_receipts,
};
use crate::table::Tables;

/// The store as of one durable commit. It never changes, never blocks a commit, and can be
/// cloned and sent to any thread. It expires if it is
/// [held too long](crate::Builder::view_lifetime), or when a purge or an install ends.
///
/// ```
/// # use applyonce::fields;
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// for day in ["01-30", "01-31", "02-01"] {
///     store.write(|tx| tx.put("days", day, fields! { "visits": 1 }))?;
/// }
/// let view = store.view();
/// store.write(|tx| tx.delete("days", "01-31"))?;
///
/// let last = view.scan("days").prefix("01-").reverse().next().ok_or("no day")??;
/// assert_eq!(last.key(), b"01-31");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct View {
    pub(crate) rows: BufferView,
    pub(crate) node: Arc<LocalNode>,
    recent_reads: Arc<RecentReads>,
    /// The node with which the digest is compared, if it is for one.
    pub(crate) compared_node: Option<Arc<str>>,
    /// Records whose expiry is at or below this version have expired.
    pub(crate) now: Version,
    /// For the start of a change feed: the expiry watermark, which can be within the next version.
    watermark: Option<Arc<[u8]>>,
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("View").field("node", &self.node.name).finish_non_exhaustive()
    }
}
impl View {
    /// A view of the latest durable commit.
    #[track_caller]
    pub(crate) fn new(inner: &StoreInner) -> Self {
        inner.sync_deferred();
        let durable = Sequence(inner.log.durable_mark());
        let rows = inner.buffer.create_tracked_view(durable, std::panic::Location::caller());
        Self {
            rows,
            node: Arc::clone(&inner.node),
            recent_reads: Arc::clone(&inner.recent_reads),
            compared_node: None,
            now: inner.get_expiry_version(),
            watermark: None,
        }
    }

    /// The same view, in which a record has expired only if the change feed has reported that.
    pub(crate) fn with_reported_expiries(self) -> Result<Self> {
        let ExpiryWatermark(watermark) = ExpiryWatermark::load(&self.rows)?;
        if watermark.is_empty() {
            return Ok(Self { now: Version(0), ..self });
        }
        let (version, _) = parse_expiry_key(&watermark)?;
        Ok(Self {
            now: Version(version.0.saturating_sub(1)),
            watermark: Some(watermark.into()),
            ..self
        })
    }

    fn get_expiry_bound(&self) -> ViewTime {
        ViewTime { now: self.now, watermark: self.watermark.clone() }
    }

    /// The version up to which records have expired in this view: the later of the clock, when the
    /// view was taken, and the horizon.
    pub fn expired_through(&self) -> Version {
        self.now
    }

    /// The same view, in which the records with an expiry up to `version` have expired too. The
    /// digests of two replicas are comparable if their views agree on that version.
    #[must_use]
    pub fn expire_through(&self, version: Version) -> Self {
        Self { now: self.now.max(version), ..self.clone() }
    }

    /// One record, in any [`State`](crate::State).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `table` or `key` exceeds the limits; if the view has expired; or on a
    /// storage error.
    pub fn get(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Record> {
        self.recent_reads.record_read(table, key.as_ref());
        Record::read(&self.rows, &self.node, table, key.as_ref(), &self.get_expiry_bound())
    }

    /// The records of `table` that [exist](Record::exists).
    pub fn scan(&self, table: &str) -> Scan<'static, Record> {
        Scan::records(
            self.rows.clone(),
            Arc::clone(&self.node),
            Some(table),
            self.get_expiry_bound(),
        )
    }

    /// Every record that exists, in byte order of table and then key.
    pub fn records(&self) -> impl Iterator<Item = Result<Record>> + Send + use<> {
        self.scan_all_tables()
    }

    /// The tables that have a record that [exists](Record::exists), in byte order. It reads each
    /// table only up to its first such record.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn list_tables(&self) -> Result<Vec<String>> {
        let mut tables: Vec<String> = Vec::new();
        loop {
            let mut scan = self.scan_all_tables();
            if let Some(previous) = tables.last() {
                scan = scan.after_table(previous);
            }
            let Some(record) = scan.take(1).next().transpose()? else { return Ok(tables) };
            tables.push(record.table().into());
        }
    }

    fn scan_all_tables(&self) -> Scan<'static, Record> {
        Scan::records(self.rows.clone(), Arc::clone(&self.node), None, self.get_expiry_bound())
    }

    /// One of the rows that `hook` keeps.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownHook`]; [`Error::Invalid`] if `key` is too long; if the view has expired; or
    /// on a storage error.
    pub fn hook_row(&self, hook: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let row = get_hook_row(&self.rows, hook, key.as_ref())?;
        self.check_hook(hook)?;
        Ok(row)
    }

    /// The rows that `hook` keeps.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownHook`]; if the view has expired; or on a storage error.
    pub fn hook_rows(&self, hook: &str) -> Result<Scan<'static, (Vec<u8>, Vec<u8>)>> {
        self.check_hook(hook)?;
        Ok(Scan::new_raw(self.rows.clone(), Keyspace::HookRows, hook))
    }

    /// The table options, without the program's merge functions.
    pub(crate) fn load_tables(&self) -> Result<Tables> {
        Ok(Tables::without_functions(&StoredTables::load(&self.rows)?))
    }

    fn check_hook(&self, hook: &str) -> Result<()> {
        let is_known = HookVersions::load(&self.rows)?.0.contains_key(hook);
        if is_known { Ok(()) } else { Err(Error::UnknownHook(hook.into())) }
    }

    /// The version of the key's forget marker, which outlasts later writes to the key.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn forgotten_at(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Version>> {
        let marker = read_marker(&self.rows, &Keyspace::Records.build_key(table, key.as_ref()))?;
        Ok(marker.map(|marker| marker.version))
    }

    /// A value that [`Draft::set_metadata`](crate::Draft::set_metadata) has set.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn metadata(&self, name: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.rows.get(&Keyspace::Metadata.build_key(name, &[]))?)
    }

    /// The identities of the transactions that the view reflects.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn receipts(&self) -> Result<Receipts> {
        read_receipts(&self.rows)
    }

    /// The highest version of any write that the view reflects.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn highest_version(&self) -> Result<Version> {
        Ok(Progress::load(&self.rows)?.highest_version)
    }

    /// The horizon.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn horizon(&self) -> Result<Horizon> {
        Horizon::load(&self.rows)
    }

    /// The last log position that the view reflects.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn position(&self) -> Result<Position> {
        Ok(PositionOffset::load(&self.rows)?.to_public(Progress::load(&self.rows)?.position))
    }

    /// The rows that [`set_node_state`](crate::Store::set_node_state) has set in the map `name`.
    pub fn node_state(&self, name: &str) -> Scan<'static, (Vec<u8>, Vec<u8>)> {
        Scan::new_raw(self.rows.clone(), Keyspace::NodeState, name)
    }
}
