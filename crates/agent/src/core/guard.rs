//! Keeps the agent's panics and its `errno` from reaching the program.
//!
//! An entry into the agent runs its work in [`run`]. The exceptions are the fast paths of calls,
//! returns and ranges, which only store into a chunk that the thread holds already. They can
//! neither panic nor fail, and they enter the guard when they need more.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Runs `work` and then restores `errno`. If `work` panics, this returns `fallback`.
#[inline]
pub fn run<T>(fallback: T, work: impl FnOnce() -> T) -> T {
    // SAFETY: the function has no preconditions.
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: the address is this thread's `errno`, which lives as long as the thread.
    let before = unsafe { *errno };
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or(fallback);
    // SAFETY: this is still the same thread.
    unsafe { *errno = before };
    result
}

/// Runs `work` as [`run`] does, without acting on a request to cancel the thread. The C library
/// would act on one wherever `work` uses a file or joins a thread, and [`run`] would then abort.
pub fn run_without_cancellation(work: impl FnOnce()) {
    const DISABLED: c_int = 1;
    unsafe extern "C-unwind" {
        safe fn pthread_setcancelstate(state: c_int, previous: &mut c_int) -> c_int;
    }
    let mut state = 0;
    pthread_setcancelstate(DISABLED, &mut state);
    run((), work);
    pthread_setcancelstate(state, &mut 0);
}

pub fn set_errno(code: i32) {
    // SAFETY: the address is this thread's `errno`.
    unsafe { *libc::__errno_location() = code };
}

/// Locks the mutex even if a thread has panicked in it: carrying on loses less than stopping would.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
