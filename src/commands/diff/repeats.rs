//! Tells a folder of repeated runs from the folder of one job, which has a file for each rank.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use lanescope_store::Trace;
use lanescope_terminal as terminal;

use crate::input;

/// An entry of the folder that is a trace by itself.
struct Part {
    path: PathBuf,
    /// Where the entry's files lie. It differs from `path` within an archive.
    on_disk: PathBuf,
    /// The host of the first process, or empty if the trace does not name it.
    host: String,
    ranks: BTreeSet<u32>,
    pid: Option<u32>,
    time_ns: Range<i64>,
}

/// Calls `digest` on each repeat under `path`, and returns at least one result. A path that is one
/// trace counts as one repeat.
pub fn digest_each<T>(
    path: &Path,
    mut digest: impl FnMut(&Trace, &Path) -> Result<T>,
) -> Result<Vec<T>> {
    let folder = input::on_disk(path)?;
    let is_run = !Trace::open_run(&folder).is_err_and(|error| error.is_not_a_run());
    let mut parts = Vec::new();
    let mut left_out = Vec::new();
    for on_disk in if is_run || !folder.is_dir() {
        Vec::new()
    } else {
        lanescope_ingest::entries(&folder)?
    } {
        let entry = path.join(on_disk.strip_prefix(&folder)?);
        match input::open(&entry) {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(lanescope_store::Error::is_no_trace) =>
            {
                left_out.push(entry)
            }
            opened => parts.push(Part::of(&opened?, entry, on_disk)),
        }
    }
    if parts.is_empty() || are_one_job(&parts, path)? {
        return Ok(vec![digest(&input::open(path)?, path)?]);
    }
    for entry in left_out {
        terminal::warn(
            &format!("{} is no trace, and was left out", entry.display()),
            "",
        );
    }
    // Each is opened a second time, so that only one is in memory at once.
    parts
        .iter()
        .map(|part| digest(&input::open(&part.path)?, &part.path))
        .collect()
}

impl Part {
    fn of(trace: &Trace, path: PathBuf, on_disk: PathBuf) -> Self {
        Self {
            path,
            on_disk,
            host: trace
                .processes()
                .first()
                .map(|process| process.host.clone())
                .unwrap_or_default(),
            ranks: trace
                .processes()
                .iter()
                .filter_map(|process| process.rank)
                .collect(),
            pid: trace.processes().first().map(|process| process.pid),
            time_ns: trace.start_ns()..trace.end_ns(),
        }
    }

    /// Whether this can be the folder that rocprofv3 makes for each host, and names after it.
    fn may_be_host_folder(&self) -> bool {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let is_named_for_host =
            self.host.is_empty() || name.split('.').next() == self.host.split('.').next();
        is_named_for_host && lanescope_ingest::is_host_folder(&self.on_disk)
    }

    /// Whether two different processes ran at the same time.
    ///
    /// Some tools count time from the start of each trace, so that all their traces seem to
    /// overlap. A trace that starts before its own length has passed is taken for one of those.
    fn ran_beside(&self, other: &Self) -> bool {
        let Range { start, end } = self.time_ns;
        self.pid != other.pid
            && start < other.time_ns.end
            && other.time_ns.start < end
            && start > end - start
    }
}

/// Decides whether the entries are parts of one job, or else repeats.
///
/// They are one job if they are the folders of its hosts, files with different ranks, the files of
/// one split output, or files that were recorded at the same time.
fn are_one_job(parts: &[Part], folder: &Path) -> Result<bool> {
    if let [only] = parts
        && lanescope_ingest::is_anchor(&only.on_disk)
    {
        return Ok(true);
    }
    if parts.len() > 1 && parts.iter().all(Part::may_be_host_folder) {
        // CSV files name no host, and the clocks of two hosts cannot show whether they ran at once.
        if parts.iter().any(|part| part.host.is_empty()) {
            terminal::warn(
                &format!(
                    "the subfolders of {} were taken for the hosts of one run",
                    folder.display()
                ),
                "if they are repeats, keep the folder that rocprofv3 made for the host within each",
            );
        }
        return Ok(true);
    }
    let are_files = parts.iter().all(|part| part.on_disk.is_file());
    let neighbours = || parts.iter().zip(&parts[1..]);
    let ranks: Vec<_> = parts.iter().flat_map(|part| &part.ranks).collect();
    if neighbours().any(|(a, b)| a.ranks != b.ranks && !a.ranks.is_empty() && !b.ranks.is_empty()) {
        if are_files && ranks.iter().collect::<BTreeSet<_>>().len() == ranks.len() {
            return Ok(true);
        }
        bail!(
            "{} holds neither one job nor repeats of one: its entries have different ranks\n  \
             fix: give each repeat a subfolder, with a file for each rank",
            folder.display()
        );
    }
    let is_split = neighbours().any(|(a, b)| lanescope_ingest::are_one_output(&a.path, &b.path));
    let ran_at_once =
        ranks.is_empty() && parts.len() > 1 && neighbours().all(|(a, b)| a.ran_beside(b));
    if are_files && ran_at_once {
        terminal::warn(
            &format!(
                "the files in {} were recorded at the same time, and count as one run",
                folder.display()
            ),
            "if they are repeats, give each a subfolder",
        );
    }
    Ok(are_files && (is_split || ran_at_once))
}
