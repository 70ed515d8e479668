//! Opens the trace that a reading verb was given.

use std::path::Path;

use anyhow::Result;
use lanescope_launch::salvage::salvage;
use lanescope_trace::{Error, Progress, Trace};

use crate::ui;

/// Whatever dead processes of the run left on this host is saved into it first.
pub fn open(path: &Path) -> Result<Trace> {
    salvage(path);
    match Trace::open_run(path) {
        Err(Error::NotARun(_)) => import(path),
        opened => Ok(opened?),
    }
}

fn import(path: &Path) -> Result<Trace> {
    let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let files =
        entries.chain([path.into()]).filter_map(|path| path.metadata().ok()).filter(|it| it.is_file());
    let progress = Progress::default();
    Ok(ui::with_progress_of(&progress, files.map(|file| file.len()).sum(), || {
        lanescope_import::open(path, &progress)
    })?)
}

/// For the verbs whose output does not list the losses. Call after reading, when the damage is known too.
pub fn mention_losses(trace: &Trace, path: &Path) {
    let reasons = trace.loss_reasons_so_far();
    if let Some(first) = reasons.first() {
        let more =
            if reasons.len() > 1 { format!(" (and {} more)", reasons.len() - 1) } else { String::new() };
        let run = ui::shell_word(path);
        ui::warn(
            &format!("the trace has losses: {first}{more}"),
            &format!("see them all with: lanescope report {run}"),
        );
    }
}
