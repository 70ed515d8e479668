//! How much of `/dev/shm` pools may take. Programs need it too: PyTorch's data loaders pass each
//! batch through it.

use std::path::Path;

use lanescope_sys::disk::Space;
use lanescope_sys::file::check_file_size_limit;
use rustix::fs;
use rustix::io::Errno;

use super::POOL_BYTES;

/// The reason for wanting more memory. The less the recording needs it, the more must be left to
/// the program.
#[derive(Clone, Copy)]
pub(super) enum Need {
    /// A small chunk for one more thread, which would otherwise wait for a save after every few
    /// events.
    Thread,
    /// A new pool, or the chunks that let a busy thread go on while others are saved.
    Pool,
    /// Chunks that absorb a burst of events, or a stall of the disk.
    Burst,
}

impl Need {
    fn bytes_left_free(self, total_bytes: u64) -> u64 {
        match self {
            Self::Thread => (total_bytes / 16).min(16 << 20),
            Self::Pool => (total_bytes / 4 * 3).min(128 << 20),
            Self::Burst => (total_bytes / 4 * 3).min(4 << 30),
        }
    }
}

/// No step of growth, and no new pool, takes more than this.
const MAX_STEP_BYTES: u64 = 256 << 10;

pub(super) fn has_room(folder: impl rustix::path::Arg, need: Need) -> Result<bool, Errno> {
    let is_enough =
        |space: Space| space.free_bytes > need.bytes_left_free(space.total_bytes) + MAX_STEP_BYTES;
    Ok(Space::of(folder)?.is_none_or(is_enough))
}

/// Fails with the reason if a new pool may not go into `folder`.
pub fn check_room(folder: &Path) -> Result<(), Errno> {
    check_file_size_limit(POOL_BYTES as u64)?;
    fs::access(folder, fs::Access::WRITE_OK)?;
    if has_room(folder, Need::Pool)? {
        Ok(())
    } else {
        Err(Errno::NOSPC)
    }
}
