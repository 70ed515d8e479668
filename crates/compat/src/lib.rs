//! Stand-ins for other tools. Each takes the original's command line, records with lanescope, and
//! writes the original's files.
//!
//! A stand-in has one folder, with its flags, its file layouts (`layout/`), its Python packages
//! (`python/`) and its C libraries (`c/`). Its commands are links to the `lanescope` binary, which
//! asks [`called_as`] before it reads its own command line.

#![deny(unsafe_code)]

mod environment;
mod install;
mod placeholders;
mod processor;
mod refresh;
pub mod rocprof_sys;
pub mod rocprofv3;
mod scan;
pub mod scorep;
mod scratch_run;
mod text_file;
mod unknown_option;
mod ze_tracer;

use std::path::{Path, PathBuf};

use anyhow::Result;
use lanescope_export::LeftOut;
use lanescope_launch::Agent;
use lanescope_store::Trace;
use lanescope_terminal as terminal;

pub use self::install::install;
pub use self::refresh::refresh_folders;

const STAND_INS: [StandIn; 4] = [
    rocprof_sys::STAND_IN,
    rocprofv3::STAND_IN,
    scorep::STAND_IN,
    ze_tracer::STAND_IN,
];

/// What the stand-ins need from the binary that they are part of.
#[derive(Clone, Copy)]
pub struct Tracer {
    /// The library to preload into the program.
    pub agent: Agent,
    /// Opens a run as the reading verbs do.
    pub open: fn(&Path) -> Result<Trace>,
}

impl Tracer {
    /// Opens a run that is about to be deleted, so that reading it leaves nothing in the cache.
    fn open_scratch(&self, run: &Path) -> Result<Trace> {
        Ok((self.open)(run)?.with_temporary_cache())
    }
}

/// Runs a stand-in on this process's command line, and returns the status to exit with.
pub type Main = fn(Tracer) -> Result<u8>;

/// What one tool's stand-in installs. Paths are relative to the folder of `lanescope compat`.
struct StandIn {
    /// The path of each link to the binary, and what runs when it is started by that name.
    commands: &'static [(&'static str, Main)],
    /// The path and the content of each library, header and Python file.
    files: &'static [(&'static str, &'static [u8])],
    /// The files under `python/` that run between the program and the agent.
    hidden_python_files: &'static [&'static str],
}

/// The ends of the paths of the stand-ins' Python files that the agent is to leave out of a trace.
pub fn hidden_python_files() -> Vec<String> {
    let files = STAND_INS
        .into_iter()
        .flat_map(|stand_in| stand_in.hidden_python_files);
    files.map(|file| format!("/{file}")).collect()
}

fn commands() -> impl Iterator<Item = (&'static str, Main)> {
    STAND_INS
        .into_iter()
        .flat_map(|stand_in| stand_in.commands)
        .copied()
}

/// Finds the stand-in whose name this process was started under, if any.
pub fn called_as() -> Option<Main> {
    let program = PathBuf::from(std::env::args_os().next()?);
    commands()
        .find(|(link, _)| program.file_name() == Path::new(link).file_name())
        .map(|(_, main)| main)
}

/// Warns of the rows that `what` has no place for, if there are any.
fn warn_of_left_out(what: &str, left_out: &LeftOut, fix: &str) {
    if let Some(message) = left_out.warning(what) {
        terminal::warn(&message, fix);
    }
}
