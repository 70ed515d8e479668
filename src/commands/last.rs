//! `lanescope last`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use lanescope_analysis::last::last_state;

use crate::{input, ui};

/// Show where a dead or hung job stood: each rank's threads and streams, the odd rank first
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope last run")]
pub struct Arguments {
    /// The folder of a run, live or not
    trace: PathBuf,
    /// Print every group and frame, as JSON
    #[arg(long)]
    json: bool,
    /// How many groups to show, and how many threads, streams and frames of each
    #[arg(long, value_name = "N", default_value_t = 8, conflicts_with = "json")]
    top: usize,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let trace = input::open(&arguments.trace)?;
    let state = ui::with_progress(&trace, || last_state(&trace))?;
    if arguments.json {
        ui::print_json(&state)?;
    } else {
        io::stdout()
            .write_all(ui::last::render(&state, trace.start_ns(), arguments.top).as_bytes())?;
    }
    input::mention_losses(&trace, &arguments.trace);
    Ok(())
}
