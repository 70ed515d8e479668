//! What stands between the agent and the program at each entry point.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use lanescope_format::loss::LossCode;
use lanescope_format::run::note::MAX_TEXT_BYTES;
use lanescope_sys::stack_text::StackText;

/// Runs `work` with the program's `errno` kept, and gives `fallback` if it panics.
#[inline]
pub fn run<T>(fallback: T, work: impl FnOnce() -> T) -> T {
    // SAFETY: the address is this thread's `errno`, valid for as long as the thread.
    let (errno, before) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or(fallback);
    // SAFETY: as above.
    unsafe { *errno = before };
    result
}

pub fn set_errno(code: i32) {
    // SAFETY: the address is this thread's `errno`.
    unsafe { *libc::__errno_location() = code };
}

/// Sends the first panic to the run, and none to the program's stderr.
pub fn report_panics_as_losses() {
    static REPORTED: AtomicBool = AtomicBool::new(false);
    std::panic::set_hook(Box::new(|panic| {
        if !REPORTED.swap(true, Ordering::Relaxed) {
            let reason = StackText::<MAX_TEXT_BYTES>::formatted(format_args!("the agent {panic}"));
            crate::core::recorder::report_loss(
                LossCode::InternalError,
                reason.as_bytes(),
                "this is a bug in lanescope; please report it",
            );
        }
    }));
}

/// Locks even after a panic: carrying on loses less than stopping would.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
