//! The ratios of the main stores as an SVG bar chart, on a logarithmic scale.

use super::cases::{self, format_size};
use super::table::{Comparison, format_rounded};
use crate::Engine;

const WIDTH: f64 = 860.0;
const LEFT: f64 = 330.0;
const RIGHT: f64 = WIDTH - 50.0;
const TOP: f64 = 56.0;
const BAR_HEIGHT: f64 = 11.0;
const GAP: f64 = 8.0;
const GRID: [f64; 7] = [0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0];
const COLORS: [&str; 2] = ["#2b6cb0", "#dd8a2e"];

pub fn render_svg(comparisons: &[Comparison]) -> String {
    let mut marks = String::new();
    let mut y = TOP;
    for case in cases::list_reduced(1) {
        for (method, _) in case.baselines.iter().filter(|(_, target)| target.is_some()) {
            let label =
                format!("{} ({}) against {}", case.name, format_size(case.records), method.name());
            marks += &render_text(LEFT - 8.0, y + BAR_HEIGHT + 4.0, "end", &label);
            for (&engine, color) in Engine::ALL.iter().zip(COLORS) {
                let found = comparisons.iter().find(|comparison| {
                    comparison.matches(&case, engine) && comparison.baseline == method.name()
                });
                marks += &match found
                    .and_then(|comparison| comparison.ratio().zip(comparison.target))
                {
                    Some((ratio, target)) => render_bar(y, ratio, target, color),
                    None => {
                        render_text(scale_x(1.0) + 5.0, y + BAR_HEIGHT - 2.0, "start", "skipped")
                    }
                };
                y += BAR_HEIGHT;
            }
            y += GAP;
        }
    }
    let title = "applyonce's rate as a multiple of the baseline's. A black mark is the target.";
    let mut frame = render_rectangle(0.0, 0.0, WIDTH, y + GAP, "#fff")
        + &render_text(12.0, 20.0, "start", title);
    for (index, (engine, color)) in Engine::ALL.iter().zip(COLORS).enumerate() {
        let left = RIGHT - 120.0 + 70.0 * index as f64;
        frame += &(render_rectangle(left, 11.0, BAR_HEIGHT, BAR_HEIGHT, color)
            + &render_text(left + 15.0, 20.0, "start", engine.name()));
    }
    for ratio in GRID {
        frame += &render_rectangle(scale_x(ratio), TOP - 4.0, 1.0, y - TOP, "#ddd");
        frame += &render_text(scale_x(ratio), TOP - 9.0, "middle", &format!("{ratio}x"));
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {}' \
         font-family='sans-serif' font-size='11'>\n{frame}{marks}</svg>\n",
        y + GAP
    )
}

/// A bar starts at 1x, so it extends to the left for a ratio below 1.
fn render_bar(y: f64, ratio: f64, target: f64, color: &str) -> String {
    let left = scale_x(ratio.min(1.0));
    let right = scale_x(ratio.max(1.0));
    render_rectangle(left, y, right - left, BAR_HEIGHT - 1.0, color)
        + &render_rectangle(scale_x(target) - 1.0, y, 2.0, BAR_HEIGHT, "#000")
        + &render_text(
            right.max(scale_x(target)) + 5.0,
            y + BAR_HEIGHT - 2.0,
            "start",
            &(format_rounded(ratio) + "x"),
        )
}

fn scale_x(ratio: f64) -> f64 {
    let [lowest, .., highest] = GRID;
    LEFT + (RIGHT - LEFT) * (ratio.clamp(lowest, highest) / lowest).log(highest / lowest)
}

fn render_rectangle(x: f64, y: f64, width: f64, height: f64, fill: &str) -> String {
    format!("<rect x='{x:.1}' y='{y}' width='{width:.1}' height='{height}' fill='{fill}'/>\n")
}

fn render_text(x: f64, y: f64, anchor: &str, content: &str) -> String {
    format!("<text x='{x:.1}' y='{y}' text-anchor='{anchor}'>{content}</text>\n")
}
