//! The report as one HTML page without scripts or external resources.

use std::fmt;

use super::escape::HtmlEscaped;
use super::summary::Report;
use super::text::COLUMNS;
use super::timeline::Timeline;

impl Report {
    /// Returns the report as a self-contained HTML page.
    pub fn to_html(&self) -> String {
        fmt::from_fn(|f| write_page(f, self)).to_string()
    }
}

fn write_page(f: &mut fmt::Formatter, report: &Report) -> fmt::Result {
    f.write_str(include_str!("head.html"))?;
    let class = if report.passed { "passed" } else { "failed" };
    writeln!(f, "<p>{}</p>", HtmlEscaped(report.format_parameters()))?;
    writeln!(f, "<p class='verdict {class}'>{}</p>", HtmlEscaped(report.format_verdict()))?;
    for cycle in report.failed_cycles() {
        writeln!(f, "<p class='failed'>{}</p>", HtmlEscaped(cycle))?;
    }

    f.write_str("<table>\n<tr>")?;
    for column in COLUMNS {
        write!(f, "<th>{column}")?;
    }
    for summary in &report.faults {
        f.write_str("\n<tr>")?;
        for cell in summary.format_cells() {
            write!(f, "<td>{}", HtmlEscaped(cell))?;
        }
    }
    writeln!(f, "\n</table>\n<h2>Faults and write latency</h2>\n{}", Timeline(report))?;

    writeln!(f, "<h2>How each fault was injected</h2>\n<dl>")?;
    for summary in &report.faults {
        let method = HtmlEscaped(&summary.injected_by);
        let evidence = HtmlEscaped(summary.format_evidence());
        writeln!(f, "<dt>{}<dd>{method}<dd class='evidence'>{evidence}", summary.fault)?;
    }
    writeln!(f, "</dl>")
}
