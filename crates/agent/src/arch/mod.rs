//! All that the core and the stack walker need to know of the processor.
//!
//! `x86_64` and `portable` offer the same items, and no type of either processor appears outside
//! them. With `portable` the agent records Python, markers and devices, but walks no stacks.

#[cfg_attr(target_arch = "x86_64", path = "x86_64/mod.rs")]
#[cfg_attr(not(target_arch = "x86_64"), path = "portable/mod.rs")]
mod target;

pub(crate) use self::target::define_variadic_exec;
pub use self::target::{
    COUNTER_CLOCK_SOURCE, call_on_stack, frames, read_counter, side_stack, system_call,
    thread_block,
};

/// The size of each thread's [`thread_block`].
pub const THREAD_BLOCK_BYTES: usize = 384;

/// The registers from which a stack walk starts, or those that it has recovered for a caller.
#[derive(Clone, Copy)]
pub struct Registers {
    pub instruction: usize,
    pub stack: usize,
    /// The frame pointer. The kernel does not tell that of a thread that waits in a system call.
    pub frame: Option<usize>,
}

/// The result of unwinding one frame.
pub enum Step {
    Caller(Registers),
    /// The frame is the thread's first.
    Root,
    /// The function's unwind rule uses the frame pointer, which is not known.
    NeedsFramePointer,
    Failed,
}
