//! The report as plain text. The HTML page reuses its lines and table cells.

use std::fmt;

use super::summary::{CycleSummary, FaultSummary, PASS_THRESHOLD, Report};

pub const COLUMNS: [&str; 9] = [
    "fault",
    "converged",
    "fraction",
    "200",
    "202",
    "unanswered",
    "p50 ms",
    "p99 ms",
    "slowest heal ms",
];

type Row = [String; COLUMNS.len()];

impl Report {
    pub(super) fn format_parameters(&self) -> String {
        let Self { node_count, engine, seed, .. } = self;
        format!("{node_count} nodes on {engine}, seed {seed}, {:.0} s", self.duration_ms / 1e3)
    }

    pub(super) fn format_verdict(&self) -> String {
        if self.passed {
            format!("passed: at least {PASS_THRESHOLD} of each fault's cycles converged")
        } else {
            format!("FAILED: less than {PASS_THRESHOLD} of a fault's cycles converged")
        }
    }
}

impl FaultSummary {
    pub fn format_cells(&self) -> Row {
        let format_time = |time: Option<f64>| time.map_or("-".into(), |time| format!("{time:.0}"));
        // Rounded down, so that a lower fraction is never displayed as the threshold or as 1.
        let thousandths = self.converged * 1000 / self.cycles;
        [
            self.fault.to_string(),
            format!("{}/{}", self.converged, self.cycles),
            format!("{:.3}", thousandths as f64 / 1000.0),
            self.writes.answered_200.to_string(),
            self.writes.answered_202.to_string(),
            self.writes.unanswered.to_string(),
            format_time(self.writes.p50_ms),
            format_time(self.writes.p99_ms),
            format_time(self.slowest_heal_ms),
        ]
    }

    pub fn format_evidence(&self) -> String {
        let items: Vec<_> = self
            .evidence
            .iter()
            .map(|(name, count)| format!("{}: {count}", name.replace('_', " ")))
            .collect();
        items.join("; ")
    }
}

impl fmt::Display for CycleSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { number, fault, targets, failure, .. } = self;
        let result = failure.as_deref().unwrap_or("converged");
        write!(f, "cycle {number}, {fault} on {}: {result}", targets.join(" and "))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}\n", self.format_parameters())?;
        write_row(f, COLUMNS.map(String::from))?;
        for summary in &self.faults {
            write_row(f, summary.format_cells())?;
        }
        for summary in &self.faults {
            writeln!(f, "\n{}", summary.fault)?;
            writeln!(f, "  how:  {}", summary.injected_by)?;
            writeln!(f, "  seen: {}", summary.format_evidence())?;
        }
        writeln!(f)?;
        for cycle in self.failed_cycles() {
            writeln!(f, "{cycle}")?;
        }
        f.write_str(&self.format_verdict())
    }
}

fn write_row(f: &mut fmt::Formatter, [fault, cells @ ..]: Row) -> fmt::Result {
    write!(f, "{fault:<22}")?;
    for (cell, column) in cells.iter().zip(&COLUMNS[1..]) {
        write!(f, "  {cell:>width$}", width = column.len().max(6))?;
    }
    writeln!(f)
}
