//! Divides each thread's block of cheap thread-local memory among its users.
//!
//! Every part lies at a constant offset from the block. So a hot path that uses several finds the
//! block only once, though no user knows another's type. The block starts as zeros and is never
//! dropped, so it still works while the thread's destructors run.

use crate::arch::{self, THREAD_BLOCK_BYTES};

/// A stretch of the block that has one user.
#[derive(Clone, Copy)]
pub struct Part {
    pub offset: usize,
    bytes: usize,
}

pub const RECORDER: Part = Part {
    offset: 0,
    bytes: 176,
};
pub const MUTE: Part = RECORDER.followed_by(8);
pub const SIDE_STACK: Part = MUTE.followed_by(16);
/// The sources have all the rest, and divide it among themselves.
pub const SOURCES: Part = SIDE_STACK.followed_by(THREAD_BLOCK_BYTES - SIDE_STACK.end());

impl Part {
    const fn end(self) -> usize {
        self.offset + self.bytes
    }

    const fn followed_by(self, bytes: usize) -> Self {
        Self {
            offset: self.end(),
            bytes,
        }
    }

    pub const fn can_hold<T>(self) -> bool {
        size_of::<T>() <= self.bytes && align_of::<T>() <= 8
    }

    /// Returns the calling thread's copy of the part.
    ///
    /// # Safety
    /// The part must always be used as a `T`, and [be able to hold one](Self::can_hold). Zeros must
    /// be a valid `T`. `T` must not be `Sync`, so that the reference cannot leave its thread.
    #[inline(always)]
    pub unsafe fn get<T>(self) -> &'static T {
        // SAFETY: the part lies inside the block, which lives as long as the thread.
        unsafe { &*arch::thread_block().add(self.offset).cast() }
    }
}
