//! A generation: one active memtable, the frozen memtable and an engine snapshot, read as one map.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::memtable::Memtable;
use super::overlay::Overlay;
use super::{Rows, Sequence};
use crate::{Direction, Error, KeyRange, Result, Snapshot, VisitRow};

pub(super) struct Generation {
    /// The sequence of the active memtable's first change.
    pub start: Sequence,
    /// `None` once expired, which releases the memtables and the snapshot even if views remain.
    layers: RwLock<Option<Layers>>,
    /// One entry per source location that took a tracked view. Each such view holds a reference.
    view_locations: Mutex<Vec<ViewLocation>>,
}

type ViewLocation = Arc<&'static Location<'static>>;

struct Layers {
    active: Arc<Memtable>,
    frozen: Option<Arc<Memtable>>,
    /// The frozen memtable after its checkpoint. It serves as a cache until its memory is reused.
    flushed: Option<Arc<Memtable>>,
    base: Arc<dyn Snapshot>,
}

impl Generation {
    pub fn new(
        start: Sequence,
        active: Arc<Memtable>,
        frozen: Option<Arc<Memtable>>,
        base: Arc<dyn Snapshot>,
    ) -> Arc<Self> {
        let layers = RwLock::new(Some(Layers { active, frozen, flushed: None, base }));
        Arc::new(Self { start, layers, view_locations: Mutex::default() })
    }

    /// Creates the next generation. The frozen memtable of this one must already be flushed.
    pub fn create_next(&self, start: Sequence, active: Arc<Memtable>) -> Result<Arc<Self>> {
        self.with_layers(|layers| {
            debug_assert!(layers.frozen.is_none());
            let frozen = Arc::clone(&layers.active);
            Ok(Self::new(start, active, Some(frozen), Arc::clone(&layers.base)))
        })
    }

    /// Replaces the frozen memtable and the old base with `base`, which contains the rows of both.
    pub fn mark_frozen_flushed(&self, base: Arc<dyn Snapshot>) {
        if let Some(layers) = self.layers.write().as_mut() {
            // An oversized memtable would keep a large commit in memory until the next freeze.
            layers.flushed = layers.frozen.take().filter(|frozen| !frozen.read().is_oversized());
            layers.base = base;
        }
    }

    pub fn release_flushed(&self) -> Option<Arc<Memtable>> {
        self.layers.write().as_mut()?.flushed.take()
    }

    /// Replaces the base with `base`, which differs only in rows that no view reads.
    pub fn replace_base(&self, base: Arc<dyn Snapshot>) {
        if let Some(layers) = self.layers.write().as_mut() {
            layers.flushed = None;
            layers.base = base;
        }
    }

    pub fn get_from_base(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.with_layers(|layers| layers.base.get(key))
    }

    /// Whether reopening the engine has expired the base.
    pub fn has_lost_base(&self) -> bool {
        matches!(self.get_from_base(&[0]), Err(Error::ViewExpired))
    }

    /// The source locations that took the tracked views that still exist.
    pub fn list_view_locations(&self) -> Vec<&'static Location<'static>> {
        self.view_locations
            .lock()
            .iter()
            .filter(|location| Arc::strong_count(location) > 1)
            .map(|location| **location)
            .collect()
    }

    pub fn expire(&self) {
        self.layers.write().take();
    }

    fn with_layers<T>(&self, read: impl FnOnce(&Layers) -> Result<T>) -> Result<T> {
        read(self.layers.read().as_ref().ok_or(Error::ViewExpired)?)
    }
}

/// An immutable, owned snapshot of the buffer and the engine.
#[derive(Clone)]
pub struct BufferView {
    pub(super) generation: Arc<Generation>,
    /// The view includes the active memtable's changes below this offset.
    visible_end: u32,
    _location: Option<ViewLocation>,
}

impl BufferView {
    pub(super) fn new(generation: Arc<Generation>, sequence: Sequence) -> Self {
        let visible_end = sequence.0.saturating_sub(generation.start.0);
        Self {
            generation,
            visible_end: u32::try_from(visible_end).unwrap_or(u32::MAX),
            _location: None,
        }
    }

    /// Records that the view was taken at the source location `taken_at`.
    pub(super) fn track(mut self, taken_at: &'static Location) -> Self {
        let mut view_locations = self.generation.view_locations.lock();
        let location =
            match view_locations.iter().find(|location| std::ptr::eq(***location, taken_at)) {
                Some(location) => Arc::clone(location),
                None => Arc::clone(view_locations.push_mut(Arc::new(taken_at))),
            };
        drop(view_locations);
        self._location = Some(location);
        self
    }
}

impl Rows for BufferView {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.generation.with_layers(|layers| {
            if let Some(value) = layers.active.read().get(key, self.visible_end) {
                return Ok(value.map(<[u8]>::to_vec));
            }
            if let Some(older) = layers.frozen.as_ref().or(layers.flushed.as_ref())
                && let Some(value) = older.read().get(key, u32::MAX)
            {
                return Ok(value.map(<[u8]>::to_vec));
            }
            layers.base.get(key)
        })
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        self.generation.with_layers(|layers| {
            // The frozen memtable is sorted first, so that its sort does not block the writer.
            let frozen = layers.frozen.as_ref().map(|frozen| frozen.sort_range(range));
            let (active_runs, active_arena) = layers.active.sort_range(range);
            let mut overlay = Overlay::new(range, direction);
            overlay.add_runs(&active_runs, &active_arena, self.visible_end);
            if let Some((frozen_runs, frozen_arena)) = &frozen {
                overlay.add_runs(frozen_runs, frozen_arena, u32::MAX);
            }
            overlay.scan_merged(&*layers.base, visit)
        })
    }
}

impl fmt::Debug for BufferView {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("BufferView")
            .field("generation_start", &self.generation.start)
            .field("visible_end", &self.visible_end)
            .finish_non_exhaustive()
    }
}
