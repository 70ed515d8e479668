//! Reads the process's memory through pointers that may be wild, without a fault, a lock or the
//! heap.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::core::peek::{PAGE_BYTES, kernel_can_read};

/// A way to read memory, in which a bad address gives `None`.
pub trait Memory {
    fn read(&mut self, address: usize, into: &mut [u8]) -> Option<()>;

    fn bytes<const N: usize>(&mut self, address: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    fn word(&mut self, address: usize) -> Option<usize> {
        self.bytes(address).map(usize::from_ne_bytes)
    }
}

/// Reads what the calling thread is using, which nobody unmaps meanwhile. It remembers readable
/// pages, so it serves only one walk.
pub struct OwnMemory {
    live_stack: Range<usize>,
    /// The numbers of some pages that were found readable.
    pages: [usize; 64],
}

impl OwnMemory {
    /// `stack` is the thread's, if known. A coroutine or a signal handler may be running on
    /// another.
    pub fn new(stack: Range<usize>, stack_pointer: usize) -> Self {
        let live_stack = if stack.contains(&stack_pointer) {
            stack_pointer..stack.end
        } else {
            0..0
        };
        Self {
            live_stack,
            pages: [usize::MAX; _],
        }
    }

    fn has_page(&mut self, page: usize) -> bool {
        let known = &mut self.pages[page % 64];
        let is_readable = *known == page || page > 0 && kernel_can_read(page * PAGE_BYTES);
        *known = if is_readable { page } else { *known };
        is_readable
    }
}

impl Memory for OwnMemory {
    #[inline]
    fn read(&mut self, address: usize, into: &mut [u8]) -> Option<()> {
        let end = address.checked_add(into.len())?;
        let is_readable = self.live_stack.start <= address && end <= self.live_stack.end
            || (address / PAGE_BYTES..end.div_ceil(PAGE_BYTES)).all(|page| self.has_page(page));
        // SAFETY: the memory is readable, and any bytes will do. A sanitizer would check a call of
        // `memcpy`.
        let byte = |at: usize| unsafe { (at as *const u8).read_volatile() };
        is_readable.then(|| {
            into.iter_mut()
                .zip(address..)
                .for_each(|(into, at)| *into = byte(at))
        })
    }
}

/// Reads what another thread is using, and may unmap at any moment. The kernel makes copies of it,
/// of which the last few pages are cached.
pub struct SharedMemory {
    file: File,
    numbers: [usize; 16],
    pages: Vec<u8>,
}

impl SharedMemory {
    pub fn open() -> std::io::Result<Self> {
        // The process's file stops working when its first thread ends. The thread's own is the
        // second choice, because the parent of a process that has used it can spin in `wait` for
        // milliseconds while the kernel forgets it.
        let works = |file: &File| {
            file.read_exact_at(&mut [0], std::ptr::from_ref(file).addr() as u64)
                .is_ok()
        };
        let file = File::open("/proc/self/mem")
            .ok()
            .filter(works)
            .map_or_else(|| File::open("/proc/thread-self/mem"), Ok)?;
        let numbers = [usize::MAX; _];
        Ok(Self {
            file,
            numbers,
            pages: vec![0; numbers.len() * PAGE_BYTES],
        })
    }

    pub fn forget_copies(&mut self) {
        self.numbers.fill(usize::MAX);
    }

    fn page(&mut self, number: usize) -> Option<&[u8]> {
        let index = number % self.numbers.len();
        let page = &mut self.pages[index * PAGE_BYTES..][..PAGE_BYTES];
        if self.numbers[index] != number {
            self.numbers[index] = usize::MAX;
            self.file
                .read_exact_at(page, (number * PAGE_BYTES) as u64)
                .ok()?;
            self.numbers[index] = number;
        }
        Some(page)
    }
}

impl Memory for SharedMemory {
    fn read(&mut self, address: usize, into: &mut [u8]) -> Option<()> {
        let mut done = 0;
        while done < into.len() {
            let at = address.checked_add(done)?;
            let rest = &self.page(at / PAGE_BYTES)?[at % PAGE_BYTES..];
            let len = rest.len().min(into.len() - done);
            into[done..done + len].copy_from_slice(&rest[..len]);
            done += len;
        }
        Some(())
    }
}

/// Reads from a copy of one stretch of memory, and from nothing else.
pub struct CopiedMemory<'a> {
    start: usize,
    bytes: &'a [u8],
}

impl<'a> CopiedMemory<'a> {
    pub fn new(start: usize, bytes: &'a [u8]) -> Self {
        Self { start, bytes }
    }
}

impl Memory for CopiedMemory<'_> {
    fn read(&mut self, address: usize, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(
            self.bytes
                .get(address.checked_sub(self.start)?..)?
                .get(..into.len())?,
        );
        Some(())
    }
}
