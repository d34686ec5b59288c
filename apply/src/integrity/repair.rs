//! Repairing a damaged log, with the least loss that is safe.
//!
//! Transactions commute, so those after a loss are kept. The local entries after it were derived
//! from rows that the loss has changed, so most of their rows are dropped. A final *closing entry*
//! records the gap in the log, and makes the hooks and indexes rebuild their rows.

use std::collections::BTreeSet;
use std::fmt;

use applyonce_audit::log::{Entry, LogRepairer, Loss, ScanItem};
use applyonce_audit::{Position, Version, codec};
use serde::Serialize;

use crate::erasure::StoredCopy;
use crate::error::Result;
use crate::index::IndexCatalog;
use crate::storage::{
    FencedRanges, HookVersions, Horizon, ImportGaps, Keyspace, LogBounds, Meta, PositionOffset,
    Progress, RestoreCount, Retention, StoreDirectory, StoredVersionUnit, append_row,
    create_directory, decode_local_entry, metadata,
};

/// What a repair drops.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RepairPlan {
    /// The last position that the engine holds. A loss at or below it costs only history.
    pub checkpoint: Position,
    /// What cannot be read, oldest first. If there is none, the log needs no repair.
    pub losses: Vec<Loss>,
    /// The first lost position above the checkpoint. What was lost from there on has no effect and
    /// no receipt until it is delivered again. That includes forgets. Such a repair counts as one
    /// of the store's [`restores`](crate::Store::restores).
    pub effects_lost_from: Option<Position>,
    /// How many transactions after that position stay.
    pub later_transactions: u64,
    /// How many of the store's own entries after it lose rows: hook rows, cached bodies, advances
    /// of the horizon, collection, and the times of forgets and purges. Cursors, host metadata,
    /// node state, fenced ranges, retention, promises of a horizon and the list of backups stay.
    pub later_entries_revised: u64,
    /// The hooks whose rows are dropped, and rebuilt when the store is next opened with them.
    pub rebuilt_hooks: BTreeSet<Box<str>>,
}

/// A planned repair. It holds the store's lock, so the plan stays true until it is applied or
/// dropped.
pub struct Repair {
    directory: StoreDirectory,
    repairer: LogRepairer,
    planner: Planner,
}

impl fmt::Debug for Repair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Repair").field("plan", self.plan()).finish_non_exhaustive()
    }
}
impl Repair {
    /// Reads the whole log of the store in `directory`, and plans its repair.
    pub(crate) fn new(directory: StoreDirectory, mut progress: impl FnMut(u64)) -> Result<Self> {
        let mut planner = Planner::new(&directory)?;
        let mut entry_count = 0;
        let repairer = LogRepairer::scan_integrity(
            directory.locked.log(),
            planner.plan.checkpoint,
            |found| {
                entry_count += 1;
                progress(entry_count);
                planner.visit(found)
            },
        )?;
        if !planner.rebuilds_hooks() {
            planner.plan.rebuilt_hooks.clear();
        }
        Ok(Self { directory, repairer, planner })
    }

    /// What [`apply`](Self::apply) would drop.
    pub fn plan(&self) -> &RepairPlan {
        &self.planner.plan
    }

    /// Permanently drops what the plan lists. If it fails or is interrupted, plan and apply it
    /// again: until then the store does not open, if that would give wrong rows.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnly`](crate::Error::ReadOnly), or a storage error.
    pub fn apply(self) -> Result<()> {
        self.apply_with_progress(|_| {})
    }

    /// As [`apply`](Self::apply), and calls `progress` with the number of segments rewritten so
    /// far.
    ///
    /// # Errors
    ///
    /// As [`apply`](Self::apply).
    pub fn apply_with_progress(self, mut progress: impl FnMut(u64)) -> Result<()> {
        let Self { directory, repairer, planner } = self;
        if planner.plan.losses.is_empty() {
            return Ok(());
        }
        let _span = tracing::info_span!("repair").entered();
        directory.locked.check_writable()?;
        directory.migrate()?;
        create_directory(&directory.locked.log_path())?;
        let closing_entry = planner.build_closing_entry(repairer.end())?;
        let mut rewritten_count = 0;
        Ok(repairer.repair(
            &closing_entry,
            planner.plan.effects_lost_from,
            filter_independent_rows,
            || {
                rewritten_count += 1;
                progress(rewritten_count);
            },
        )?)
    }
}

/// Builds the plan while the log is scanned, and tracks the rows that the closing entry needs.
struct Planner {
    plan: RepairPlan,
    bounds: LogBounds,
    /// The horizon before the first lost effect. A later one would reject the lost writes when they
    /// are redelivered.
    horizon: Horizon,
    /// The latest promise, which is kept because other stores rely on it.
    promised: Option<Version>,
    restore_count: u64,
    position_offset: PositionOffset,
    indexes: IndexCatalog,
    has_entries_to_replay: bool,
}

impl Planner {
    fn new(directory: &StoreDirectory) -> Result<Self> {
        let rows = directory.open_engine()?.snapshot()?;
        let checkpoint = Progress::decode(rows.get(&Progress::key())?)?.position;
        let rebuilt_hooks =
            HookVersions::decode(rows.get(&HookVersions::key())?)?.0.into_keys().collect();
        let horizon = Horizon::decode(rows.get(&Horizon::key())?)?;
        Ok(Self {
            plan: RepairPlan { checkpoint, rebuilt_hooks, ..RepairPlan::default() },
            bounds: LogBounds::decode(rows.get(&LogBounds::key())?)?,
            horizon,
            promised: horizon.promised,
            restore_count: RestoreCount::decode(rows.get(&RestoreCount::key())?)?.0,
            position_offset: PositionOffset::decode(rows.get(&PositionOffset::key())?)?,
            indexes: IndexCatalog::decode(rows.get(&IndexCatalog::key())?)?,
            has_entries_to_replay: false,
        })
    }

