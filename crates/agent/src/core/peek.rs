//! Reads through the program's pointers, which may be null or wild. Each page is checked before it
//! is read, so a bad argument to a traced call does not make the agent fault.

use std::cell::Cell;
use std::ffi::c_char;
use std::ops::Range;

use crate::arch::system_call;

pub const PAGE_BYTES: usize = 4096;
/// If the first thread's stack has no limit, the C library counts all the way down to the heap as
/// part of it. Stacks are therefore taken to end after this many bytes.
const MAX_STACK_BYTES: usize = 256 << 20;

/// Has the kernel try to read the address. Given an invalid `how`, `rt_sigprocmask` reads the set
/// and then changes nothing. Sandboxes that forbid `process_vm_readv` allow this call.
pub fn kernel_can_read(address: usize) -> bool {
    // SAFETY: the kernel checks the pointer.
    let result = unsafe {
        system_call(
            libc::SYS_rt_sigprocmask,
            [usize::MAX, address & !7, 0, size_of::<u64>()],
        )
    };
    result == -(libc::EINVAL as isize)
}

thread_local!(static BOUNDS: Cell<Option<(usize, usize)>> = const { Cell::new(None) });

/// Tells [`thread_stack`] the size with which the calling thread was created, on x86-64. It then
/// need not ask the C library, which would call `malloc` and so give the thread an arena of 64 MB.
pub fn note_stack_size(bytes: usize) {
    /// The thread's descriptor lies at the top of its stack, and takes less than this.
    const DESCRIPTOR_BYTES: usize = 8 << 10;
    // SAFETY: the function has no preconditions.
    let top = unsafe { libc::pthread_self() } as usize;
    BOUNDS.set(Some((
        top - bytes.saturating_sub(DESCRIPTOR_BYTES).min(MAX_STACK_BYTES),
        top,
    )));
}

/// Returns the calling thread's stack, or an empty range if that cannot be told.
pub fn thread_stack() -> Range<usize> {
    // SAFETY: the attributes are filled before they are read, and destroyed after.
    let (low, high) = BOUNDS.get().unwrap_or_else(|| unsafe {
        let mut attributes = std::mem::zeroed();
        let mut start = std::ptr::null_mut();
        let mut size = 0;
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
            libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
            libc::pthread_attr_destroy(&mut attributes);
        }
        let bounds = (
            start.addr() + size.saturating_sub(MAX_STACK_BYTES),
            start.addr() + size,
        );
        BOUNDS.set(Some(bounds));
        bounds
    });
    low..high
}

/// Returns the part of the thread's stack that is in use. Most arguments lie there, and need no
/// system call to check them.
fn live_stack() -> Range<usize> {
    let stack = thread_stack();
    let here = (&raw const stack).addr();
    // A coroutine runs on a stack of its own.
    if stack.contains(&here) {
        here..stack.end
    } else {
        0..0
    }
}

fn is_readable(start: usize, len: usize) -> bool {
    let Some(end) = start.checked_add(len).filter(|_| start >= PAGE_BYTES) else {
        return false;
    };
    let stack = live_stack();
    stack.start <= start && end <= stack.end
        || (start & !(PAGE_BYTES - 1)..end)
            .step_by(PAGE_BYTES)
            .all(kernel_can_read)
}

/// Copies a value of the program's. `T` must be a type of C's, for which any bytes are valid.
pub fn value<T: Copy>(pointer: *const T) -> Option<T> {
    // SAFETY: the memory is readable.
    is_readable(pointer.addr(), size_of::<T>()).then(|| unsafe { pointer.read_unaligned() })
}

/// Borrows an array from the program, so the result must not outlive the call that the program is
/// in.
pub fn slice<'a, T: Copy>(pointer: *const T, len: usize) -> Option<&'a [T]> {
    let is_sound =
        pointer.is_aligned() && is_readable(pointer.addr(), len.checked_mul(size_of::<T>())?);
    // SAFETY: the memory is readable and aligned.
    is_sound.then(|| unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// Borrows a C string as [`slice`] does, up to `limit` bytes or the end of readable memory.
pub fn text<'a>(pointer: *const c_char, limit: usize) -> Option<&'a [u8]> {
    let start = pointer.cast::<u8>();
    let mut len = 0;
    while len < limit {
        let next = start.wrapping_add(len);
        let to_page_end = (PAGE_BYTES - next.addr() % PAGE_BYTES).min(limit - len);
        if !is_readable(next.addr(), to_page_end) {
            break;
        }
        // SAFETY: the memory is readable.
        let found = unsafe { libc::strnlen(next.cast(), to_page_end) };
        len += found;
        if found < to_page_end {
            // SAFETY: each of these bytes was found readable.
            return Some(unsafe { std::slice::from_raw_parts(start, len) });
        }
    }
    // SAFETY: each of these bytes was found readable.
    (len > 0).then(|| unsafe { std::slice::from_raw_parts(start, len) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_stop_where_memory_does() {
        // SAFETY: this maps two fresh pages, and then closes the second.
        let edge = unsafe {
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
            let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
            let edge = libc::mmap(std::ptr::null_mut(), 2 * page, protection, flags, -1, 0)
                .cast::<u8>()
                .add(page);
            libc::mprotect(edge.cast(), page, libc::PROT_NONE);
            edge.sub(4).write_bytes(b'a', 4);
            edge
        };
        assert_eq!(value(edge.wrapping_sub(4).cast::<u32>()), Some(0x6161_6161));
        assert_eq!(value(edge.wrapping_sub(3).cast::<u32>()), None);
        assert_eq!(text(edge.wrapping_sub(4).cast(), 100), Some(&b"aaaa"[..]));
        assert_eq!(text(c"abc".as_ptr(), 2), Some(&b"ab"[..]));
        assert_eq!(text(c"".as_ptr(), 2), Some(&b""[..]));
        for wild in [0, 8, edge.addr(), 0xdead_beef_0000, usize::MAX - 2] {
            assert_eq!(
                (value(wild as *const u64), text(wild as *const _, 9)),
                (None, None)
            );
        }
        assert_eq!(slice(&7_u64, usize::MAX / 4), None);
    }
}
