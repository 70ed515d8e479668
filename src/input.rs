//! Opens the trace that a reading verb was given.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lanescope_analysis::clocks;
use lanescope_ingest::archive::{Archive, Unpacked};
use lanescope_launch::salvage::salvage;
use lanescope_model::Progress;
use lanescope_store::{Error, Trace};
use lanescope_sys::cache;
use lanescope_terminal as terminal;

use crate::ui;

/// The path may lead into an archive, as `repeats.zip/1.json` does.
pub fn open(path: &Path) -> Result<Trace> {
    let Some(Member { path, archive }) = Member::at(path)? else {
        return with_fitted_clocks(glance(path)?, path);
    };
    let trace = match Trace::open_run(&path) {
        Err(Error::NotARun(_)) => import(&path).map_err(|error| archive.explain(error))?,
        opened => with_fitted_clocks(opened?, &path)?,
    };
    Ok(trace.with_losses(&archive.losses))
}

/// Where the files of `path` lie: in the cache if it is an archive or leads into one, and otherwise at `path`.
pub fn on_disk(path: &Path) -> Result<PathBuf> {
    Ok(Member::at(path)?.map_or_else(|| path.into(), |member| member.path))
}

fn with_fitted_clocks(trace: Trace, path: &Path) -> Result<Trace> {
    fit_clocks(trace, path, |trace| {
        Ok(vec![ui::with_progress(trace, || {
            clocks::find_ties(trace, trace.processes().len())
        })?])
    })
}

/// What an archive holds, or a part of that, in the cache.
struct Member {
    path: PathBuf,
    archive: &'static Unpacked,
}

impl Member {
    /// Returns `None` unless the path is an archive or leads into one.
    fn at(path: &Path) -> Result<Option<Self>> {
        let Some((outer, archive)) = path
            .ancestors()
            .find_map(|outer| Some((outer, Archive::at(outer)?)))
        else {
            return Ok(None);
        };
        let cache = cache::on_disk("archives").next().context(
            "there is no private folder to unpack the archive into\n  fix: set XDG_CACHE_HOME to a folder of your own",
        )?;
        let progress = Progress::default();
        let size_bytes = lanescope_ingest::size_on_disk(outer);
        let unpacked =
            ui::with_progress_of(&progress, size_bytes, || archive.unpack(&cache, &progress))?;
        // A run's files are read on each pass over it, so they stay locked in the cache until this process ends.
        let archive = Box::leak(Box::new(unpacked));
        let mut member = archive.content.clone();
        member.extend(path.strip_prefix(outer)?);
        ensure!(
            member.exists(),
            "{} is not in the archive\n  fix: give {}",
            path.display(),
            outer.display()
        );
        Ok(Some(Self {
            path: member,
            archive,
        }))
    }
}

/// A run of several hosts is read once to fit their clocks, unless it has kept the fits.
pub fn fit_clocks(
    trace: Trace,
    path: &Path,
    find_ties: impl FnOnce(&Trace) -> Result<Vec<clocks::Ties>>,
) -> Result<Trace> {
    if !clocks::needs_fits(&trace) {
        return Ok(trace);
    }
    Ok(Trace::open_run_with(
        path,
        clocks::fit(&trace, find_ties(&trace)?),
    )?)
}

/// Whatever dead processes of the run left on this host is saved into it first.
pub fn glance(path: &Path) -> Result<Trace> {
    if path.exists() && !path.is_dir() {
        return Ok(import(path)?);
    }
    salvage(path);
    match Trace::open_run(path) {
        Err(Error::NotARun(_)) => Ok(import(path)?),
        opened => Ok(opened?),
    }
}

fn import(path: &Path) -> lanescope_ingest::Result<Trace> {
    let progress = Progress::default();
    ui::with_progress_of(&progress, lanescope_ingest::size_on_disk(path), || {
        lanescope_ingest::open(path, &progress).map(Trace::new)
    })
}

/// For the verbs whose output does not list the losses. Call after reading, when the damage is known too.
pub fn mention_losses(trace: &Trace, path: &Path) {
    let reasons = trace.loss_reasons_so_far();
    if let Some(first) = reasons.first() {
        let more = if reasons.len() > 1 {
            format!(" (and {} more)", reasons.len() - 1)
        } else {
            String::new()
        };
        let run = terminal::shell_word(path);
        terminal::warn(
            &format!("the trace has losses: {first}{more}"),
            &format!("see them all with: lanescope report {run}"),
        );
    }
}
