//! What stands between the agent and the program at each entry point.

use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use lanescope_format::loss::LossCode;
use lanescope_format::note::MAX_TEXT_BYTES;
use lanescope_format::stack_text::StackText;

use crate::native::Mute;
use crate::recorder::Thread;
use crate::threads::{self, JoinHandle};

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
            crate::session::report(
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

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Option<JoinHandle> {
    // SAFETY: zeros are a valid signal set, and both sets outlive the calls.
    let before = unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let thread = Thread::current().native.while_muted(|| {
        let (own_name, name) = (
            rustix::thread::name().unwrap_or_default(),
            CString::new(name).unwrap_or_default(),
        );
        let _ = rustix::thread::set_name(BEING_SPAWNED);
        let begin = move || {
            Thread::current().native.set_muted(Mute::ForGood, true);
            let _ = rustix::thread::set_name(&name);
            work();
        };
        let thread = crate::ticks::unwatched(|| threads::start(Box::new(begin)));
        let _ = rustix::thread::set_name(&own_name);
        thread
    });
    // SAFETY: restores the mask that was just read.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut()) };
    thread
}

/// The name that such a thread inherits. It may call the program's `malloc` before it has run any code of ours.
const BEING_SPAWNED: &CStr = c"lanescope-new";

pub fn is_being_spawned() -> bool {
    let mut name = [0_u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(BEING_SPAWNED.to_bytes_with_nul())
}

/// Gives this thread an empty descriptor table of its own. The program then cannot see or close the thread's
/// descriptors, nor be handed their numbers. Needs Linux 5.9.
pub fn take_private_descriptor_table() -> bool {
    // SAFETY: with this flag the call closes descriptors only in the copy that it makes for this thread.
    unsafe {
        libc::syscall(
            libc::SYS_close_range,
            0,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        ) == 0
    }
}
