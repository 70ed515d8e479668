//! Tells a process image from its parent's, whose site ids and chunks mean nothing after a fork.
//!
//! The number lives in a page that the kernel wipes in every child. So even a fork that runs no handlers,
//! such as `_Fork` or a raw `clone`, cannot write into its parent's pool.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Holds the complement, so that a wiped page reads as a number that no image has.
#[repr(align(4096))]
struct Page(AtomicU32);

static PAGE: Page = Page(AtomicU32::new(0));

pub fn begin_next() {
    static LAST: AtomicU32 = AtomicU32::new(0);
    if LAST.load(Relaxed) == 0 && rustix::param::page_size() == size_of::<Page>() {
        // SAFETY: the page holds nothing else. Children inherit the advice.
        unsafe {
            libc::madvise((&raw const PAGE).cast_mut().cast(), size_of::<Page>(), libc::MADV_WIPEONFORK)
        };
    }
    PAGE.0.store(!(LAST.fetch_add(1, Relaxed) + 1), Relaxed);
}

/// Never 0.
#[inline(always)]
pub fn generation() -> u32 {
    !PAGE.0.load(Relaxed)
}

/// True in a child that has not begun an image of its own.
pub fn is_stale() -> bool {
    generation() == u32::MAX
}
