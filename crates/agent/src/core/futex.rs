//! How the agent's threads wait for one another, in ways that are safe in a signal handler.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex;

pub fn wait(word: &AtomicU32, while_equal_to: u32, at_most: Duration) {
    let _ = futex::wait(
        word,
        futex::Flags::PRIVATE,
        while_equal_to,
        at_most.try_into().ok().as_ref(),
    );
}

pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX as u32);
}
