//! Allocates and frees the pages of a sparse mapping. This needs no descriptor, so it still works
//! after the program has changed its user or its root folder, or has used up its descriptors.

use std::sync::atomic::AtomicU32;

use rustix::io::Errno;
use rustix::mm::{self, Advice};
use rustix::thread::futex::{self, WakeOp, WakeOpCmp};

/// Makes sure that the bytes from `start`, which is aligned to four, can be touched. Their values
/// stay as they are.
///
/// The kernel is asked to add 0 to a word of each page. If the file system has no room for the
/// page, the call fails where an access of our own would raise SIGBUS. `MADV_POPULATE_WRITE` does
/// the same, but only from Linux 5.14.
pub fn allocate(start: *const u8, bytes: usize) -> Result<(), Errno> {
    let page_bytes = rustix::param::page_size();
    let later_pages =
        ((start.addr() + 1).next_multiple_of(page_bytes)..start.addr() + bytes).step_by(page_bytes);
    let no_waiters = AtomicU32::new(0);
    for address in [start.addr()].into_iter().chain(later_pages) {
        // SAFETY: the word lies in the pool, all of which is interior-mutable, and only the kernel
        // accesses it here.
        let word = unsafe { &*start.with_addr(address).cast::<AtomicU32>() };
        futex::wake_op(
            &no_waiters,
            futex::Flags::PRIVATE,
            0,
            0,
            word,
            WakeOp::Add,
            WakeOpCmp::Eq,
            0,
            0,
        )?;
    }
    Ok(())
}

/// Frees the pages that lie wholly within the bytes from `start`. Where the file system cannot,
/// they stay allocated.
///
/// # Safety
/// The bytes must be mapped, and nothing may touch them until they have been [allocated](allocate)
/// again.
pub unsafe fn release(start: *mut u8, bytes: usize) {
    let page_bytes = rustix::param::page_size();
    let first = start.addr().next_multiple_of(page_bytes);
    let whole_bytes = (start.addr() + bytes).saturating_sub(first) / page_bytes * page_bytes;
    // SAFETY: these pages lie within the mapped bytes, which nothing touches until they are
    // allocated again.
    let _ = unsafe {
        mm::madvise(
            start.with_addr(first).cast(),
            whole_bytes,
            Advice::LinuxRemove,
        )
    };
}
