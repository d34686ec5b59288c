//! The stores that this process has open, which its worker threads share.

use std::collections::BTreeMap;
use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use applyonce::Store;
use parking_lot::Mutex;

use crate::failure::{Failure, Result};
use crate::options::OpenOptions;

/// Each path has its own lock, so that a slow open or close delays no other store.
type Slot = Arc<Mutex<Option<OpenStore>>>;

static SLOTS: Mutex<BTreeMap<PathBuf, Slot>> = Mutex::new(BTreeMap::new());

struct OpenStore {
    store: Store,
    options: OpenOptions,
    reference_count: usize,
}

/// One counted reference to a shared store.
pub struct StoreReference {
    /// `None` once released. The lock is held while the store closes.
    slot: Mutex<Option<Slot>>,
}

impl StoreReference {
    /// Opens the store at `path`, unless this process has it open.
    pub fn acquire(path: &Path, options: OpenOptions) -> Result<(Self, Store)> {
        let slot = get_slot(resolve_path(path)?);
        let mut guard = slot.lock();
        let open = match &mut *guard {
            Some(open) => {
                options.check_matches(&open.options)?;
                open
            }
            vacant => vacant.insert(open_store(path, options)?),
        };
        open.reference_count += 1;
        let store = open.store.clone();
        drop(guard);
        Ok((Self { slot: Mutex::new(Some(slot)) }, store))
    }

    /// Closes the store if this is its last reference. A repeated call waits for the first.
    pub fn release(&self) -> Result<()> {
        let mut own_slot = self.slot.lock();
        let Some(slot) = own_slot.take() else { return Ok(()) };
        let mut guard = slot.lock();
        let last = guard.take_if(|open| {
            open.reference_count -= 1;
            open.reference_count == 0
        });
        last.map_or(Ok(()), |open| Ok(open.store.close()?))
    }

    pub fn is_released(&self) -> bool {
        self.slot.try_lock().is_some_and(|slot| slot.is_none())
    }
}

fn open_store(path: &Path, mut options: OpenOptions) -> Result<OpenStore> {
    let store = options.to_builder(path)?.open()?;
    if options.partial_replica == Some(true) {
        store.declare_partial_replica()?;
    }
    let is_partial_replica = store.view().is_partial_replica()?;
    if is_partial_replica && options.partial_replica == Some(false) {
        return Err(Failure::new("ERR_MISMATCH", "the store's partialReplica is true, not false"));
    }
    options.partial_replica = Some(is_partial_replica);
    options.node = Some(store.node().into());
    options.engine = Some(store.status()?.engine);
    options.version_unit = Some(store.versions().name().into());
    Ok(OpenStore { store, options, reference_count: 0 })
}

fn get_slot(path: PathBuf) -> Slot {
    let mut slots = SLOTS.lock();
    // A slot with no other owner has no reference, and so no store.
    slots.retain(|_, slot| Arc::strong_count(slot) > 1);
    Arc::clone(slots.entry(path).or_default())
}

/// The absolute form of `path` without symbolic links, even if it does not exist yet.
fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    let path = path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(resolved), _, _) => Ok(resolved),
        (Err(_), Some(parent), Some(name)) => Ok(resolve_path(parent)?.join(name)),
        // Opening the store reports the error.
        (Err(_), _, _) => Ok(path),
    }
}
