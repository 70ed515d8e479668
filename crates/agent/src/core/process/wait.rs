//! Wraps the calls that wait for a child. A process that a signal kills cannot say so, and its
//! parent therefore notes that as it reaps it.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;

use lanescope_format::run::note::Fact;
use libc::{pid_t, rusage, siginfo_t};

use crate::core::{guard, life_cycle, originals};

/// A function that calls its argument once. It must use no heap, and leave `errno` alone.
pub type WaitWrapper = fn(&mut dyn FnMut());

static WRAPPER: OnceLock<WaitWrapper> = OnceLock::new();

/// Has `wrapper` make each call in which a thread waits for a child process. Only the first counts.
pub fn wrap_waits_for_children(wrapper: WaitWrapper) {
    let _ = WRAPPER.set(wrapper);
}

pub(super) fn while_blocked(mut wait: impl FnMut() -> c_int) -> c_int {
    let Some(wrapper) = WRAPPER.get() else {
        return wait();
    };
    let mut result = -1;
    wrapper(&mut || result = wait());
    result
}

fn note_death(child: pid_t, signal: c_int) {
    guard::run((), || {
        if let Some(session) = life_cycle::session() {
            // Without the note, the exit reads as unknown.
            let _ = session.note(child as u32, Fact::Exit((128 + signal) as u8));
        }
    });
}

/// # Safety
/// `status` and `usage` must each be null or writable.
unsafe fn reap(which: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
    let Some(originals) = originals::get() else {
        return originals::unsupported();
    };
    let mut own_status = 0;
    let status = if status.is_null() {
        &raw mut own_status
    } else {
        status
    };
    // SAFETY: this is the program's own call, passed on. On success the kernel has written the
    // status.
    unsafe {
        let child = while_blocked(|| (originals.wait4)(which, status, options, usage));
        if child > 0 && libc::WIFSIGNALED(*status) {
            note_death(child, libc::WTERMSIG(*status));
        }
        child
    }
}

macro_rules! forms_of_wait4 {
    ($($name:ident($($parameter:ident: $type:ty),*) = ($($argument:expr),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> pid_t {
            // SAFETY: POSIX defines this function as that call.
            unsafe { reap($($argument),*) }
        }
    )*};
}

forms_of_wait4! {
    wait(status: *mut c_int) = (-1, status, 0, null_mut());
    waitpid(which: pid_t, status: *mut c_int, options: c_int) = (which, status, options, null_mut());
    wait3(status: *mut c_int, options: c_int, usage: *mut rusage) = (-1, status, options, usage);
    wait4(which: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) = (which, status, options, usage);
}

/// # Safety
/// `info` must be null or writable.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn waitid(
    kind: c_int,
    id: libc::id_t,
    info: *mut siginfo_t,
    options: c_int,
) -> c_int {
    let Some(originals) = originals::get() else {
        return originals::unsupported();
    };
    // SAFETY: this is the program's own call, passed on. On success the kernel has filled `info`.
    unsafe {
        let result = while_blocked(|| (originals.waitid)(kind, id, info, options));
        if result == 0
            && let Some(info) = info.as_ref()
            && info.si_pid() > 0
            && matches!(info.si_code, libc::CLD_KILLED | libc::CLD_DUMPED)
        {
            note_death(info.si_pid(), info.si_status());
        }
        result
    }
}