    fn visit(&mut self, found: ScanItem) -> Result<()> {
        let plan = &mut self.plan;
        let follows_loss = plan.effects_lost_from.is_some();
        match found {
            ScanItem::Loss(loss) => {
                let first_effect = loss.positions.start.max(plan.checkpoint.next());
                if loss.is_open_ended || first_effect < loss.positions.end {
                    plan.effects_lost_from.get_or_insert(first_effect);
                }
                plan.losses.push(loss);
            }
            ScanItem::Entry(position, _) if position <= plan.checkpoint => {}
            ScanItem::Entry(_, Entry::Transaction(_)) => {
                self.has_entries_to_replay = true;
                plan.later_transactions += u64::from(follows_loss);
            }
            ScanItem::Entry(_, Entry::Local(rows)) => {
                self.has_entries_to_replay = true;
                plan.later_entries_revised +=
                    u64::from(follows_loss && filter_independent_rows(rows) != rows);
                for row in decode_local_entry(rows) {
                    let (key, value) = row?;
                    self.visit_row(key, value, follows_loss)?;
                }
            }
        }
        Ok(())
    }

    fn visit_row(&mut self, key: &[u8], value: Option<&[u8]>, follows_loss: bool) -> Result<()> {
        let Some(value) = value else { return Ok(()) };
        if !Keyspace::Meta.contains_key(key) {
            return Ok(());
        }
        if *key == *Horizon::key() {
            let horizon: Horizon = metadata::decode(value, Horizon::NAME)?;
            self.promised = self.promised.max(horizon.promised);
            if !follows_loss {
                self.horizon = horizon;
            }
        } else if *key == *LogBounds::key() {
            self.bounds = metadata::decode(value, LogBounds::NAME)?;
        } else if *key == *RestoreCount::key() {
            self.restore_count = metadata::decode::<RestoreCount>(value, RestoreCount::NAME)?.0;
        } else if *key == *PositionOffset::key() {
            self.position_offset = metadata::decode(value, PositionOffset::NAME)?;
        } else if *key == *IndexCatalog::key() {
            self.indexes = metadata::decode(value, IndexCatalog::NAME)?;
        } else if *key == *HookVersions::key() {
            let hooks: HookVersions = metadata::decode(value, HookVersions::NAME)?;
            self.plan.rebuilt_hooks.extend(hooks.0.into_keys());
        }
        Ok(())
    }

    /// With nothing to replay, the engine's rows agree with each other as they are.
    fn rebuilds_hooks(&self) -> bool {
        self.plan.effects_lost_from.is_some() && self.has_entries_to_replay
    }

    fn build_closing_entry(&self, position: Position) -> Result<Vec<u8>> {
        let gap_end = |loss: &Loss| match loss {
            Loss { is_open_ended: true, .. } => Some(position.next()),
            Loss { positions, .. } => (!positions.is_empty()).then_some(positions.end),
        };
        let gap_ends = self.plan.losses.iter().filter_map(gap_end);
        let complete_from = gap_ends.fold(self.bounds.complete_from, Position::max);

        let mut closing_entry = Vec::new();
        append_meta(&mut closing_entry, &LogBounds { complete_from, ..self.bounds });
        append_meta(&mut closing_entry, &Horizon { promised: self.promised, ..self.horizon });
        if self.plan.effects_lost_from.is_some() {
            // Node state may have been rolled back, and a fence must not reissue a generation.
            append_meta(&mut closing_entry, &RestoreCount(self.restore_count.saturating_add(1)));
            // Lost entries may have had positions beyond the repaired log, or another offset.
            append_meta(
                &mut closing_entry,
                &self.position_offset.rebase(complete_from, position.next())?,
            );
            append_meta(&mut closing_entry, &ImportGaps::default());
        }
        if self.rebuilds_hooks() {
            append_meta(&mut closing_entry, &HookVersions::default());
            let mut indexes = self.indexes.clone();
            indexes.restart_builds();
            append_meta(&mut closing_entry, &indexes);
        }
        Ok(closing_entry)
    }
}

fn append_meta<M: Meta>(entry: &mut Vec<u8>, value: &M) {
    append_row(entry, &M::key(), Some(&codec::encode(value)));
}

/// The rows of a local entry that stay valid regardless of what was lost before it.
fn filter_independent_rows(entry: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for (key, value) in decode_local_entry(entry).map_while(Result::ok) {
        match Keyspace::from_key(key) {
            // The transactions that stay need the owner rows of their values.
            Some(
                Keyspace::Cursors
                | Keyspace::Metadata
                | Keyspace::NodeState
                | Keyspace::ValueOwners
                | Keyspace::LoggedValueBytes,
            ) => append_row(&mut kept, key, value),
            Some(Keyspace::Meta)
                if [Retention::key(), FencedRanges::key(), StoredVersionUnit::key()]
                    .contains(&key.into()) =>
            {
                append_row(&mut kept, key, value)
            }
            // Forgets may get other numbers now, so every certificate has to list the copy.
            Some(Keyspace::Copies) => {
                if let Some(copy) = value.and_then(codec::decode) {
                    let copy = codec::encode(&StoredCopy { forgets: 0, ..copy });
                    append_row(&mut kept, key, Some(&copy));
                }
            }
            _ => {}
        }
    }
    kept
}
