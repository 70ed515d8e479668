//! How the agent's threads wait for one another, in ways that are safe in a signal handler.

use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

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

/// A join returns a little before the kernel takes the thread out of its group.
pub fn until_gone(tid: u32) {
    let (task, started) = (format!("/proc/self/task/{tid}"), Instant::now());
    while rustix::fs::stat(&task).is_ok() && started.elapsed() < Duration::from_secs(1) {
        std::thread::yield_now();
    }
}
