//! Calls of native functions: those whose entries are patched, and those that call the hooks of
//! `-finstrument-functions`.
//!
//! A patched function returns through a stub that knows the real return address, and that unwinders can see
//! through. So the program's control flow never depends on what is kept here of a thread's open calls, and
//! exceptions, `longjmp` and switches of stacks need no repair.

mod calls;
mod frames;
mod gates;
mod hooks;
mod modules;
mod patches;
mod stubs;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::calls::{Mute, ThreadCalls};
pub use self::modules::{look, prepare_in_forked_child};
pub use self::stubs::real_return_address;
use lanescope_format::loss::LossCode;

use crate::core::recorder::{self, Thread};

/// Calls for which there was no memory or no name.
static UNRECORDED: AtomicU64 = AtomicU64::new(0);

/// Where a thread that was interrupted in a trampoline or a stub would be without them, and its stack pointer
/// there. A stub stands for its return address. Safe in a signal handler.
pub fn as_unpatched(instruction: usize, stack: usize) -> (usize, usize) {
    let in_stub =
        stubs::is_stub(instruction).then(|| (instruction, stubs::pushed_bytes(instruction)));
    let (instruction, pushed) = in_stub
        .or_else(|| patches::original_of(instruction))
        .unwrap_or((instruction, 0));
    (instruction, stack + pushed)
}

/// The process is about to exit.
pub fn report_losses() {
    let reason = "native calls were not recorded, for want of memory or in nested signal handlers";
    recorder::count_loss(LossCode::NativeMissing, reason, UNRECORDED.swap(0, Relaxed));
    modules::report_unnoticed();
}

/// No native call of this thread is recorded until it resumes. What has begun still gets its end.
#[unsafe(no_mangle)]
extern "C" fn lanescope_pause_thread() {
    Thread::current().native.set_muted(Mute::Asked, true);
}

#[unsafe(no_mangle)]
extern "C" fn lanescope_resume_thread() {
    Thread::current().native.set_muted(Mute::Asked, false);
}
