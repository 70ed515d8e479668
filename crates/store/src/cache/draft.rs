//! A file that is being written, and moves on to another disk when one is full.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use lanescope_format::run::disk::Reserve;
use lanescope_sys::file::write_all_at;
use tempfile::NamedTempFile;

use super::{Entry, TABLES_FILE, folders};

/// Up to this size a draft stays in memory, so that reading a small trace touches no disk.
const SMALL_BYTES: u64 = 1 << 20;
/// Where no disk has room, a draft may take this much memory: enough for 300 million spans.
const MAX_BYTES_IN_MEMORY: u64 = 1 << 30;
const COPY_BYTES: u64 = 1 << 20;

/// Where the bytes of a file are.
pub enum Storage {
    Disk { file: File, len: u64 },
    Memory(Vec<u8>),
}

impl Storage {
    pub fn len(&self) -> u64 {
        match self {
            Self::Disk { len, .. } => *len,
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub fn read(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        match self {
            Self::Disk { file, .. } => {
                let mut bytes = vec![0; len as usize];
                file.read_exact_at(&mut bytes, offset).map(|()| bytes)
            }
            Self::Memory(bytes) => Ok(bytes[offset as usize..][..len as usize].to_vec()),
        }
    }

    fn append(&mut self, more: &[u8]) -> io::Result<()> {
        match self {
            Self::Disk { file, len } => {
                // This fails under `ulimit -f`, where an ordinary write would raise a signal.
                write_all_at(file.as_fd(), more, *len)?;
                *len += more.len() as u64;
            }
            Self::Memory(bytes) => bytes.extend_from_slice(more),
        }
        Ok(())
    }
}

/// Makes a file in a cache folder. Its lock tells other commands that its writer still lives.
pub fn new_locked_file(folder: &Path) -> io::Result<NamedTempFile> {
    let file = NamedTempFile::new_in(folder)?;
    _ = file.as_file().try_lock();
    Ok(file)
}

pub struct Draft {
    storage: Storage,
    /// The name under which `storage` lies in a cache folder, unless it is in memory.
    name: Option<tempfile::TempPath>,
    /// The size at which it must move on.
    room: u64,
    untried_folders: Box<dyn Iterator<Item = PathBuf> + Send>,
}

impl Draft {
    pub fn new() -> Self {
        Self::trying(Box::new(folders()))
    }

    fn trying(untried_folders: Box<dyn Iterator<Item = PathBuf> + Send>) -> Self {
        Self {
            storage: Storage::Memory(Vec::new()),
            name: None,
            room: SMALL_BYTES,
            untried_folders,
        }
    }

    /// Returns the offset at which the bytes lie.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let offset = self.storage.len();
        let len = offset + bytes.len() as u64;
        while len > self.room || self.storage.append(bytes).is_err() {
            if !self.move_to_next_folder(len) {
                if len > MAX_BYTES_IN_MEMORY {
                    return Err(io::ErrorKind::StorageFull.into());
                }
                self.storage = Storage::Memory(self.storage.read(0, offset)?);
                self.name = None;
                self.room = MAX_BYTES_IN_MEMORY;
            }
        }
        Ok(offset)
    }

    /// Returns false if no folder is left that has room for `len` bytes.
    fn move_to_next_folder(&mut self, len: u64) -> bool {
        while let Some(folder) = self.untried_folders.next() {
            // Like a recording, the cache never takes the last of a disk.
            let room = Reserve::for_run_in(&folder).measure(&folder).headroom();
            if len <= room && self.move_to(&folder).is_ok() {
                self.room = room;
                return true;
            }
        }
        false
    }

    fn move_to(&mut self, folder: &Path) -> io::Result<()> {
        let (file, name) = new_locked_file(folder)?.into_parts();
        let mut copy = Storage::Disk { file, len: 0 };
        while copy.len() < self.storage.len() {
            copy.append(
                &self
                    .storage
                    .read(copy.len(), COPY_BYTES.min(self.storage.len() - copy.len()))?,
            )?;
        }
        self.storage = copy;
        self.name = Some(name);
        Ok(())
    }

    /// Gives the file its place in the entry, if there is one and it can. It is readable either way.
    pub fn finish(mut self, entry: Option<&Entry>) -> Storage {
        if let Some(entry) = entry.filter(|entry| entry.is_still_valid()) {
            if self.name.is_none() {
                self.move_to_next_folder(self.storage.len());
            }
            if let Some(name) = self.name {
                _ = entry.keep(name, TABLES_FILE);
            }
        }
        self.storage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_keeps_its_bytes_from_memory_over_two_disks_and_back() {
        let disks = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let folders =
            [disks[0].path(), Path::new("/nonexistent"), disks[1].path()].map(PathBuf::from);
        let mut draft = Draft::trying(Box::new(folders.into_iter()));
        let mut expected = Vec::new();
        for (step, files) in [[0, 0], [1, 0], [0, 1], [0, 0]].into_iter().enumerate() {
            let bytes = vec![step as u8; SMALL_BYTES as usize - 7];
            assert_eq!(draft.append(&bytes).unwrap(), expected.len() as u64);
            expected.extend(bytes);
            assert_eq!(
                disks
                    .each_ref()
                    .map(|disk| disk.path().read_dir().unwrap().count()),
                files
            );
            draft.room = draft.storage.len();
        }
        assert!(draft.finish(None).read(0, expected.len() as u64).unwrap() == expected);
    }
}
