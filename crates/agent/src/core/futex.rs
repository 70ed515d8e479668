//! Lets threads wait for one another in a way that is safe in a signal handler.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex;

/// Sleeps while `word` has the given value. It may return early, so callers check again.
pub fn wait(word: &AtomicU32, while_equal_to: u32, at_most: Duration) {
    let _ = futex::wait(
        word,
        futex::Flags::PRIVATE,
        while_equal_to,
        at_most.try_into().ok().as_ref(),
    );
}

/// Wakes all the threads that wait on `word`.
pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX as u32);
}
