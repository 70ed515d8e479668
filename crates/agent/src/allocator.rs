//! Rust aborts when an allocation fails, and a program may well run out of memory and carry on. So the
//! agent keeps a reserve, which costs nothing until it is touched, for the small things that it cannot do
//! without. What is taken from it is never given back.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const RESERVE_BYTES: usize = 8 << 20;

struct WithReserve {
    used: AtomicUsize,
    reserve: UnsafeCell<[u8; RESERVE_BYTES]>,
}

// SAFETY: each part of the reserve is handed out once.
unsafe impl Sync for WithReserve {}

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve { used: AtomicUsize::new(0), reserve: UnsafeCell::new([0; _]) };

// SAFETY: a block comes from the system or from an unused, aligned part of the reserve, and only the
// system's go back to it.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if !block.is_null() {
            return block;
        }
        let take = |used: usize| {
            used.checked_add(layout.size() + layout.align()).filter(|end| *end <= RESERVE_BYTES)
        };
        self.used.fetch_update(Relaxed, Relaxed, take).map_or(block, |used| {
            let start = self.reserve.get().cast::<u8>().wrapping_add(used);
            start.wrapping_add(start.align_offset(layout.align()))
        })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block.addr().wrapping_sub(self.reserve.get().addr()) >= RESERVE_BYTES {
            // SAFETY: the caller's promise, and the block is not from the reserve.
            unsafe { System.dealloc(block, layout) }
        }
    }
}
