//! The reports of the verbs, as text for people. Names come from the traced program, so none
//! reaches a terminal unescaped.

pub mod causes;
pub mod changes;
mod hardware;
mod job;
pub mod last;
mod progress;
pub mod summary;
pub mod trust;

use std::io::{self, Write};
use std::path::Path;

pub use self::progress::{end_progress, with_progress, with_progress_of};

/// Formats `file:line`. The file is given from the root of the installed packages or from the
/// working folder, if it lies under one of those.
fn source_line(file: &str, line: Option<u32>) -> String {
    let here = std::env::current_dir()
        .ok()
        .filter(|folder| folder.parent().is_some());
    let file = lanescope_knowledge::ownership::within_python_library(file)
        .or_else(|| Path::new(file).strip_prefix(here?).ok()?.to_str())
        .unwrap_or(file);
    line.map_or(file.into(), |line| format!("{file}:{line}"))
}

fn capitalized(text: &str) -> String {
    let mut characters = text.chars();
    characters
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(characters)
        .collect()
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}
