//! The SVG chart: one lane per fault, above the write latency on a logarithmic scale.

use std::fmt;

use super::escape::HtmlEscaped;
use super::summary::Report;

const PLOT_LEFT: f64 = 160.0;
const PLOT_WIDTH: f64 = 820.0;
const LANE_HEIGHT: f64 = 20.0;
/// The height of a factor of 10 in latency.
const DECADE_HEIGHT: f64 = 55.0;
const LATENCY_LABELS: [&str; 5] = ["10 s", "1 s", "100 ms", "10 ms", "1 ms"];
const PLOT_HEIGHT: f64 = DECADE_HEIGHT * (LATENCY_LABELS.len() - 1) as f64;

pub struct Timeline<'a>(pub &'a Report);

impl Timeline<'_> {
    fn compute_x(&self, at_ms: f64) -> f64 {
        PLOT_LEFT + PLOT_WIDTH * at_ms / self.0.duration_ms
    }

    fn plot_top(&self) -> f64 {
        LANE_HEIGHT * (self.0.faults.len() + 1) as f64
    }

    fn draw_faults(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (lane, summary) in self.0.faults.iter().enumerate() {
            let y = LANE_HEIGHT * lane as f64;
            draw_grid_line(f, y + 7.0, summary.fault)?;
            for cycle in self.0.cycles.iter().filter(|cycle| cycle.fault == summary.fault) {
                let x = self.compute_x(cycle.injected_at_ms);
                let top = self.plot_top();
                let width = (self.compute_x(cycle.healed_at_ms) - x).max(1.0);
                let span = format!("x='{x:.1}' width='{width:.1}'");
                let style = if cycle.failure.is_some() { "failed" } else { "fault" };
                writeln!(
                    f,
                    "<g class='{style}' fill='currentColor'><title>{}</title>\
                     <rect {span} y='{y}' height='14'/>\
                     <rect class='shade' {span} y='{top}' height='{PLOT_HEIGHT}'/></g>",
                    HtmlEscaped(cycle)
                )?;
            }
        }
        Ok(())
    }

    fn draw_latencies(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let top = self.plot_top();
        let slices = &self.0.timeline;
        for (decade, label) in LATENCY_LABELS.iter().enumerate() {
            draw_grid_line(f, top + DECADE_HEIGHT * decade as f64, label)?;
        }
        for (index, writes) in slices.iter().enumerate() {
            let x = PLOT_LEFT + PLOT_WIDTH * (index as f64 + 0.5) / slices.len() as f64;
            for (style, latency_ms) in [("p99", writes.p99_ms), ("p50", writes.p50_ms)] {
                let Some(latency_ms) = latency_ms else { continue };
                let y = top + PLOT_HEIGHT
                    - (DECADE_HEIGHT * latency_ms.log10()).clamp(0.0, PLOT_HEIGHT);
                writeln!(
                    f,
                    "<circle class='{style}' fill='currentColor' cx='{x:.1}' cy='{y:.1}' r='2'/>"
                )?;
            }
        }
        Ok(())
    }

    fn draw_time_axis(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let seconds = self.0.duration_ms / 1e3;
        let y = self.plot_top() + PLOT_HEIGHT + LANE_HEIGHT;
        // The smallest step of 1, 2, 5, 10, 20, ... seconds that gives at most 10 intervals.
        let steps = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10_usize.pow(power)));
        let step = steps.filter(|&step| seconds / step as f64 <= 10.0).min().unwrap_or(1);
        for second in (0..=seconds as usize).step_by(step) {
            let x = self.compute_x(second as f64 * 1e3);
            writeln!(f, "<text x='{x:.1}' y='{y}' text-anchor='middle'>{second} s</text>")?;
        }
        Ok(())
    }
}

impl fmt::Display for Timeline<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let height = self.plot_top() + PLOT_HEIGHT + 1.5 * LANE_HEIGHT;
        writeln!(
            f,
            "<svg viewBox='0 0 1000 {height}' role='img' aria-label='Faults and latency'>"
        )?;
        self.draw_faults(f)?;
        self.draw_latencies(f)?;
        self.draw_time_axis(f)?;
        f.write_str(
            "</svg>\n<p>A bar lasts from a fault's injection to its healing, and is red if its \
             cycle failed. The dots are the <b style='color: var(--blue)'>median</b> and the \
             <b style='color: var(--amber)'>99th percentile</b> of the writes sent at that time.</p>",
        )
    }
}

/// Draws a horizontal line at `y`, with `label` on its left.
fn draw_grid_line(f: &mut fmt::Formatter, y: f64, label: impl fmt::Display) -> fmt::Result {
    let label_x = PLOT_LEFT - 8.0;
    let right = PLOT_LEFT + PLOT_WIDTH;
    writeln!(
        f,
        "<line x1='{PLOT_LEFT}' x2='{right}' y1='{y}' y2='{y}'/>\
         <text x='{label_x}' y='{y}' dy='4' text-anchor='end'>{label}</text>"
    )
}
