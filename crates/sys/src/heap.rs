//! Tunes the C library's allocator.

/// Has the allocator keep some freed memory, rather than give it back to the kernel at once.
///
/// A reader allocates and frees a few megabytes for each block of a trace. By default each of these
/// is mapped and faulted in anew, which takes about as long as decoding the block.
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` only sets parameters, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
    }
}
