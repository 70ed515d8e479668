//! A process that a signal kills cannot say so. Its parent does, as it reaps it.

use std::ffi::c_int;
use std::ptr::null_mut;

use lanescope_format::run::note::Fact;
use libc::{pid_t, rusage, siginfo_t};

use super::{originals, unsupported};
use crate::core::{guard, life_cycle};
use crate::sources::causal::delays::while_blocked;

fn note_death(child: pid_t, signal: c_int) {
    guard::run((), || {
        if let Some(session) = life_cycle::session() {
            // Without the note, the exit reads as unknown.
            let _ = session.note(child as u32, Fact::Exit((128 + signal) as u8));
        }
    });
}

unsafe fn reap(which: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t {
    let Some(originals) = originals() else {
        return unsupported();
    };
    let mut own_status = 0;
    let status = if status.is_null() {
        &raw mut own_status
    } else {
        status
    };
    // SAFETY: the program's own call, passed on. On success the kernel has written the status.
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

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn waitid(
    kind: c_int,
    id: libc::id_t,
    info: *mut siginfo_t,
    options: c_int,
) -> c_int {
    let Some(originals) = originals() else {
        return unsupported();
    };
    // SAFETY: the program's own call, passed on. On success the kernel has filled `info`.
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
