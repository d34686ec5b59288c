//! Configuring a store, and opening, restoring or repairing it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs};

use applyonce_audit::fs::{Disk, FileSystem};
use applyonce_audit::{Invalid, Limits};
use applyonce_engine::{Driver, WriteBuffer};

use super::Store;
use crate::commit::Committer;
use crate::error::{BoxError, Error, Result};
use crate::hook::{Change, Hook, HookCatalog, HookRows};
use crate::index::Index;
use crate::inner::StoreInner;
use crate::integrity::Repair;
use crate::model::{Clock, Durability, MIN_LARGE_VALUE_BYTES, Settings, Versions};
use crate::snapshot::{Kind, Markers, StreamReader, restore_files};
use crate::storage::{LockedDirectory, Manifest, Meta, Retention, StoreDirectory};
use crate::table::{MergeFunctions, TableOptions};

/// The configuration of a store to open. The defaults are safe, and suit most hosts.
///
/// ```
/// # use applyonce::{Store, fields};
/// # let directory = tempfile::tempdir()?;
/// let store = Store::builder(&directory)
///     .node("a")
///     .hook("admins", 1, |change, rows| match change.new.field("admin") {
///         Some(_) => Ok(rows.put(change.new.key(), [])?),
///         None => Ok(rows.delete(change.new.key())?),
///     })
///     .open()?;
///
/// store.write(|tx| tx.put("users", "ada", fields! { "admin": 1 }))?;
/// assert!(store.view().hook_row("admins", "ada")?.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Builder {
    path: PathBuf,
    node: Option<String>,
    driver: Option<Arc<dyn Driver>>,
    fs: Arc<dyn FileSystem>,
    hooks: Vec<Hook>,
    retired_hooks: Vec<Box<str>>,
    indexes: Vec<Index>,
    tables: BTreeMap<Box<str>, TableOptions>,
    retention: Option<Retention>,
    settings: Settings,
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Builder")
            .field("path", &self.path)
            .field("node", &self.node)
            .finish_non_exhaustive()
    }
}
impl Builder {
    fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            node: None,
            driver: None,
            fs: Arc::new(Disk),
            hooks: Vec::new(),
            retired_hooks: Vec::new(),
            indexes: Vec::new(),
            tables: BTreeMap::new(),
            retention: None,
            settings: Settings::default(),
        }
    }

    /// This node's name, which residencies refer to; `local` by default. The store remembers it,
    /// and rejects another.
    pub fn node(mut self, name: &str) -> Self {
        self.node = Some(name.into());
        self
    }

    /// The engine and its tuning; LMDB by default. The store remembers which engine, and rejects
    /// another.
    pub fn engine(mut self, driver: impl Driver) -> Self {
        self.driver = Some(Arc::new(driver));
        self
    }

    /// Runs `hook` inside every commit that visibly changes or forgets a record.
    ///
    /// A new name or a higher `version` makes [`open`](Self::open) clear the hook's rows and call
    /// it for each existing record. From then on, a program that lacks it can read but not write.
    pub fn hook(
        self,
        name: &str,
        version: u32,
        hook: impl Fn(&Change, &mut HookRows) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        self.add_hook(Hook::new(name, version, hook))
    }

    /// As [`hook`](Self::hook), for a [`Hook`], which can be limited to tables.
    pub fn add_hook(mut self, hook: Hook) -> Self {
        self.hooks.push(hook);
        self
    }

    /// Makes [`open`](Self::open) call [`Store::create_index`], which waits for the build.
    pub fn index(mut self, index: Index) -> Self {
        self.indexes.push(index);
        self
    }

    /// Removes a hook and its rows from the store, if they are there.
    pub fn retire_hook(mut self, name: &str) -> Self {
        self.retired_hooks.push(name.into());
        self
    }

    /// The options of the table `name`, which replace those that the store remembers for it. A
    /// program that lacks a table's merge function can read but not write.
    pub fn table(mut self, name: &str, options: TableOptions) -> Self {
        self.tables.insert(name.into(), options);
        self
    }

    /// Rejects local writes.
    pub fn follower(mut self) -> Self {
        self.settings.is_follower = true;
        self
    }

    /// When blocking commits return; once synced by default.
    pub fn durability(mut self, durability: Durability) -> Self {
        self.settings.durability = durability;
        self
    }

    /// The unit of versions. The store remembers it, and rejects another.
    ///
    /// If none is ever named, the unit is microseconds. But while the store has replicated
    /// transactions and all their versions are below 10^15, local writes take the next number.
    pub fn versions(mut self, versions: Versions) -> Self {
        self.settings.versions = Some(versions);
        self
    }

    /// As [`versions`](Self::versions), but only for a store that has no unit and no write yet.
    pub fn default_versions(mut self, versions: Versions) -> Self {
        self.settings.default_versions = Some(versions);
        self
    }

    /// The largest value and transaction. Give every replica the same.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// The write buffer's memory; 128 MiB by default, and at most 2 GiB is used. More means fewer
    /// checkpoints and a longer recovery. A single larger commit is still held whole.
    pub fn buffer_bytes(mut self, bytes: usize) -> Self {
        self.settings.buffer_bytes = bytes.max(1);
        self
    }

    /// The size at which a log segment is full; 32 MiB by default, and at most 1 GiB.
    pub fn segment_bytes(mut self, bytes: u64) -> Self {
        self.settings.segment_bytes = bytes.clamp(1, 1 << 30);
        self
    }

    /// The size from which a value is written to a file of its own, and not to the log and the
    /// record's row; 256 KiB by default, and at least 2 KiB. It can differ between opens and between
    /// replicas.
    pub fn large_value_bytes(mut self, bytes: usize) -> Self {
        self.settings.large_value_bytes = bytes.max(MIN_LARGE_VALUE_BYTES);
        self
    }

    /// How much log is kept. The store remembers it, so that no tool prunes more than the host
    /// would.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = Some(retention);
        self
    }

    /// How long a forget waits for others to share its purge; 10 minutes by default. The purge
    /// starts by itself once that has passed, or as soon after as the store is open. A purge also
    /// waits this long for each running backup, snapshot or install.
    pub fn purge_delay(mut self, delay: Duration) -> Self {
        self.settings.purge_delay = delay;
        self
    }

    /// How long a view stays readable once a checkpoint has outdated it; 10 minutes by default. The
    /// oldest also expire while outdated views hold more than 256 MiB, or a larger write buffer.
    /// No view expires by age while a backup or snapshot is making progress.
    pub fn view_lifetime(mut self, lifetime: Duration) -> Self {
        self.settings.view_lifetime = lifetime;
        self
    }

    /// Starts no maintenance thread: nothing is pruned, collected, purged or expired except by
    /// [`Store::maintain`].
    pub fn manual_maintenance(mut self) -> Self {
        self.settings.has_maintenance_thread = false;
        self
    }

    /// Replaces the system's clock.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.settings.clock = Arc::new(clock);
        self
    }

    /// Replaces the system's random source for the suffix of each new local origin and for
    /// randomized log keys, so that a simulation is deterministic. If `next` gives a node the same
    /// number twice, identities are reused.
    pub fn origin_suffixes(mut self, next: impl Fn() -> u64 + Send + Sync + 'static) -> Self {
        self.settings.origin_suffixes = Some(Arc::new(next));
        self
    }

    /// Replaces the file system of the log, the large values and the manifest, for fault injection.
    pub fn file_system(mut self, fs: impl FileSystem) -> Self {
        self.fs = Arc::new(fs);
        self
    }

    /// Opens the store, creating it if the directory is missing or empty, and recovers from a
    /// crash.
    ///
    /// A store that is write-protected, or belongs to another user, is opened for reading only: no
    /// file changes, and writes fail with [`Error::ReadOnly`].
    ///
    /// # Errors
    ///
    /// [`Error::InUse`]; [`Error::NotAStore`]; [`Error::Format`]; [`Error::Mismatch`] if the
    /// engine, node name or version unit differs from the stored one; [`Error::MissingEngine`];
    /// [`Error::Invalid`] for a bad node or hook name; [`Error::Hook`] if a backfill fails; as
    /// [`Store::create_index`]; or a storage error.
    pub fn open(self) -> Result<Store> {
        self.open_store(true)
    }

    /// As [`open`](Self::open), but creates nothing.
    ///
    /// # Errors
    ///
    /// As [`open`](Self::open), and [`Error::NotAStore`] if the directory is missing or empty.
    pub fn open_existing(self) -> Result<Store> {
        self.open_store(false)
    }

    /// Creates the store from a [`backup`](Store::backup) and opens it. The directory must be
    /// missing or empty. The node's name is the backup's; so is the engine, unless another is
    /// given.
    ///
    /// Payloads that `markers` cover are never written. If the backup lacks any of those forgets,
    /// indexes are rebuilt, and so are hook rows when the store is opened with the hooks.
    ///
    /// The log is [renumbered](Store::rebase_positions): saved cursors resume where they were, and
    /// positions from before the restore get `NeedsSnapshot`.
    ///
    /// # Errors
    ///
    /// [`Error::BadStream`], [`Error::AlreadyAStore`], or as [`open`](Self::open).
    pub fn restore(self, backup: impl Read, markers: Markers) -> Result<Store> {
        let _span = tracing::info_span!("restore").entered();
        let (mut stream, header) = StreamReader::new(backup)?;
        if header.kind != Kind::Backup {
            return Err(Error::BadStream(
                "it is a snapshot or a list of markers, and not a backup",
            ));
        }
        Limits::check_name("node name", &header.node)?;
        check_stored_name("node", &header.node, self.node.as_deref())?;
        let driver = self.select_driver(&header.engine)?;
        let locked = LockedDirectory::new(Arc::clone(&self.fs), &self.path, true)?;
        if locked.read_manifest()?.is_some() {
            return Err(Error::AlreadyAStore(self.path.into()));
        }

        // The manifest is saved last, so an interrupted restore leaves nothing that opens.
        let manifest = Manifest::new(driver.name(), &header.node).with_engine_number(1);
        let program = (&self.settings, &self.get_merge_functions(&locked));
        let restored = restore_files(program, &locked, &*driver, &mut stream, &header, markers);
        if let Err(error) = restored {
            // Report the original error. If the cleanup fails, `open` rejects the directory.
            let _ = fs::remove_dir_all(locked.engine_path(1));
            let _ = fs::remove_dir_all(locked.log_path());
            let _ = fs::remove_dir_all(locked.values.get_directory());
            return Err(error);
        }
        locked.save(&manifest)?;
        drop(locked);
        self.open_existing()
    }

    /// Reads the whole log of a closed store, and computes what a repair would drop. It changes no
    /// log file and no row. `progress` is called with the number of entries read so far.
    ///
    /// # Errors
    ///
    /// As [`open_existing`](Self::open_existing), except for damage to the log.
    pub fn plan_repair(self, progress: impl FnMut(u64)) -> Result<Repair> {
        let _span = tracing::info_span!("plan_repair").entered();
        let directory = self.open_directory(false)?;
        Repair::new(directory, progress)
    }

    fn open_store(mut self, may_create: bool) -> Result<Store> {
        self.check_names()?;
        let indexes = std::mem::take(&mut self.indexes);
        indexes.iter().try_for_each(Index::validate)?;
        let store = self.open_and_recover(may_create)?;
        store.finish_index_rebuilds()?;
        indexes.into_iter().try_for_each(|index| store.create_index(index))?;
        Ok(store)
    }

    fn open_and_recover(mut self, may_create: bool) -> Result<Store> {
        let directory = self.open_directory(may_create)?;
        self.settings.node = directory.manifest.lock().node.as_str().into();
        if directory.locked.is_read_only() {
            return self.open_read_only(directory);
        }
        directory.migrate()?;
        let (buffer, buffer_writer) =
            WriteBuffer::open(directory.open_engine()?, self.settings.buffer_bytes)?;
        let functions = self.get_merge_functions(&directory.locked);
        let mut committer = Committer::open(self.settings, functions, &directory, buffer_writer)?;
        committer.backfiller().install_hooks(self.hooks, self.retired_hooks)?;
        for (table, options) in &self.tables {
            committer.set_table_options(table, options)?;
        }
        committer.end_frame()?.wait()?;
        committer.resolve_version_unit()?;
        if let Some(retention) = self.retention
            && retention != Retention::load(committer.rows())?
        {
            committer.commit_rows(|journal| journal.save(&retention))?;
            committer.end_frame()?.wait()?;
        }
        committer.configure_capture()?;
        committer.end_frame()?.wait()?;
        // The manifest may have been renamed but not synced when the last process died.
        directory.locked.sync()?;
        directory.erase_unused_engines()?;
        committer.log().delete_pruned()?;
        let inner = StoreInner::new(committer, buffer, directory)?;
        // The original may have used the positions that follow the end of the copy's log.
        inner.directory.update_location(|| inner.rebase_positions(|_| Ok(())))?;
        Store::new(inner)
    }

    /// Replays the log in memory, and leaves all cleanup to the next writer.
    fn open_read_only(self, directory: StoreDirectory) -> Result<Store> {
        let (buffer, buffer_writer) = WriteBuffer::open_read_only(directory.open_engine()?)?;
        let functions = self.get_merge_functions(&directory.locked);
        let mut committer = Committer::open(self.settings, functions, &directory, buffer_writer)?;
        committer.resolve_version_unit()?;
        let catalog = HookCatalog::load(committer.rows())?;
        for hook @ Hook { name, version, .. } in &self.hooks {
            let stored_version = catalog.versions().get(name);
            if stored_version.is_some_and(|stored| stored <= version) && !catalog.matches(hook) {
                let reason = format!(
                    "the rows of hook {name:?} cannot be rebuilt for version {version}; open the \
                     store without that hook, or with write access"
                );
                let path = directory.locked.path.as_path().into();
                return Err(Error::ReadOnly { path, reason: reason.into() });
            }
        }
        Store::new(StoreInner::new(committer, buffer, directory)?)
    }

    fn get_merge_functions(&self, locked: &LockedDirectory) -> MergeFunctions {
        let mut functions = MergeFunctions::new(&locked.values);
        for (table, options) in &self.tables {
            functions.insert(table, options);
        }
        functions
    }

    fn check_names(&self) -> Result<(), Invalid> {
        if let Some(node) = &self.node {
            Limits::check_name("node name", node)?;
        }
        self.hooks.iter().try_for_each(Hook::validate)?;
        let mut names: Vec<_> =
            self.hooks.iter().map(|hook| &hook.name).chain(&self.retired_hooks).collect();
        names.iter().try_for_each(|name| Limits::check_name("hook name", name))?;
        names.sort();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Invalid::Repeated(pair[0].clone())),
            None => Ok(()),
        }
    }

    fn open_directory(&self, may_create: bool) -> Result<StoreDirectory> {
        let locked = LockedDirectory::new(Arc::clone(&self.fs), &self.path, may_create)?;
        let engine = self.driver.as_ref().map(|driver| driver.name());
        let node = self.node.as_deref();
        let manifest = match locked.read_manifest()? {
            Some(manifest) => manifest,
            None if may_create => {
                Manifest::new(engine.unwrap_or(DEFAULT_ENGINE), node.unwrap_or("local"))
            }
            None => return Err(locked.build_not_a_store_error("the directory is empty")),
        };
        check_stored_name("engine", &manifest.engine, engine)?;
        check_stored_name("node", &manifest.node, node)?;
        let driver = self.select_driver(&manifest.engine)?;
        StoreDirectory::new(locked, manifest, driver)
    }

    /// The driver that was given, or else the built-in one called `name`.
    fn select_driver(&self, name: &str) -> Result<Arc<dyn Driver>> {
        self.driver.clone().map_or_else(|| create_built_in_driver(name), Ok)
    }
}

const DEFAULT_ENGINE: &str =
    if cfg!(all(feature = "rocksdb", not(feature = "lmdb"))) { "rocksdb" } else { "lmdb" };

fn create_built_in_driver(name: &str) -> Result<Arc<dyn Driver>> {
    match name {
        #[cfg(feature = "lmdb")]
        "lmdb" => Ok(Arc::new(crate::Lmdb::default())),
        #[cfg(feature = "rocksdb")]
        "rocksdb" => Ok(Arc::new(crate::RocksDb::default())),
        other => Err(Error::MissingEngine(other.into())),
    }
}
fn check_stored_name(what: &'static str, remembered: &str, given: Option<&str>) -> Result<()> {
    match given.filter(|given| *given != remembered) {
        Some(given) => {
            Err(Error::Mismatch { what, remembered: remembered.into(), given: given.into() })
        }
        None => Ok(()),
    }
}

impl Store {
    /// Starts to configure the store in the directory `path`.
    pub fn builder(path: impl AsRef<Path>) -> Builder {
        Builder::new(path.as_ref())
    }
}
