//! Keeps indexes between runs of the viewer, in a private folder. They stay out of the trace's own, since a trace may
//! be read-only, or a stranger's.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use lanescope_analysis::{Error, Result};
use lanescope_model::shared_hash;
use lanescope_store::Trace;

use crate::Index;

/// Beside the newest index. Those that were opened longest ago go first.
const MAX_BYTES: u64 = 2 << 30;
/// A draft that is not locked after this has lost its builder.
const TIME_TO_LOCK: Duration = Duration::from_secs(10);
/// Of a trace's folders.
const MAX_DEPTH: usize = 4;
const EXTENSION: &str = "index";

#[derive(PartialEq, Eq)]
pub struct Key {
    file_name: String,
    fingerprint: u64,
}

impl Key {
    /// For the files at and under `sources` as they are now, and this binary. `trace` is canonical.
    pub fn of(trace: &Path, sources: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut files = Vec::new();
        sources
            .into_iter()
            .chain(["/proc/self/exe".into()])
            .for_each(|path| add_files(&path, MAX_DEPTH, &mut files));
        files.sort();
        Self {
            file_name: format!("{:016x}.{EXTENSION}", shared_hash(trace)),
            fingerprint: shared_hash(files),
        }
    }
}

fn add_files(path: &Path, depth: usize, files: &mut Vec<(PathBuf, u64, [i64; 4])>) {
    match path.metadata() {
        Ok(it) if it.is_file() => files.push((
            path.into(),
            it.len(),
            [it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()],
        )),
        Ok(_) if depth > 0 => entries(path).for_each(|entry| add_files(&entry, depth - 1, files)),
        _ => {}
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

pub fn load(folder: &Path, key: &Key) -> Option<Index> {
    let file = File::open(folder.join(&key.file_name)).ok()?;
    let _ = file.set_modified(SystemTime::now());
    Index::open(file, key.fingerprint)
}

/// A failure to write there is an [`Error::Output`].
pub fn build(folder: &Path, key: &Key, trace: &Trace) -> Result<Index> {
    let path = folder.join(&key.file_name);
    let _ = fs::remove_file(&path);
    make_room(folder);
    let draft = tempfile::NamedTempFile::new_in(folder).map_err(Error::Output)?;
    let _ = draft.as_file().try_lock();
    let index = Index::build(
        trace,
        draft.as_file().try_clone().map_err(Error::Output)?,
        key.fingerprint,
    )?;
    // A live run can end without a change to its files.
    if !trace.processes().iter().any(|process| process.is_running) {
        // Or a power cut could leave zeros, which read as events.
        draft.as_file().sync_data().map_err(Error::Output)?;
        draft
            .persist(path)
            .map_err(|failure| Error::Output(failure.error))?;
    }
    Ok(index)
}

fn make_room(folder: &Path) {
    let files = entries(folder).filter_map(|path| {
        let metadata = path.metadata().ok()?;
        Some((
            metadata.modified().ok()?.elapsed().unwrap_or_default(),
            metadata.len(),
            path,
        ))
    });
    let (mut files, mut kept_bytes) = (Vec::from_iter(files), 0);
    files.sort();
    for (age, bytes, path) in files {
        let is_wanted = if path.extension().is_some_and(|it| it == EXTENSION) {
            kept_bytes += bytes;
            kept_bytes <= MAX_BYTES
        } else {
            age < TIME_TO_LOCK
                || File::open(&path).is_ok_and(|draft| draft.try_lock_shared().is_err())
        };
        if !is_wanted {
            let _ = fs::remove_file(path);
        }
    }
}
