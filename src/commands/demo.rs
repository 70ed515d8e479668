//! `lanescope demo`.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use lanescope_format::settings::Options;
use lanescope_launch::Recording;
use lanescope_terminal as terminal;

use super::{doctor, report};
use crate::{AGENT, input};

/// The demo program comes first. The package that it imports follows, since it may not be
/// installed.
const FILES: [(&str, &str); 4] = [
    ("demo.py", include_str!("../../examples/demo.py")),
    (
        "lanescope/__init__.py",
        include_str!("../../python/lanescope/__init__.py"),
    ),
    (
        "lanescope/_find_agent.py",
        include_str!("../../python/lanescope/_find_agent.py"),
    ),
    (
        "lanescope/_markers.py",
        include_str!("../../python/lanescope/_markers.py"),
    ),
];

/// Record a small bundled program and show the result; needs Python, but no GPU
#[derive(clap::Args)]
#[command(after_help = "Example: lanescope demo -o run")]
pub struct Arguments {
    /// The folder for the run [default: a new one among the temporary files]
    #[arg(short, long, value_name = "RUN")]
    output: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let python = doctor::find_python().context(
        "the demo is a Python program, and there is no python3 on PATH\n  fix: install Python 3.9 or later",
    )?;
    let home = unpack().map_err(|cause| {
        anyhow::anyhow!("cannot unpack the demo: {cause}\n  fix: point TMPDIR at a writable folder")
    })?;
    let folder = arguments.output.unwrap_or_else(|| home.join("run"));
    let command: [OsString; 2] = [python.into(), home.join(FILES[0].0).into()];
    let recording = Recording::new(AGENT, &command, &folder, Options::default());
    let status = lanescope_launch::record(&recording, &mut |warning| {
        terminal::warn(&warning.message, &warning.fix)
    })?;
    report::print_one_screen(
        &input::open_own_recording(&folder)?,
        &folder,
        &mut std::io::stdout().lock(),
    )?;
    Ok(status)
}

/// Writes [`FILES`] to a new temporary folder. The folder is kept, since the run refers to the
/// source files in it.
fn unpack() -> std::io::Result<PathBuf> {
    let home = tempfile::Builder::new()
        .prefix("lanescope-demo-")
        .tempdir()?
        .keep();
    fs::create_dir(home.join("lanescope"))?;
    FILES
        .iter()
        .try_for_each(|(name, text)| fs::write(home.join(name), text))?;
    Ok(home)
}
