//! `lanescope report`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use lanescope_analysis::fold::Fold;
use lanescope_analysis::summarize_and_explain;
use lanescope_analysis::summary::{Totals, summarize};
use lanescope_export::destination;
use lanescope_store::Trace;
use lanescope_terminal as terminal;

use super::work::Work;
use super::{cluster, export};
use crate::ui::summary::Extent;
use crate::{input, ui};

/// Show the time by function, API call, kernel and marker, and what was lost
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope report run --top 50")]
pub struct Arguments {
    /// The folder of a run, or another tool's trace
    trace: PathBuf,
    /// Print every row, as JSON
    #[arg(long)]
    json: bool,
    /// Rows in each table
    #[arg(long, value_name = "N", default_value_t = 15, conflicts_with = "json")]
    top: usize,
    /// Write one self-contained page instead, with the causes, flame graphs and a coarse timeline
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "top", "scheduler"])]
    html: Option<PathBuf>,
    #[command(flatten)]
    cluster: cluster::Arguments,
}

pub fn run(arguments: Arguments) -> Result<()> {
    if let Some(page) = &arguments.html {
        return write_page(&arguments.trace, page);
    }
    let (trace, summary) = if let Some(cluster) = arguments.cluster.into_cluster() {
        let trace = cluster.open(&arguments.trace)?;
        let mut totals = Totals::default();
        cluster.gather(&trace, &Work::Totals, |share| totals.merge(share))?;
        (trace.clone(), totals.into_summary(&trace)?)
    } else {
        let trace = input::open(&arguments.trace)?;
        (
            trace.clone(),
            ui::with_progress(&trace, || summarize(&trace))?,
        )
    };
    let run = terminal::shell_word(&arguments.trace);
    if arguments.json {
        return Ok(ui::print_json(&summary)?);
    }
    let text = ui::summary::render(
        &summary,
        &run,
        trace.size_bytes(),
        Extent::Rows(arguments.top),
    );
    Ok(io::stdout().write_all(text.as_bytes())?)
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
    let text = ui::summary::render(
        &summary,
        &terminal::shell_word(path),
        trace.size_bytes(),
        Extent::OneScreen,
    );
    Ok(write!(out, "{text}\n{}", ui::causes::brief(&explanation))?)
}
