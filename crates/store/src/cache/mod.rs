//! Keeps what has been worked out about a trace between commands.
//!
//! Each trace has an *entry*: a folder that is named after the state of the trace's files and of
//! this binary, so that a stale one is never found. Entries lie in the user's private cache folder
//! and not in the trace, which may be read-only or a stranger's. A file gets there by a rename once
//! it is whole, so any number of commands may read and build at once, and none waits for another.

mod eviction;
mod fingerprint;

use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use lanescope_format::run::disk::Reserve;
use lanescope_model::shared_hash;
use lanescope_spill::{Place, ScratchFile};
use lanescope_sys::cache;
use lanescope_sys::file::{check_file_size_limit, write_all_at};
use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::{NamedTempFile, TempPath};

pub use self::fingerprint::FileStamp;
use self::fingerprint::Fingerprint;

const SUBFOLDER: &str = "traces";
const TABLES_FILE: &str = "tables";
/// Holds the trace's path, by which an entry is known to have outlived it.
const SOURCE_FILE: &str = "source";
/// A smaller trace is read again sooner than it is looked up.
const MIN_TRACE_BYTES: u64 = 64 << 10;

/// The folders that can take entries, the preferred one first. Each is made as it is reached.
fn folders() -> impl Iterator<Item = PathBuf> {
    cache::on_disk(SUBFOLDER)
}

/// Makes a file in each cache folder in turn. Its lock tells other commands that its writer lives.
fn drafts() -> impl Iterator<Item = NamedTempFile> {
    // Abandoned drafts may be what leaves no room for this one.
    let folders = folders().inspect(|folder| eviction::remove_abandoned_drafts(folder));
    let files = folders.filter_map(|folder| NamedTempFile::new_in(folder).ok());
    files.inspect(|file| _ = file.as_file().try_lock())
}

/// Begins a file of tables, which [`Entry::keep_tables`] can give its place.
pub fn new_draft() -> ScratchFile {
    ScratchFile::new(drafts().map(|draft| {
        let (file, path) = draft.into_parts();
        Place {
            file,
            room_bytes: room_bytes_at(&path),
            path: Some(path),
        }
    }))
}

/// Like a recording, the cache never takes the last of a disk.
fn room_bytes_at(path: &Path) -> u64 {
    Reserve::for_run_in(path).measure(path).headroom()
}

/// Whether some cache folder could keep a file of this size.
pub fn has_room_for(bytes: u64) -> bool {
    check_file_size_limit(bytes).is_ok() && folders().any(|folder| room_bytes_at(&folder) >= bytes)
}

/// Removes what the cache holds of the trace at this path.
pub fn forget(trace: &Path) {
    let source = crate::on_disk(trace, &Default::default())
        .ok()
        .and_then(|path| std::path::absolute(path).ok());
    let entries = cache::existing(SUBFOLDER).flat_map(|folder| eviction::children(&folder));
    for entry in entries.filter(|entry| source.is_some() && eviction::source_of(entry) == source) {
        _ = fs::remove_dir_all(entry);
    }
}

/// The place in the cache for one state of one trace. It need not exist yet.
#[derive(Clone)]
pub struct Entry {
    source: PathBuf,
    fingerprint: Fingerprint,
    name: String,
}

impl Entry {
    /// Returns `None` for a trace that is not worth caching, or whose changes could not be seen.
    pub fn of(trace: &Path) -> Option<Self> {
        let source = std::path::absolute(trace).ok()?;
        let fingerprint = Fingerprint::of(&source).filter(|files| {
            files.total_bytes() >= MIN_TRACE_BYTES && !files.could_miss_a_change()
        })?;
        // Another binary may read the trace differently, or lay the tables out differently.
        let binary = fs::metadata("/proc/self/exe").ok()?;
        let binary = (binary.len(), binary.modified().ok()?);
        let name = format!("{:016x}", shared_hash((&source, &fingerprint, binary)));
        Some(Self {
            source,
            fingerprint,
            name,
        })
    }

    /// Returns the entry of a run that has just been opened, which may have added names or clocks
    /// to it. Returns `None` if the recording itself changed meanwhile.
    pub fn after_opening(&self) -> Option<Self> {
        Self::of(&self.source).filter(|now| now.fingerprint.has_same_recording(&self.fingerprint))
    }

    /// Whether what was read from the trace since this entry was named still holds.
    fn is_still_valid(&self) -> bool {
        self.fingerprint.wait_until_settled()
            && Self::of(&self.source).is_some_and(|now| now.name == self.name)
    }

