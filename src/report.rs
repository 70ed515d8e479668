//! `lanescope report`.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use lanescope_analysis::summary::{Summary, summarize};
use lanescope_trace::Trace;

use crate::ui::summary::Extent;
use crate::{input, ui};

/// Show the time by function, API call, kernel and marker, and what was lost
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope report run --top 50")]
pub struct Arguments {
    /// The folder of a run, or a trace by the PyTorch profiler, Chrome, Nsight Systems or rocprofv3
    trace: PathBuf,
    /// Print every row, as JSON
    #[arg(long)]
    json: bool,
    /// Rows in each table
    #[arg(long, value_name = "N", default_value_t = 15, conflicts_with = "json")]
    top: usize,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let trace = input::open(&arguments.trace)?;
    let mut out = BufWriter::new(io::stdout().lock());
    if arguments.json {
        serde_json::to_writer_pretty(&mut out, &read(&trace)?).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        print(&trace, &arguments.trace, Extent::Rows(arguments.top), &mut out)?;
    }
    Ok(out.flush()?)
}

fn read(trace: &Trace) -> Result<Summary> {
    Ok(ui::with_progress(trace, || summarize(trace))?)
}

pub fn print(trace: &Trace, path: &Path, extent: Extent, out: &mut dyn Write) -> Result<()> {
    let text = ui::summary::render(&read(trace)?, &ui::shell_word(path), trace.size_bytes(), extent);
    Ok(out.write_all(text.as_bytes())?)
}
