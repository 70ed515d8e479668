//! AMD's ROCm Systems Profiler. Each of its commands turns its options into `ROCPROFSYS_*` settings, and those
//! into a recording and some exports of it.

pub mod avail;
mod catalog;
pub mod causal;
mod config_file;
mod flags;
pub mod instrument;
pub mod launchers;
mod metadata;
mod outputs;
mod plan;
pub mod python;
mod settings;

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lanescope_launch::Recording;

use self::outputs::Outputs;
use self::plan::Plan;
use super::files;
use super::scratch_run::ScratchRun;
use crate::record::Warnings;
use crate::{AGENT, ui};

/// Ends the process as wrong usage does, if the options or settings cannot be honoured.
fn or_refuse<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        ui::say("error", &format!("{error:#}"));
        std::process::exit(2)
    })
}

/// Here, or else on `PATH`.
fn find_file(name: &OsStr, what: &str) -> Result<PathBuf> {
    let folders = env::var_os("PATH").unwrap_or_default();
    let mut paths =
        std::iter::once(name.into()).chain(env::split_paths(&folders).map(|it| it.join(name)));
    let found = paths.find(|path: &PathBuf| path.is_file());
    found.with_context(|| {
        format!(
            "there is no {what} {}\n  fix: give its path",
            name.display()
        )
    })
}

/// A scratch run, with the user API's library and the Python package beside it and within the program's reach.
fn scratch_run() -> Result<ScratchRun> {
    let run = ScratchRun::new("rocprof-sys")?;
    let compat = run.beside("compat");
    files::write(&compat).context("cannot unpack the user API among the temporary files")?;
    // The library is preloaded, since a program may name the folder of AMD's, whose calls would lead nowhere.
    for (name, ours) in [
        ("LD_PRELOAD", files::USER_LIBRARY),
        ("LD_LIBRARY_PATH", "lib"),
        ("PYTHONPATH", "python"),
    ] {
        append_to(name, &compat.join(ours));
    }
    Ok(run)
}

fn append_to(variable: &str, path: &Path) {
    let parts = env::var_os(variable)
        .filter(|value| !value.is_empty())
        .into_iter()
        .chain([path.into()]);
    // SAFETY: there is no other thread yet.
    unsafe { env::set_var(variable, Vec::from_iter(parts).join(OsStr::new(":"))) };
}

/// Returns the status to exit with.
fn record(plan: &Plan, command: &[OsString], run: ScratchRun) -> Result<u8> {
    let (mut outputs, folder) = (Outputs::new(plan)?, run.path());
    let recording = Recording {
        hand_over_streams: !plan.settings.is_on("COUT_OUTPUT"),
        functions: plan.functions.clone(),
        ..Recording::new(AGENT, command, &folder, plan.options)
    };
    let mut warnings = Warnings::default();
    let status = lanescope_launch::record(&recording, &mut |warning| warnings.say(warning))?;
    Ok(run.finish(status, &mut warnings, |trace, losses| {
        outputs.write(trace, losses)
    }))
}
