//! Saves the results of full-size cases, and writes them into the manual.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::cases::{self, Case, format_size};
use super::chart;
use super::table::{self, Comparison};
use crate::{Engine, Result, machine, require};

const START: &str = "<!-- scripts/bench writes from here -->\n";
const END: &str = "<!-- to here -->\n";

fn get_results_path(case: &Case, engine: Engine) -> Result<PathBuf> {
    let name = format!("rates-{}-{}-{}.json", case.name, format_size(case.records), engine.name());
    Ok(machine::create_work_directory()?.join(name))
}

/// Replaces the case's earlier results on these engines.
pub fn save(case: &Case, engines: &[Engine], comparisons: &[Comparison]) -> Result<()> {
    for &engine in engines {
        let matching: Vec<_> =
            comparisons.iter().filter(|comparison| comparison.matches(case, engine)).collect();
        fs::write(get_results_path(case, engine)?, serde_json::to_vec(&matching)?)?;
    }
    Ok(())
}

/// Writes the tables and the chart, if every case has been saved.
pub fn publish() -> Result<()> {
    require(Engine::ALL.len() > 1, "the manual needs both engines; use scripts/bench")?;
    let mut comparisons = Vec::<Comparison>::new();
    let mut missing = Vec::new();
    for case in cases::list_all() {
        for &engine in Engine::ALL {
            match fs::read(get_results_path(&case, engine)?) {
                Ok(saved) => comparisons.extend(serde_json::from_slice::<Vec<_>>(&saved)?),
                Err(_) => missing.push(format!(
                    "{} {} {}",
                    case.name,
                    format_size(case.records),
                    engine.name()
                )),
            }
        }
    }
    require(missing.is_empty(), &format!("not saved yet: {}", missing.join(", ")))?;

    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs");
    let page = fs::read_to_string(docs.join("performance.md"))?;
    let (before, rest) =
        page.split_once(START).ok_or("docs/performance.md lacks the start marker")?;
    let (_, after) = rest.split_once(END).ok_or("docs/performance.md lacks the end marker")?;
    let tables = format_tables(&comparisons);
    fs::write(docs.join("performance.md"), [before, START, &tables, END, after].concat())?;
    fs::write(docs.join("rates.svg"), chart::render_svg(&comparisons))?;
    println!("Wrote docs/performance.md and docs/rates.svg.");
    Ok(())
}

/// Formats one table for the default store sizes, and one for the smallest and the largest.
fn format_tables(comparisons: &[Comparison]) -> String {
    let main = cases::list_reduced(1);
    let is_main =
        |comparison: &Comparison| main.iter().any(|case| case.records == comparison.records);
    let mut main_table = table::HEADER.to_owned();
    let mut other_table = table::HEADER.to_owned();
    for comparison in comparisons {
        let table = if is_main(comparison) { &mut main_table } else { &mut other_table };
        *table += &format!("\n{comparison}");
    }
    let seeds: BTreeSet<_> =
        comparisons.iter().map(|comparison| comparison.seed.to_string()).collect();
    format!(
        "\n![Each ratio of the next table, beside its target](rates.svg)\n\n{main_table}\n\n\
         On the smallest and the largest store:\n\n{other_table}\n\n{}Seeds: {}.\n\n",
        table::format_summary(comparisons),
        Vec::from_iter(seeds).join(", ")
    )
}
