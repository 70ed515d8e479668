//! Calls of native functions: those whose entries are patched, and those that call the hooks of
//! `-finstrument-functions`.
//!
//! A patched function returns through a stub that knows the real return address, and that unwinders
//! can see through. So the program's control flow never depends on what is kept here of a thread's
//! open calls, and exceptions, `longjmp` and switches of stacks need no repair.

mod call_stack;
mod calls;
mod gates;
mod hooks;
mod modules;
mod patches;
mod stubs;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use self::calls::ThreadCalls;
pub use self::stubs::real_return_address;
use lanescope_format::loss::LossCode;

use crate::core::mute::Mute;
use crate::core::recorder::{self};
use crate::core::session::Session;
use crate::core::side_stack;
use crate::core::source::Source;

/// The number of calls for which there was no memory or no name.
static UNRECORDED: AtomicU64 = AtomicU64::new(0);

/// The source of native functions' calls.
pub struct Native;

impl Source for Native {
    fn libraries_changed(&self) {
        modules::look();
    }

    fn after_fork(&self, _: &'static Session) {
        modules::prepare_in_forked_child();
    }

    fn thread_ending(&self) {
        ThreadCalls::current().release_frames();
    }

    fn report_losses(&self) {
        let reason =
            "native calls were not recorded, for want of memory or in nested signal handlers";
        let count = UNRECORDED.swap(0, Relaxed) + side_stack::take_failures();
        recorder::count_loss(LossCode::NativeMissing, reason, count);
        modules::report_unnoticed();
    }
}

/// Returns where a thread that was interrupted in a trampoline or a stub would be without them, and
/// its stack pointer there. A stub stands for its return address. This is safe in a signal handler.
pub fn as_unpatched(instruction: usize, stack: usize) -> (usize, usize) {
    let in_stub =
        stubs::is_stub(instruction).then(|| (instruction, stubs::pushed_bytes(instruction)));
    let (instruction, pushed) = in_stub
        .or_else(|| patches::original_of(instruction))
        .unwrap_or((instruction, 0));
    (instruction, stack + pushed)
}

/// Stops recording this thread's native calls until it resumes. What has begun still gets its end.
#[unsafe(no_mangle)]
extern "C" fn lanescope_pause_thread() {
    Mute::Asked.set(true);
}

#[unsafe(no_mangle)]
extern "C" fn lanescope_resume_thread() {
    Mute::Asked.set(false);
}
