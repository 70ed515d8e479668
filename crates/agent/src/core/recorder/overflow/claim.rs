//! A lock on a file that needs no open descriptor. A mapping keeps the file's `flock`, as it does
//! for a pool.

use std::ffi::c_void;
use std::fs::{File, TryLockError};
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::core::peek::PAGE_BYTES;

/// The lock lasts until this is dropped and the file is closed. There is no mapping if none could
/// be made.
pub struct Claim(Option<*mut c_void>);

// SAFETY: the mapping belongs to the whole process, and is never accessed.
unsafe impl Send for Claim {}

impl Claim {
    /// Returns `None` if another process has the lock. A file system that has no locks refuses
    /// nobody.
    pub fn of(file: &File) -> Option<Self> {
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return None;
        }
        // SAFETY: the mapping is new, at an address of the kernel's choice. The advice only keeps
        // it from forked children.
        let mapping = unsafe {
            mm::mmap(
                null_mut(),
                PAGE_BYTES,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
                file,
                0,
            )
            .inspect(|start| _ = mm::madvise(*start, PAGE_BYTES, Advice::LinuxDontFork))
        };
        Some(Self(mapping.ok()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: `of` made this mapping, and nothing refers to it.
        let _ = self.0.map(|start| unsafe { mm::munmap(start, PAGE_BYTES) });
    }
}
