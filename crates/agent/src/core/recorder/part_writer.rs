//! Writes the last [part](lanescope_format::run::parts) of a lane, and begins the next.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;

use lanescope_format::pool::Pool;
use lanescope_format::pool::saver::{Store, Tail};
use lanescope_format::run::parts::LaneParts;
use lanescope_sys::file::write_all_at;
use rustix::io::Errno;

pub struct PartWriter {
    pub path: PathBuf,
    /// The offset in the lane at which this part begins.
    pub offset: u64,
    /// The file is open only during a save, since the next may be another thread's, with another
    /// descriptor table.
    file: Option<File>,
}

/// A part that a thread keeps open between its saves. Writing can then go on when the part can no
/// longer be opened, as after `setuid` or `chroot`, or once the run has been moved.
pub struct OpenPart {
    offset: u64,
    file: File,
}

impl OpenPart {
    /// Shows what has been written to the other hosts of an NFS, which happens whenever a
    /// descriptor is closed.
    pub fn publish(&self) {
        drop(self.file.try_clone());
    }
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

impl PartWriter {
    /// Takes up a part that begins at the lane's end.
    pub fn at_end(parts: &LaneParts, pool: &Pool) -> Self {
        pool.begin_part();
        Self {
            path: parts.part_path(pool.lane_length()),
            offset: pool.lane_length(),
            file: None,
        }
    }

    /// Makes a part at the lane's end, and commits its `first_blocks`.
    pub fn begin(parts: &LaneParts, pool: &Pool, first_blocks: &[u8]) -> io::Result<Self> {
        let path = parts.part_path(pool.lane_length());
        let file = File::create(&path)?;
        write_all_at(file.as_fd(), first_blocks, 0).inspect_err(|_| _ = fs::remove_file(&path))?;
        let writer = Self {
            file: Some(file),
            ..Self::at_end(parts, pool)
        };
        pool.commit(first_blocks.len() as u64);
        Ok(writer)
    }

    pub fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno> {
        let file = match &self.file {
            Some(file) => file,
            None => {
                let opened = File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(&self.path);
                self.file.insert(opened.map_err(errno)?)
            }
        };
        Tail {
            file: file.as_fd(),
            start: self.offset,
        }
        .write(block, offset)
    }

    /// Hands the open file to the caller, who may keep it for its next save.
    pub fn take_file(&mut self) -> Option<OpenPart> {
        self.file.take().map(|file| OpenPart {
            offset: self.offset,
            file,
        })
    }

    /// Uses a file that this thread has kept, if it is still the last part.
    pub fn reuse_file(&mut self, kept: Option<OpenPart>) {
        self.file = kept
            .filter(|kept| kept.offset == self.offset)
            .map(|kept| kept.file);
    }
}