    fn existing_folders(&self) -> impl Iterator<Item = PathBuf> {
        cache::existing(SUBFOLDER)
            .map(|folder| folder.join(&self.name))
            .filter(|folder| folder.is_dir())
    }

    /// Whether an earlier command has read the trace as it is now.
    pub fn exists(&self) -> bool {
        self.existing_folders().next().is_some()
    }

    /// Notes that the trace has been read, where a folder can take the note.
    pub fn create(&self) {
        folders().find_map(|folder| self.create_in(&folder).ok());
    }

    fn create_in(&self, cache_folder: &Path) -> io::Result<PathBuf> {
        let folder = cache_folder.join(&self.name);
        if !folder.join(SOURCE_FILE).exists() {
            cache::prepare(&folder)?;
            write_small(
                &folder,
                SOURCE_FILE,
                self.source.as_os_str().as_encoded_bytes(),
            )?;
        }
        eviction::make_room_beside(&folder);
        Ok(folder)
    }

    /// Moves a draft into the entry on its own disk. Returns the entry's folder.
    fn keep(&self, draft: TempPath, name: &str) -> io::Result<PathBuf> {
        let folder = self.create_in(draft.parent().ok_or(io::ErrorKind::NotFound)?)?;
        draft.persist(folder.join(name))?;
        Ok(folder)
    }

    /// Opens the file of this name in each folder that has it, and counts that as a use.
    fn open(&self, name: &str) -> impl Iterator<Item = (PathBuf, File)> {
        self.existing_folders().filter_map(move |folder| {
            let file = File::open(folder.join(name)).ok()?;
            _ = File::open(&folder).and_then(|folder| folder.set_modified(SystemTime::now()));
            Some((folder, file))
        })
    }

    pub fn tables(&self) -> impl Iterator<Item = ScratchFile> {
        self.open(TABLES_FILE)
            .filter_map(|(_, file)| ScratchFile::of_file(file).ok())
    }

    /// Keeps a finished draft if it can. The draft stays readable either way.
    pub fn keep_tables(&self, draft: &mut ScratchFile) {
        if self.is_still_valid()
            && let Some(path) = draft.take_path()
        {
            _ = self.keep(path, TABLES_FILE);
        }
    }

    pub fn remove(&self) {
        self.existing_folders()
            .for_each(|folder| _ = fs::remove_dir_all(folder));
    }

    /// Removes tables that have turned out to be damaged.
    pub fn remove_tables(&self) {
        self.existing_folders()
            .for_each(|folder| _ = fs::remove_file(folder.join(TABLES_FILE)));
    }
}

fn write_small(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let draft = NamedTempFile::new_in(folder)?;
    write_all_at(draft.as_fd(), bytes, 0)?;
    draft.persist(folder.join(name))?;
    Ok(())
}

/// Reads the whole file, and leaves its position at the start.
fn checksum(mut file: &File) -> io::Result<[u8; 4]> {
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = vec![0; 1 << 16];
    file.rewind()?;
    while let len @ 1.. = io::Read::read(&mut file, &mut buffer)? {
        hasher.update(&buffer[..len]);
    }
    file.rewind()?;
    Ok(hasher.finalize().to_le_bytes())
}

/// See [`crate::Trace::cached_file`].
pub fn further_file(
    entry: Option<&Entry>,
    name: &str,
    mut write: impl FnMut(&File) -> io::Result<()>,
) -> io::Result<File> {
    let checksum_name = format!("{name}.crc");
    let is_sound = |(folder, file): &(PathBuf, File)| {
        fs::read(folder.join(&checksum_name))
            .is_ok_and(|kept| checksum(file).is_ok_and(|crc| kept == crc))
    };
    if let Some((_, file)) = entry
        .into_iter()
        .flat_map(|entry| entry.open(name))
        .find(is_sound)
    {
        return Ok(file);
    }
    for draft in drafts() {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        match write(draft.as_file()) {
            Err(error) if matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                continue;
            }
            outcome => outcome?,
        }
        let (file, path) = draft.into_parts();
        let crc = checksum(&file)?;
        if let Some(entry) = entry.filter(|entry| entry.is_still_valid()) {
            _ = entry
                .keep(path, name)
                .and_then(|folder| write_small(&folder, &checksum_name, &crc));
        }
        return Ok(file);
    }
    let mut in_memory = File::from(memfd_create(name, MemfdFlags::CLOEXEC)?);
    write(&in_memory)?;
    in_memory.rewind()?;
    Ok(in_memory)
}
