//! Tells whether a trace's files are still as they were, without reading them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use lanescope_ingest::run::is_derived_file;
use serde::{Deserialize, Serialize};

/// Importers look no deeper into a trace's folder than this.
const MAX_DEPTH: usize = 8;
/// A folder with more entries is hardly one trace, and is not worth the time that listing it takes.
const MAX_FILES: usize = 1 << 20;
/// The longest that a file system's clock stands still, on most and on those of whole seconds.
const FINE_TICK: Duration = Duration::from_millis(10);
const COARSE_TICK: Duration = Duration::from_secs(2);

/// What the file system says of one file.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileStamp {
    #[serde(with = "path_as_bytes")]
    pub path: PathBuf,
    /// `None` for a file that is missing.
    state: Option<FileState>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct FileState {
    len: u64,
    inode: u64,
    /// Seconds and nanoseconds since the epoch. A tool can set the time of modification back, but
    /// not that of the last change.
    modified: (i64, i64),
    changed: (i64, i64),
}

/// serde refuses a path that is not UTF-8, but takes any `OsString`.
mod path_as_bytes {
    use std::ffi::OsString;
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        path.as_os_str().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        OsString::deserialize(deserializer).map(PathBuf::from)
    }
}

impl FileStamp {
    pub fn of(path: PathBuf) -> Self {
        Self {
            state: path.metadata().ok().as_ref().map(FileState::of),
            path,
        }
    }

    pub fn is_current(&self) -> bool {
        *self == Self::of(self.path.clone())
    }
}

impl FileState {
    fn of(metadata: &std::fs::Metadata) -> Self {
        Self {
            len: metadata.len(),
            inode: metadata.ino(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Some file systems keep only whole seconds, or even ones.
    fn has_coarse_times(&self) -> bool {
        self.changed.1 == 0
    }

    /// Whether the file changed so lately that another change could still get the same time.
    fn is_unsettled(&self) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let tick = if self.has_coarse_times() {
            COARSE_TICK
        } else {
            FINE_TICK
        };
        let since_epoch = Duration::new(seconds.max(0).cast_unsigned(), nanoseconds as u32);
        (SystemTime::UNIX_EPOCH + since_epoch)
            .elapsed()
            .is_ok_and(|age| age < tick)
    }
}

/// The stamps of all files of a trace, in order of their paths.
#[derive(Clone, Hash)]
pub struct Fingerprint(Vec<FileStamp>);

impl Fingerprint {
    /// Returns `None` for what cannot be told apart from a later version of it, such as a pipe.
    pub fn of(trace: &Path) -> Option<Self> {
        if !trace.is_file() && !trace.is_dir() {
            return None;
        }
        let roots = if trace.is_dir() {
            [trace.into()].into()
        } else {
            lanescope_ingest::paths_of(trace)
        };
        let mut unvisited: Vec<_> = roots.into_iter().map(|path| (path, 0)).collect();
        let mut stamps = Vec::new();
        let mut visited = 0;
        while let Some((path, depth)) = unvisited.pop() {
            visited += 1;
            match path.metadata() {
                _ if visited > MAX_FILES => return None,
                Ok(metadata) if metadata.is_dir() => {
                    let entries = path.read_dir().into_iter().flatten().flatten();
                    let within_reach = entries.filter(|_| depth < MAX_DEPTH);
                    unvisited.extend(within_reach.map(|entry| (entry.path(), depth + 1)));
                }
                Ok(metadata) => stamps.push(FileStamp {
                    path,
                    state: Some(FileState::of(&metadata)),
                }),
                Err(_) => {}
            }
        }
        stamps.sort_unstable();
        Some(Self(stamps))
    }

    pub fn total_bytes(&self) -> u64 {
        self.states().map(|state| state.len).sum()
    }

    /// Returns whether any further change would show in the stamps. It waits for that where it
    /// takes only a moment, as it does when a small trace is read right after it was written.
    pub fn wait_until_settled(&self) -> bool {
        let is_settled = || !self.states().any(FileState::is_unsettled);
        is_settled() || {
            std::thread::sleep(FINE_TICK);
            is_settled()
        }
    }

    /// Whether a file could be rewritten while it is read, and keep its stamp. Such a trace may
    /// look settled by the time that reading ends, so this is asked before it begins. The files
    /// that readers add are replaced whole, and so get another inode.
    pub fn could_miss_a_change(&self) -> bool {
        let recorded = self.0.iter().filter(|stamp| !is_derived_file(&stamp.path));
        recorded
            .filter_map(|stamp| stamp.state)
            .any(|state| state.has_coarse_times() && state.is_unsettled())
    }

    fn states(&self) -> impl Iterator<Item = &FileState> {
        self.0.iter().filter_map(|stamp| stamp.state.as_ref())
    }

    /// Whether the two differ at most in the files that opening a run adds to it.
    pub fn has_same_recording(&self, other: &Self) -> bool {
        let is_recorded = |stamp: &&FileStamp| !is_derived_file(&stamp.path);
        self.0
            .iter()
            .filter(is_recorded)
            .eq(other.0.iter().filter(is_recorded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_seconds_tell_versions_apart_only_once_they_have_passed() {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        let could_miss_a_change = |changed| {
            let state = FileState {
                len: 1,
                inode: 1,
                modified: changed,
                changed,
            };
            let stamp = FileStamp {
                path: "results.db".into(),
                state: Some(state),
            };
            Fingerprint(vec![stamp]).could_miss_a_change()
        };
        assert!(could_miss_a_change((now, 0)));
        assert!(!could_miss_a_change((now - 3, 0)));
        assert!(!could_miss_a_change((now, 1)));
    }
}
