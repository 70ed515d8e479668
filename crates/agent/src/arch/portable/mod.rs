//! For processors that have no module of their own: the monotonic clock, and ordinary thread-locals.

use std::cell::UnsafeCell;

use lanescope_format::time::Nanos;

use super::THREAD_BLOCK_BYTES;

pub const COUNTER_CLOCK_SOURCE: Option<&str> = None;

pub fn read_counter() -> u64 {
    Nanos::now().0 as u64
}

pub fn thread_block() -> *mut u64 {
    thread_local! {
        static BLOCK: UnsafeCell<[u64; THREAD_BLOCK_BYTES / 8]> = const { UnsafeCell::new([0; _]) };
    }
    BLOCK.with(|block| block.get().cast())
}
