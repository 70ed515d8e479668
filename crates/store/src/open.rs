//! Opens whatever path a user gives: a run, another tool's trace, or an archive of either.

use std::path::{Path, PathBuf};

use lanescope_ingest::archive::{Archive, Unpacked};
use lanescope_ingest::run::Run;
use lanescope_ingest::{Header, size_on_disk};
use lanescope_launch::salvage::salvage;
use lanescope_model::Progress;
use lanescope_sys::cache;

use crate::cache::{Entry, FileStamp};
use crate::file::{TableFile, Writer};
use crate::trace::{Origin, Parts};
use crate::{Error, Result, Trace, clocks};

/// Opens a trace. The path may lead into an archive, as `repeats.zip/1.json` does.
///
/// Whatever dead processes of a run left on this host is saved into it first, and a run of several
/// hosts is read once to fit their clocks. Another tool's file is read now, unless the cache has
/// it.
pub fn open(path: &Path, progress: &Progress) -> Result<Trace> {
    let Some(Member { path, archive }) = Member::at(path, progress)? else {
        salvage_if_folder(path);
        return Ok(open_files(path, progress)?.into_trace(progress));
    };
    let parts = open_files(&path, progress).map_err(|error| match error {
        Error::Import(error) => Error::Import(archive.explain(error)),
        other => other,
    })?;
    Ok(Parts {
        archive: Some(archive),
        ..parts
    }
    .into_trace(progress))
}

/// Opens a run that other hosts may still be writing, whose clocks it is too early to fit.
pub fn open_without_fitting_clocks(folder: &Path) -> Result<Trace> {
    salvage_if_folder(folder);
    Trace::open_run(folder)
}

/// Returns where the files of `path` lie: in the cache if it is an archive or leads into one.
pub fn on_disk(path: &Path, progress: &Progress) -> Result<PathBuf> {
    let Some(Member { path, archive }) = Member::at(path, progress)? else {
        return Ok(path.into());
    };
    // The caller goes on to read the files, so they stay locked in the cache until this process
    // ends.
    std::mem::forget(archive);
    Ok(path)
}

fn salvage_if_folder(path: &Path) {
    if path.is_dir() {
        salvage(path);
    }
}

fn open_files(path: &Path, progress: &Progress) -> Result<Parts> {
    let entry = Entry::of(path);
    if let Some(file) = entry.as_ref().and_then(cached_tables) {
        let header = file.index.header.restore();
        if !is_wrongly_taken_for_ended(&header, path) {
            return Ok(Parts::of_file(header, file, path, entry));
        }
    }
    match open_run(path, progress) {
        Err(error) if error.is_not_a_run() => {
            let (header, file) = import(path, progress, entry.as_ref())?;
            Ok(Parts::of_file(header, file, path, entry))
        }
        opened => {
            let (header, run) = opened?;
            // A live run can end without a change to its files.
            let entry = entry
                .filter(|_| !is_live(&header))
                .and_then(|entry| entry.after_opening());
            Ok(Parts {
                header,
                origin: Origin::Run(run),
                file: None,
                entry,
                archive: None,
            })
        }
    }
}

fn is_live(header: &Header) -> bool {
    header.processes.iter().any(|process| process.is_running)
}

/// Only a process's own host can see that it still runs, and hosts may share a cache. So a hung job
/// may have been kept there as a dead one.
fn is_wrongly_taken_for_ended(cached: &Header, path: &Path) -> bool {
    cached.is_run
        && cached.processes.iter().any(|process| process.has_vanished)
        && Run::open(path, None).is_ok_and(|(header, _)| is_live(&header))
}

fn cached_tables(entry: &Entry) -> Option<TableFile> {
    let file = entry
        .tables()
        .find_map(|storage| TableFile::open(storage).ok())?;
    if !file
        .index
        .header
        .missing_binaries
        .iter()
        .all(FileStamp::is_current)
    {
        entry.remove();
        return None;
    }
    Some(file)
}

fn open_run(path: &Path, progress: &Progress) -> Result<(Header, Run)> {
    let (header, run) = Run::open(path, None)?;
    if header.clocks.is_empty() || run.has_fits() {
        return Ok((header, run));
    }
    let unfitted = Parts::of_run(header, run).into_trace(progress);
    let ties = clocks::find_ties(&unfitted, unfitted.processes().len())?;
    Ok(Run::open(path, Some(clocks::fit(&unfitted, vec![ties])))?)
}

fn import(path: &Path, progress: &Progress, entry: Option<&Entry>) -> Result<(Header, TableFile)> {
    progress.begin(size_on_disk(path));
    let mut writer = Writer::new();
    let header = lanescope_ingest::import(path, progress, &mut |batch| writer.add(batch))?;
    let file = writer.finish(&header, entry).map_err(Error::Cache)?;
    Ok((header, file))
}

pub(crate) fn build_from_run(
    header: &Header,
    run: &Run,
    progress: &Progress,
    entry: Option<&Entry>,
) -> Result<TableFile> {
    let mut writer = Writer::new();
    writer.add_run(run, &header.processes, progress)?;
    writer.finish(header, entry).map_err(Error::Cache)
}

pub(crate) fn build_from_path(
    path: &Path,
    progress: &Progress,
    entry: Option<&Entry>,
) -> Result<TableFile> {
    match open_run(path, progress) {
        Err(error) if error.is_not_a_run() => Ok(import(path, progress, entry)?.1),
        opened => opened.and_then(|(header, run)| build_from_run(&header, &run, progress, entry)),
    }
}

/// What an archive holds, or a part of that, unpacked in the cache.
struct Member {
    path: PathBuf,
    archive: Unpacked,
}

impl Member {
    /// Returns `None` unless the path is an archive or leads into one.
    fn at(path: &Path, progress: &Progress) -> Result<Option<Self>> {
        let Some((outer, archive)) = path
            .ancestors()
            .find_map(|outer| Some((outer, Archive::at(outer)?)))
        else {
            return Ok(None);
        };
        let cache = cache::on_disk("archives")
            .next()
            .ok_or(Error::NoFolderForArchive)?;
        progress.begin(size_on_disk(outer));
        let archive = archive.unpack(&cache, progress)?;
        let mut member = archive.content.clone();
        member.extend(path.components().skip(outer.components().count()));
        if !member.exists() {
            return Err(Error::NotInArchive {
                path: path.into(),
                archive: outer.into(),
            });
        }
        Ok(Some(Self {
            path: member,
            archive,
        }))
    }
}
