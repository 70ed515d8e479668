//! Marks the times when a thread's native calls must not be recorded.
//!
//! The agent may itself run code that is hooked, such as the program's own `malloc`. A source that
//! hooks the program's functions therefore passes over each call on a thread that is muted.

use std::cell::Cell;

use crate::core::thread_block;

/// A reason why a thread is muted. Each is one bit of a byte, which machine code tests as a whole.
#[derive(Clone, Copy)]
pub enum Mute {
    /// The program has paused this thread.
    Asked = 1,
    /// The agent is at work on this thread.
    InAgent = 2,
    /// The thread is the agent's own, or is ending.
    ForGood = 4,
}

#[inline(always)]
fn reasons() -> &'static Cell<u8> {
    // SAFETY: this is the part's only use, any byte is valid, and a `Cell` is not `Sync`.
    unsafe { thread_block::MUTE.get() }
}

impl Mute {
    /// Whether the calling thread is muted for this reason.
    #[inline(always)]
    pub fn is_set(self) -> bool {
        reasons().get() & self as u8 != 0
    }

    pub fn set(self, is_set: bool) {
        let others = reasons().get() & !(self as u8);
        reasons().set(others | if is_set { self as u8 } else { 0 });
    }
}

/// Runs `work` with [`Mute::InAgent`] set.
pub fn while_in_agent<T>(work: impl FnOnce() -> T) -> T {
    let was_set = Mute::InAgent.is_set();
    Mute::InAgent.set(true);
    let result = work();
    Mute::InAgent.set(was_set);
    result
}
