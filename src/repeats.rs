//! Tells a folder of repeated runs from the folder of one job, which has a file for each rank.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use lanescope_trace::Trace;

use crate::{input, ui};

/// Visits each repeat, and at least one.
pub fn each(path: &Path, mut visit: impl FnMut(&Trace, &Path) -> Result<()>) -> Result<()> {
    let is_run = |path: &Path| !matches!(Trace::open_run(path), Err(lanescope_trace::Error::NotARun(_)));
    if is_run(path) || !path.is_dir() {
        return visit(&input::open(path)?, path);
    }
    let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    entries.retain(|entry| entry.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    entries.sort();

    let (mut left_out, mut first, mut repeats) = (Vec::new(), None::<(Trace, &PathBuf)>, 0);
    for entry in &entries {
        let Some(trace) = open_if_trace(entry)? else {
            left_out.push(entry);
            continue;
        };
        repeats += 1;
        match first.take() {
            None if repeats == 1 => {
                first = Some((trace, entry));
                continue;
            }
            Some((first, file))
                if file.is_file() && entry.is_file() && are_one_job([(&first, file), (&trace, entry)]) =>
            {
                return visit(&open_job(path)?, path);
            }
            Some((first, entry)) => visit(&first, entry)?,
            None => {}
        }
        visit(&trace, entry)?;
    }
    match first {
        Some((only, entry)) if entry.is_dir() => visit(&only, entry)?,
        _ if repeats < 2 => return visit(&input::open(path)?, path),
        _ => {}
    }
    for entry in left_out {
        ui::warn(&format!("{} is no trace, and was left out", entry.display()), "");
    }
    Ok(())
}

fn open_if_trace(path: &Path) -> Result<Option<Trace>> {
    match input::open(path) {
        Err(error) if matches!(error.downcast_ref(), Some(lanescope_import::Error::Unknown(_))) => Ok(None),
        opened => opened.map(Some),
    }
}

/// Two ranks, two processes that ran at once, or two files of one process's output.
fn are_one_job(files: [(&Trace, &PathBuf); 2]) -> bool {
    let [(a, a_path), (b, b_path)] = files;
    if lanescope_import::are_one_output(a_path, b_path) {
        return true;
    }
    let (Some(first), Some(second)) = (a.processes().first(), b.processes().first()) else { return false };
    match first.rank.zip(second.rank) {
        Some(_) => !a.processes().iter().any(|process| process.rank == second.rank),
        None => {
            first.pid != second.pid
                && a.start_ns() < b.end_ns()
                && b.start_ns() < a.end_ns()
                && !is_rebased(a)
        }
    }
}

/// Some tools count from the start of each trace, so that all their traces seem to run at once.
fn is_rebased(trace: &Trace) -> bool {
    trace.start_ns() <= trace.end_ns() - trace.start_ns()
}

fn open_job(folder: &Path) -> Result<Trace> {
    let trace = input::open(folder)?;
    let mut ranks = BTreeSet::new();
    if let Some(twice) =
        trace.processes().iter().filter_map(|process| process.rank).find(|rank| !ranks.insert(*rank))
    {
        bail!(
            "{} holds several ranks, and rank {twice} more than once\n  fix: give each repeat a subfolder",
            folder.display()
        );
    }
    Ok(trace)
}
