//! `lanescope compat`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

/// Write stand-ins for other tools, and print the lines that put them on the search paths
#[derive(clap::Args)]
#[command(
    after_help = "Example: eval \"$(lanescope compat ~/lanescope-compat)\"; ze_tracer -h -d ./app"
)]
pub struct Arguments {
    /// The folder for them
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let shell_lines = lanescope_compat::install(&arguments.folder)?;
    Ok(io::stdout().write_all(shell_lines.as_bytes())?)
}
