//! Looks below a folder that holds no trace itself. Profilers seldom write into the folder that
//! they are given: JAX adds `plugins/profile/DATE`, rocprof-sys a date, and rocprofv3 the host's
//! name.

use std::path::{Path, PathBuf};

use lanescope_model::LossCode;

use super::foreign::Foreign;
use super::{Input, file_name, folder};
use crate::collector::Collector;
use crate::{Error, Refusal, Result, rocprof, tables};

/// No profiler writes deeper than this below the folder that it is given.
const MAX_DEPTH: usize = 5;
/// The search gives up past this, since it was probably given a home folder or the like.
const MAX_ENTRIES: usize = 100_000;

/// A folder with traces in it.
struct TraceFolder {
    path: PathBuf,
    /// Whether its files are named by pid. rocprofv3 names them so by default, and then makes a
    /// folder for each host.
    is_host_of_job: bool,
}

#[derive(Default)]
struct Search {
    /// The runs that were found, and our exports of their tables.
    runs: Vec<PathBuf>,
    trace_folders: Vec<TraceFolder>,
    /// The first file in a format that we know and do not read.
    foreign: Option<(PathBuf, &'static Foreign)>,
    seen_entries: usize,
}

impl Search {
    fn below(root: &Path) -> Self {
        let mut search = Self::default();
        search.visit(root, 0);
        search
    }

    fn visit(&mut self, folder: &Path, depth: usize) {
        if depth > MAX_DEPTH || self.seen_entries > MAX_ENTRIES {
            return;
        }
        let entries = folder::entries(folder).unwrap_or_default();
        self.seen_entries += entries.len();
        let is_lane = |path: &PathBuf| {
            path.extension()
                .is_some_and(|extension| extension == lanescope_format::run::lane::EXTENSION)
        };
        if entries.iter().any(is_lane) || tables::is_export(folder) {
            return self.runs.push(folder.into());
        }
        for input in entries.iter().filter_map(|path| Input::open(path).ok()) {
            // The root has been read already, and held no trace.
            if input.looks_like_trace && depth > 0 {
                let is_host_of_job = rocprof::outputs::prefix(&input.name).parse::<u32>().is_ok();
                return self.trace_folders.push(TraceFolder {
                    path: folder.into(),
                    is_host_of_job,
                });
            }
            if let Some(foreign) = input.foreign.filter(|foreign| foreign.is_profile) {
                self.foreign.get_or_insert((input.path, foreign));
            }
        }
        entries
            .iter()
            .filter(|path| path.is_dir())
            .for_each(|path| self.visit(path, depth + 1));
    }
}

/// Returns the run at or below `root`, if there is just one and no other trace.
pub fn only_run(root: &Path) -> Option<PathBuf> {
    let mut search = Search::below(root);
    search
        .runs
        .pop()
        .filter(|_| search.runs.is_empty() && search.trace_folders.is_empty())
}

/// Whether the folder holds files as rocprofv3 writes them for one host of a job.
pub fn is_host_folder(folder: &Path) -> bool {
    let mut search = Search::default();
    search.visit(folder, 1);
    !is_dated(folder)
        && matches!(&search.trace_folders[..], [only] if only.is_host_of_job && only.path == folder)
}

/// Returns the files of the one recording below `root`, or of the newest if they are in dated
/// folders.
pub fn list(root: &Path, collector: &mut Collector) -> Result<Vec<Input>> {
    let search = Search::below(root);
    if !search.runs.is_empty() {
        let what = if search.runs.len() == 1 {
            "a run"
        } else {
            "several runs"
        };
        return Err(refuse_choice(root, what, &search.runs));
    }
    if search.seen_entries > MAX_ENTRIES {
        return Err(Error::unknown(root));
    }
    let paths: Vec<_> = search
        .trace_folders
        .iter()
        .map(|found| found.path.clone())
        .collect();
    let Some((last, others)) = paths.split_last() else {
        return Err(search.foreign.map_or_else(
            || Error::unknown(root),
            |(path, foreign)| foreign.refuse(&path),
        ));
    };
    let are_siblings = others.iter().all(|path| path.parent() == last.parent());
    if others.is_empty() || are_siblings && paths.iter().all(|path| is_dated(path)) {
        let reason = format!(
            "older recordings were left out for the newest, {}",
            last.display()
        );
        collector.lose(
            LossCode::NotRead,
            reason,
            others.len() as u64,
            "to read another, give its own folder",
        );
        return folder::list(last, collector);
    }
    if !are_siblings
        || !search
            .trace_folders
            .iter()
            .all(|found| found.is_host_of_job)
    {
        return Err(refuse_choice(root, "traces in several subfolders", &paths));
    }
    let mut inputs = Vec::new();
    for host in &paths {
        // Two hosts may have used the same pid.
        let with_host = |input: Input| Input {
            name: format!("{}/{}", file_name(host), input.name),
            ..input
        };
        inputs.extend(folder::list(host, collector)?.into_iter().map(with_host));
    }
    Ok(inputs)
}

/// Whether the name starts with a year, a month and a day, so that the newest of such names sorts
/// last.
fn is_dated(folder: &Path) -> bool {
    let digits: Vec<_> = file_name(folder)
        .bytes()
        .filter(|byte| !b"-_.".contains(byte))
        .take(8)
        .collect();
    digits.len() == 8 && digits.starts_with(b"20") && digits.iter().all(u8::is_ascii_digit)
}

fn refuse_choice(root: &Path, what: &str, choices: &[PathBuf]) -> Error {
    const MAX_SHOWN: usize = 5;
    let shown: Vec<_> = choices
        .iter()
        .take(MAX_SHOWN)
        .map(|path| path.display().to_string())
        .collect();
    let more = if choices.len() > MAX_SHOWN {
        ", ..."
    } else {
        ""
    };
    let one_of = if choices.len() > 1 { "one of " } else { "" };
    Error::Unknown(Refusal {
        path: root.into(),
        what: format!("is not a run, but a folder that holds {what}"),
        fix: format!("give {one_of}{}{more}", shown.join(", ")),
    })
}
