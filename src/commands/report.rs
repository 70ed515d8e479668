//! `lanescope report`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use lanescope_analysis::breakdown;
use lanescope_analysis::fold::Fold;
use lanescope_analysis::summarize_and_explain;
use lanescope_analysis::summary::{Totals, summarize};
use lanescope_analysis::why::Outline;
use lanescope_export::destination;
use lanescope_store::Trace;
use lanescope_terminal as terminal;

use super::work::Work;
use super::{cluster, export, part};
use crate::{input, ui};

/// Show the time by function, API call, kernel and marker, and what was lost
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope report run --top 50")]
#[command(mut_arg("scheduler", |option| option.conflicts_with_all(part::Arguments::NAMES)))]
pub struct Arguments {
    /// The folder of a run, or another tool's trace
    trace: PathBuf,
    /// Print every row, as JSON
    #[arg(long)]
    json: bool,
    /// Rows in each table
    #[arg(long, value_name = "N", default_value_t = 15, conflicts_with = "json")]
    top: usize,
    /// Give each rank, thread or step a row, to show how unevenly the work is spread
    #[arg(long, value_enum, value_name = "WHAT", conflicts_with_all = ["html", "scheduler"])]
    by: Option<By>,
    /// Write one self-contained page instead, with the causes, flame graphs and a coarse timeline
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "top", "scheduler"])]
    #[arg(conflicts_with_all = part::Arguments::NAMES)]
    html: Option<PathBuf>,
    #[command(flatten)]
    part: part::Arguments,
    #[command(flatten)]
    cluster: cluster::Arguments,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum By {
    Rank,
    Thread,
    Step,
}

pub fn run(arguments: Arguments) -> Result<()> {
    if let Some(page) = &arguments.html {
        return write_page(&arguments.trace, page);
    }
    if let Some(by) = arguments.by {
        return print_breakdown(&arguments, by);
    }
    let (trace, summary) = if let Some(cluster) = arguments.cluster.into_cluster() {
        let trace = cluster.open(&arguments.trace)?;
        let mut totals = Totals::default();
        cluster.gather(&trace, &Work::Totals, |share| totals.merge(share))?;
        let steps = cluster.step_times(&trace)?;
        (trace.clone(), totals.into_summary(&trace, steps)?)
    } else {
        let trace = arguments.part.apply(input::open(&arguments.trace)?)?;
        (
            trace.clone(),
            ui::with_progress(&trace, || summarize(&trace))?,
        )
    };
    if arguments.json {
        return Ok(ui::print_json(&summary)?);
    }
    let text = ui::summary::render(&summary, trace.size_bytes(), arguments.top);
    let part = ui::part_line(&trace, summary.steps.is_some());
    Ok(write!(io::stdout(), "{part}{text}")?)
}

fn print_breakdown(arguments: &Arguments, by: By) -> Result<()> {
    let whole = input::open(&arguments.trace)?;
    let trace = arguments.part.apply(whole.clone())?;
    let breakdown = ui::with_progress(&trace, || {
        Ok(match by {
            By::Rank => breakdown::by_rank(&trace, &Outline::of(&trace)?.program)?,
            By::Thread => breakdown::by_thread(&trace, &Outline::of(&trace)?.program)?,
            By::Step => {
                ensure!(!whole.steps()?.is_empty(), part::NO_STEPS);
                breakdown::by_step(&trace, &trace.steps()?)?
            }
        })
    })?;
    if arguments.json {
        ui::print_json(&breakdown)?;
    } else {
        let text = ui::breakdown::render(&breakdown, trace.processes(), arguments.top);
        write!(io::stdout(), "{}{text}", ui::part_line(&trace, false))?;
    }
    input::mention_losses(&trace, &arguments.trace);
    Ok(())
}

fn write_page(path: &Path, page: &Path) -> Result<()> {
    export::refuse_part_of_the_trace(path, page)?;
    let trace = input::open(path)?;
    let index = super::view::open_index(&trace)?;
    let title = std::path::absolute(path)?
        .file_name()
        .unwrap_or(path.as_os_str())
        .display()
        .to_string();
    let html = lanescope_viewer::report::render(&index, &title)?;
    destination::file(page, |out| Ok(out.write_all(html.as_bytes())?)).map_err(|cause| {
        anyhow!(
            "cannot write {}: {cause}\n  fix: choose another path, on a disk with room",
            page.display()
        )
    })?;
    input::mention_losses(&trace, path);
    Ok(())
}

/// Prints the short summary that follows a recording.
pub fn print_one_screen(trace: &Trace, path: &Path, out: &mut dyn Write) -> Result<()> {
    let (summary, explanation) = ui::with_progress(trace, || summarize_and_explain(trace))?;
    let findings = ui::causes::brief(&explanation);
    let run = terminal::shell_word(path);
    let text = ui::summary::one_screen(&summary, &findings, &run, trace.size_bytes());
    Ok(out.write_all(text.as_bytes())?)
}
