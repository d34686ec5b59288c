//! A scan that merges the memtables' changes with the engine's rows.

use std::cmp::Ordering;
use std::ops::ControlFlow;

use super::arena::{BufferedValue, ChangeArena};
use super::key_order::SortedRun;
use crate::{Direction, KeyRange, Result, Snapshot, VisitRow};

type BufferedRow<'a> = (&'a [u8], BufferedValue<'a>);

/// Merges the sorted runs of the memtables. If two contain a key, the one added first wins.
pub(super) struct Overlay<'a> {
    cursors: Vec<RunCursor<'a>>,
    range: &'a KeyRange,
    direction: Direction,
}

/// A position in one sorted run.
struct RunCursor<'a> {
    /// `None` at the end of the range.
    row: Option<BufferedRow<'a>>,
    /// The key ids after `row`, which may continue beyond the range.
    remaining_ids: std::slice::Iter<'a, u32>,
    arena: &'a ChangeArena,
    visible_end: u32,
}

impl<'a> RunCursor<'a> {
    fn advance(&mut self, range: &KeyRange, direction: Direction) {
        self.row = self.find_next_row(range, direction);
    }

    fn find_next_row(&mut self, range: &KeyRange, direction: Direction) -> Option<BufferedRow<'a>> {
        loop {
            let id = *match direction {
                Direction::Forward => self.remaining_ids.next()?,
                Direction::Reverse => self.remaining_ids.next_back()?,
            };
            if !range.contains(self.arena.read_change(id).key) {
                return None;
            }
            if let Some(row) = self.arena.get_row(id, self.visible_end) {
                return Some(row);
            }
        }
    }
}

impl<'a> Overlay<'a> {
    pub fn new(range: &'a KeyRange, direction: Direction) -> Self {
        Self { cursors: Vec::new(), range, direction }
    }

    /// Adds the changes in `runs` that are below the offset `visible_end` of `arena`.
    pub fn add_runs(&mut self, runs: &'a [SortedRun], arena: &'a ChangeArena, visible_end: u32) {
        let Self { range, direction, .. } = *self;
        for run in runs {
            let count_below =
                |key: &[u8]| run.partition_point(|&id| arena.read_change(id).key < key);
            let ids = match direction {
                Direction::Forward => &run[count_below(&range.start)..],
                Direction::Reverse => &run[..range.end.as_deref().map_or(run.len(), count_below)],
            };
            let mut cursor = RunCursor { row: None, remaining_ids: ids.iter(), arena, visible_end };
            cursor.advance(range, direction);
            if cursor.row.is_some() {
                self.cursors.push(cursor);
            }
        }
    }

    fn pop_row(&mut self) -> Option<BufferedRow<'a>> {
        let rows = self.cursors.iter().filter_map(|cursor| cursor.row);
        let (first_key, value) =
            rows.min_by(|left, right| self.direction.compare(left.0, right.0))?;
        for cursor in &mut self.cursors {
            if cursor.row.is_some_and(|(key, _)| key == first_key) {
                cursor.advance(self.range, self.direction);
            }
        }
        Some((first_key, value))
    }

    /// Visits the rows of `base` in the range, with the buffered changes applied.
    pub fn scan_merged(mut self, base: &dyn Snapshot, visit: &mut VisitRow) -> Result<()> {
        let Self { range, direction, .. } = self;
        if self.cursors.is_empty() {
            return base.scan(range, direction, visit);
        }
        let mut buffered_row = self.pop_row();
        // Visits the buffered rows up to `stored_row`, then that row unless it is overwritten.
        let mut visit_up_to = |stored_row: Option<(&[u8], &[u8])>| {
            while let Some((key, value)) = buffered_row {
                let ordering = match stored_row {
                    Some((stored_key, _)) => direction.compare(key, stored_key),
                    None => Ordering::Less,
                };
                if ordering.is_gt() {
                    break;
                }
                buffered_row = self.pop_row();
                if let Some(value) = value {
                    visit(key, value)?;
                }
                if ordering.is_eq() {
                    return ControlFlow::Continue(());
                }
            }
            match stored_row {
                Some((key, value)) => visit(key, value),
                None => ControlFlow::Break(()),
            }
        };
        let mut flow = ControlFlow::Continue(());
        base.scan(range, direction, &mut |key, value| {
            flow = visit_up_to(Some((key, value)));
            flow
        })?;
        if flow.is_continue() {
            let _ = visit_up_to(None);
        }
        Ok(())
    }
}
