//! The agent's heap, which is neither the program's `malloc` nor glibc's.
//!
//! A thread may wait for the saver while it holds the lock of the program's allocator. And glibc
//! gives each thread that calls it an arena of 64 MB of address space, which a program under
//! `ulimit -v` cannot spare.
//!
//! No call ever waits for another. There are several heaps, and a caller takes the first that is
//! not in use. So a signal handler that has interrupted an allocation goes on, and so does a child
//! that was forked during one.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::UnsafeCell;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use dlmalloc::Dlmalloc;
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::core::peek::PAGE_BYTES;

const HEAPS: usize = 8;
const RESERVE_BYTES: usize = 2 << 20;

/// Rust aborts when an allocation fails, and a program may well run out of memory and carry on. So
/// heaps can grow into this reserve, which costs no memory until it is touched.
#[repr(align(4096))]
struct Reserve(UnsafeCell<[u8; RESERVE_BYTES]>);

// SAFETY: each part of the reserve is handed out once.
unsafe impl Sync for Reserve {}

static RESERVE: Reserve = Reserve(UnsafeCell::new([0; _]));

impl Reserve {
    fn take(&self, bytes: usize) -> Option<*mut u8> {
        static USED: AtomicUsize = AtomicUsize::new(0);
        let advance = |used: usize| used.checked_add(bytes).filter(|end| *end <= RESERVE_BYTES);
        Some(
            self.0
                .get()
                .cast::<u8>()
                .wrapping_add(USED.fetch_update(Relaxed, Relaxed, advance).ok()?),
        )
    }

    fn overlaps(&self, start: *mut u8, bytes: usize) -> bool {
        let own_start = self.0.get().addr();
        start.addr() < own_start + RESERVE_BYTES && own_start < start.addr() + bytes
    }
}

/// The heaps' supply of pages: the kernel, or else the reserve.
struct Pages;

// SAFETY: what it hands out is zeroed, begins at a page, and belongs to nobody else.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, bytes: usize) -> (*mut u8, usize, u32) {
        let bytes = bytes.next_multiple_of(PAGE_BYTES);
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, at an address of the kernel's choice.
        let mapped =
            unsafe { mm::mmap_anonymous(null_mut(), bytes, protection, MapFlags::PRIVATE) };
        let start = mapped
            .ok()
            .map(<*mut _>::cast)
            .or_else(|| RESERVE.take(bytes));
        (start.unwrap_or_default(), bytes, 0)
    }

    fn remap(
        &self,
        _start: *mut u8,
        _old_bytes: usize,
        _new_bytes: usize,
        _can_move: bool,
    ) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, start: *mut u8, old_bytes: usize, new_bytes: usize) -> bool {
        self.free(start.wrapping_add(new_bytes), old_bytes - new_bytes)
    }

    fn free(&self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: the caller no longer uses these pages, and `alloc` mapped them.
        !RESERVE.overlaps(start, bytes) && unsafe { mm::munmap(start.cast(), bytes) }.is_ok()
    }

    fn can_release_part(&self, _flags: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

struct Heap {
    blocks: Mutex<Dlmalloc<Pages>>,
    /// A list of the blocks that were freed while the heap was in use. Each begins with the address
    /// of the next.
    freed_meanwhile: AtomicPtr<u8>,
}

impl Heap {
    const fn new() -> Self {
        Self {
            blocks: Mutex::new(Dlmalloc::new_with_allocator(Pages)),
            freed_meanwhile: AtomicPtr::new(null_mut()),
        }
    }

    /// Returns `None` if the heap is in use, or has no room and cannot grow.
    fn allocate(&self, bytes: usize, alignment: usize) -> Option<*mut u8> {
        let mut blocks = self.blocks.try_lock().ok()?;
        let is_any_freed = !self.freed_meanwhile.load(Relaxed).is_null();
        let mut freed = if is_any_freed {
            self.freed_meanwhile.swap(null_mut(), Acquire)
        } else {
            null_mut()
        };
        // SAFETY: the list holds blocks of this heap that nobody uses, and the alignment is a
        // layout's.
        unsafe {
            while !freed.is_null() {
                let next = freed.cast::<*mut u8>().read();
                blocks.c_free(std::mem::replace(&mut freed, next));
            }
            Some(blocks.malloc(bytes, alignment)).filter(|block| !block.is_null())
        }
    }

    /// # Safety
    /// The block must come from this heap's `allocate`, have room for an address, and be used no
    /// more.
    unsafe fn free(&self, block: *mut u8) {
        if let Ok(mut blocks) = self.blocks.try_lock() {
            // SAFETY: the block is this heap's, and is used no more.
            return unsafe { blocks.c_free(block) };
        }
        let _ = self
            .freed_meanwhile
            .fetch_update(Release, Relaxed, |first| {
                // SAFETY: the block is free and has room for an address, and a heap aligns every
                // block for one.
                unsafe { block.cast::<*mut u8>().write(first) };
                Some(block)
            });
    }
}

struct Heaps([Heap; HEAPS]);

#[global_allocator]
static ALLOCATOR: Heaps = Heaps([const { Heap::new() }; _]);

/// Returns the offset of the byte after a block's contents. That byte holds the index of the
/// block's heap, or [`HEAPS`] if the block has pages of its own.
fn owner_offset(layout: Layout) -> usize {
    layout.size().max(size_of::<*mut u8>())
}

// SAFETY: a block is as large and as aligned as was asked, and goes back to where it came from.
unsafe impl GlobalAlloc for Heaps {
    /// # Safety
    /// The layout's size must not be zero, as for any global allocator.
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = owner_offset(layout) + 1;
        let from_heap =
            |(index, heap): (usize, &Heap)| Some((index, heap.allocate(bytes, layout.align())?));
        let (owner, block) = match self.0.iter().enumerate().find_map(from_heap) {
            Some(found) => found,
            None if layout.align() <= PAGE_BYTES => {
                (HEAPS, dlmalloc::Allocator::alloc(&Pages, bytes).0)
            }
            None => return null_mut(),
        };
        if !block.is_null() {
            // SAFETY: the byte is the block's last.
            unsafe { block.add(owner_offset(layout)).write(owner as u8) };
        }
        block
    }

    /// # Safety
    /// `block` must have come from `alloc` with this layout, and must be used no more.
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` wrote the owner's byte for this layout, and the block is used no more.
        unsafe {
            match self
                .0
                .get(usize::from(block.add(owner_offset(layout)).read()))
            {
                Some(heap) => heap.free(block),
                None => _ = dlmalloc::Allocator::free(&Pages, block, owner_offset(layout) + 1),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heap_that_is_in_use_is_passed_over_and_takes_its_blocks_back_later() {
        let heaps = Heaps([const { Heap::new() }; _]);
        let layout = Layout::from_size_align(100, 64).unwrap();
        // SAFETY: each block is freed once, with its layout.
        unsafe {
            let first = heaps.alloc(layout);
            let in_use: Vec<_> = heaps
                .0
                .iter()
                .map(|heap| heap.blocks.lock().unwrap())
                .collect();
            let second = heaps.alloc(layout);
            assert!(!second.is_null() && second != first && second.addr().is_multiple_of(64));
            second.write_bytes(7, layout.size());
            heaps.dealloc(second, layout);
            heaps.dealloc(first, layout);
            drop(in_use);
            assert_eq!(heaps.alloc(layout), first);
        }
    }
}
