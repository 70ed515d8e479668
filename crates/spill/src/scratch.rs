//! A file that only grows, and that outlasts a full disk.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::RefUnwindSafe;

use lanescope_sys::file::write_all_at;
use tempfile::TempPath;

/// By default, bytes wait in memory until there are this many, so a small file touches no disk.
const BUFFER_BYTES: usize = 256 << 10;
/// Where no disk has room, a file may keep this much in memory.
const MAX_BYTES_IN_MEMORY: usize = 1 << 30;

/// An empty file on some disk, which a [`ScratchFile`] may move to.
pub struct Place {
    pub file: File,
    /// Its name, if it has one. The name is removed when this is dropped.
    pub path: Option<TempPath>,
    /// The size that the file must not pass.
    pub room_bytes: u64,
}

/// When a disk is full, the file moves on to the next place, and after the last it grows in memory.
pub struct ScratchFile {
    place: Option<Place>,
    /// How many bytes are in `place`. The rest are in `tail`.
    written_bytes: u64,
    tail: Vec<u8>,
    /// The tail is written once it is this long.
    buffer_bytes: usize,
    untried_places: Box<dyn Iterator<Item = Place> + Send + Sync + RefUnwindSafe>,
    /// Why the bytes are in memory, once every place has been tried.
    last_failure: Option<io::ErrorKind>,
}

impl Default for ScratchFile {
    /// Makes a file that has no name, in the temporary folder or else in a cache folder.
    fn default() -> Self {
        let folders = [std::env::temp_dir()]
            .into_iter()
            .chain(lanescope_sys::cache::on_disk("scratch"));
        let files = folders.filter_map(|folder| tempfile::tempfile_in(folder).ok());
        Self::new(files.map(|file| Place {
            file,
            path: None,
            room_bytes: u64::MAX,
        }))
    }
}

impl ScratchFile {
    /// Each of the places is made only when it is needed.
    pub fn new(
        places: impl Iterator<Item = Place> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        Self {
            place: None,
            written_bytes: 0,
            tail: Vec::new(),
            buffer_bytes: BUFFER_BYTES,
            untried_places: Box::new(places),
            last_failure: None,
        }
    }

    /// Makes a file that has no name, and that stays in memory until it has this size.
    pub fn in_memory_up_to(buffer_bytes: usize) -> Self {
        Self {
            buffer_bytes,
            ..Self::default()
        }
    }

    /// Takes a file that has been written already.
    pub fn of_file(file: File) -> io::Result<Self> {
        let written_bytes = file.metadata()?.len();
        let place = Some(Place {
            file,
            path: None,
            room_bytes: written_bytes,
        });
        Ok(Self {
            place,
            written_bytes,
            ..Self::new(std::iter::empty())
        })
    }

    pub fn size_bytes(&self) -> u64 {
        self.written_bytes + self.tail.len() as u64
    }

    /// Returns the offset at which the bytes lie.
    pub fn append(&mut self, bytes: &[u8]) -> io::Result<u64> {
        let offset = self.size_bytes();
        self.tail.extend_from_slice(bytes);
        if self.tail.len() >= self.buffer_bytes {
            self.write_tail();
        }
        match self.last_failure {
            Some(failure) if self.tail.len() > MAX_BYTES_IN_MEMORY => Err(failure.into()),
            _ => Ok(offset),
        }
    }

    pub fn read(&self, offset: u64, len: u64) -> io::Result<Vec<u8>> {
        if offset
            .checked_add(len)
            .is_none_or(|end| end > self.size_bytes())
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut bytes = vec![0; len as usize];
        let len_on_disk = self.written_bytes.saturating_sub(offset).min(len);
        let (from_disk, from_tail) = bytes.split_at_mut(len_on_disk as usize);
        if let Some(place) = &self.place {
            place.file.read_exact_at(from_disk, offset)?;
        }
        let start_in_tail = offset.saturating_sub(self.written_bytes) as usize;
        from_tail.copy_from_slice(&self.tail[start_in_tail..][..from_tail.len()]);
        Ok(bytes)
    }

