//! Whatever depends on the processor. Each module here offers the same three things: a counter, the name
//! of the kernel's clock source that vouches for it, and a zeroed block of thread-local memory. `frames` has what
//! it takes to walk a stack.

#[cfg_attr(target_arch = "x86_64", path = "x86_64/frames.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "portable/frames.rs")]
pub mod frames;
#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "portable/mod.rs")]
mod this;

pub use this::{COUNTER_CLOCK_SOURCE, read_counter, thread_block};

pub const THREAD_BLOCK_BYTES: usize = 384;
