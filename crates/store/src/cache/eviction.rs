//! Keeps a cache folder within its bounds. A reader that has a file open is not disturbed when the
//! file is removed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::SOURCE_FILE;

/// These bound the entries beside the newest. Those that were used longest ago go first.
const MAX_BYTES: u64 = 4 << 30;
const MAX_ENTRIES: usize = 256;
const MAX_AGE: Duration = Duration::from_secs(30 * 24 * 3600);
/// A draft that is still not locked after this time has lost its writer.
const TIME_TO_LOCK: Duration = Duration::from_secs(10);

pub fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// Returns the path of the trace that an entry was made from.
pub fn source_of(entry: &Path) -> Option<PathBuf> {
    fs::read(entry.join(SOURCE_FILE))
        .ok()
        .map(|bytes| OsString::from_vec(bytes).into())
}

fn age_of(path: &Path) -> Option<Duration> {
    let modified = path.metadata().ok()?.modified().ok()?;
    Some(modified.elapsed().unwrap_or_default())
}

/// Removes the drafts whose writers were interrupted or killed.
pub fn remove_abandoned_drafts(folder: &Path) {
    for path in children(folder).filter(|path| path.is_file()) {
        if age_of(&path).is_some_and(|age| age > TIME_TO_LOCK)
            && File::open(&path).is_ok_and(|draft| draft.try_lock_shared().is_ok())
        {
            _ = fs::remove_file(path);
        }
    }
}

/// Removes the abandoned drafts, the entries whose trace is gone or is that of `newest`, and the
/// entries beyond the bounds.
pub fn make_room_beside(newest: &Path) {
    let Some(folder) = newest.parent() else {
        return;
    };
    remove_abandoned_drafts(folder);
    let others = children(folder).filter(|path| path != newest && path.is_dir());
    let mut by_age: Vec<_> = others
        .filter_map(|path| Some((age_of(&path)?, path)))
        .collect();
    by_age.sort();
    let newest_source = source_of(newest);
    let mut kept_bytes = 0;
    let mut kept_entries = 0;
    for (age, path) in by_age {
        let bytes: u64 = children(&path)
            .filter_map(|file| file.metadata().ok())
            .map(|file| file.len())
            .sum();
        let is_of_use = match source_of(&path) {
            Some(source) => source.exists() && Some(source) != newest_source,
            // Another command may have just made it.
            None => age < TIME_TO_LOCK,
        };
        if is_of_use
            && age < MAX_AGE
            && kept_bytes + bytes <= MAX_BYTES
            && kept_entries < MAX_ENTRIES
        {
            kept_bytes += bytes;
            kept_entries += 1;
        } else {
            _ = fs::remove_dir_all(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn what_is_old_orphaned_stale_or_over_the_bound_goes() {
        let traces = tempfile::tempdir().unwrap();
        let cache = tempfile::tempdir().unwrap();
        let set_age = |path: &Path, hours: u64| {
            let time = SystemTime::now() - Duration::from_secs(hours * 3600);
            File::open(path).unwrap().set_modified(time).unwrap();
        };
        let entries = [
            ("newest", "a", MAX_BYTES * 2, 0),
            ("stale", "a", 1, 1),
            ("orphaned", "gone", 1, 1),
            ("large", "b", MAX_BYTES * 3 / 4, 2),
            ("too much", "c", MAX_BYTES / 2, 3),
            ("small", "d", 1, 4),
            ("old", "e", 1, 1000),
        ];
        for (name, trace, bytes, hours) in entries {
            let entry = cache.path().join(name);
            let source = traces.path().join(trace);
            fs::create_dir(&entry).unwrap();
            fs::write(&source, "").unwrap();
            fs::write(
                entry.join(SOURCE_FILE),
                source.as_os_str().as_encoded_bytes(),
            )
            .unwrap();
            File::create(entry.join("tables"))
                .unwrap()
                .set_len(bytes)
                .unwrap();
            set_age(&entry, hours);
        }
        fs::remove_file(traces.path().join("gone")).unwrap();
        let _locks = ["abandoned", "in the making"].map(|name| {
            let draft = File::create(cache.path().join(name)).unwrap();
            set_age(&cache.path().join(name), 1);
            (name != "abandoned").then(|| draft.lock().map(|()| draft))
        });

        make_room_beside(&cache.path().join("newest"));
        let mut left: Vec<_> = children(cache.path()).collect();
        left.sort();
        assert_eq!(
            left,
            ["in the making", "large", "newest", "small"].map(|name| cache.path().join(name))
        );
    }
}