    /// Reads the whole file, a piece at a time.
    pub fn pieces(&self) -> impl Iterator<Item = io::Result<Vec<u8>>> {
        let offsets = (0..self.size_bytes()).step_by(BUFFER_BYTES);
        offsets.map(|offset| {
            self.read(
                offset,
                (self.size_bytes() - offset).min(BUFFER_BYTES as u64),
            )
        })
    }

    /// Writes what is still in memory. Returns the file's name, if it has one and is whole.
    pub fn take_path(&mut self) -> Option<TempPath> {
        self.write_tail();
        self.place
            .as_mut()?
            .path
            .take()
            .filter(|_| self.tail.is_empty())
    }

    /// Removes the file's name, if it has one. It stays readable.
    pub fn unlink(&mut self) {
        self.place.iter_mut().for_each(|place| place.path = None);
    }

    fn write_tail(&mut self) {
        if self.last_failure.is_some() {
            return;
        }
        let mut outcome = match &self.place {
            Some(place) => self.write_tail_to(place),
            None => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        };
        while outcome.is_err()
            && let Some(next) = self.untried_places.next()
        {
            // The tail goes first, since that fails soonest where there is no room.
            outcome = self
                .write_tail_to(&next)
                .and_then(|()| self.copy_written_to(&next));
            if outcome.is_ok() {
                self.place = Some(next);
            }
        }
        self.last_failure = outcome.err().map(|error| error.kind());
        if self.last_failure.is_none() {
            self.written_bytes = self.size_bytes();
            self.tail.clear();
        }
    }

    fn write_tail_to(&self, place: &Place) -> io::Result<()> {
        if self.size_bytes() > place.room_bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        // This fails under `ulimit -f`, where an ordinary write would raise a signal.
        Ok(write_all_at(
            place.file.as_fd(),
            &self.tail,
            self.written_bytes,
        )?)
    }

    fn copy_written_to(&self, place: &Place) -> io::Result<()> {
        (0..self.written_bytes)
            .step_by(BUFFER_BYTES)
            .try_for_each(|offset| {
                let bytes = self.read(
                    offset,
                    (self.written_bytes - offset).min(BUFFER_BYTES as u64),
                )?;
                Ok(write_all_at(place.file.as_fd(), &bytes, offset)?)
            })
    }
}

impl io::Write for ScratchFile {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|_| bytes.len())
    }

    /// Does nothing, since what waits in memory can be read as well.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_may_begin_on_disk_and_end_in_memory() {
        let mut scratch = ScratchFile::in_memory_up_to(4);
        for piece in ["ab", "cde", "fg"] {
            scratch.append(piece.as_bytes()).unwrap();
        }
        assert_eq!(scratch.written_bytes, 5);
        for start in 0..=7 {
            for end in start..=7 {
                let bytes = scratch.read(start as u64, (end - start) as u64).unwrap();
                assert_eq!(bytes, b"abcdefg"[start..end]);
            }
        }
        assert!(scratch.read(6, 2).is_err());
    }

    #[test]
    fn bytes_survive_the_way_from_memory_over_two_disks_and_back() {
        let folder = tempfile::tempdir().unwrap();
        let piece_bytes = BUFFER_BYTES as u64 - 7;
        let path = folder.path().to_owned();
        let places = [3, 1, 5].into_iter().map(move |pieces| {
            let (file, path) = tempfile::NamedTempFile::new_in(&path).unwrap().into_parts();
            Place {
                file,
                path: Some(path),
                room_bytes: pieces * piece_bytes,
            }
        });
        let mut scratch = ScratchFile::new(places);
        for (piece, pieces_on_disk) in (0..).zip([0, 2, 2, 4, 4, 4, 4]) {
            let offset = scratch
                .append(&vec![piece as u8; piece_bytes as usize])
                .unwrap();
            assert_eq!(offset, piece * piece_bytes);
            let sizes = folder
                .path()
                .read_dir()
                .unwrap()
                .map(|file| file.unwrap().metadata().unwrap().len());
            assert_eq!(sizes.sum::<u64>(), pieces_on_disk * piece_bytes);
            for earlier in 0..=piece {
                let bytes = scratch.read(earlier * piece_bytes, piece_bytes).unwrap();
                assert!(bytes == vec![earlier as u8; piece_bytes as usize]);
            }
        }
        assert!(scratch.take_path().is_none());
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
