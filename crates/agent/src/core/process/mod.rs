//! Follows the program through fork, exec and exit, by standing in front of the C library's functions.
//!
//! Most of these wrappers may run in a signal handler or a `vfork` child, so they use no heap. Those that
//! are cancellation points let the unwinding through, and hold nothing that needs dropping.

mod child_environment;
pub mod exec;
pub mod forks;
mod namespaces;
mod wait;

use std::ffi::{c_char, c_int, c_long, c_void};
use std::sync::OnceLock;

use libc::{pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

pub use self::child_environment::entries as environment_entries;
use crate::core::recorder::{self, Thread};
use crate::core::{guard, life_cycle};
use crate::hook::libraries::{Library, functions};
use crate::sources::shared::{collector, ticks};
use crate::sources::{causal, native, opencl, sampling};

type Strings = *const *const c_char;
type Exec = unsafe extern "C" fn(*const c_char, Strings, Strings) -> c_int;
type Spawn = unsafe extern "C" fn(
    *mut pid_t,
    *const c_char,
    *const posix_spawn_file_actions_t,
    *const posix_spawnattr_t,
    Strings,
    Strings,
) -> c_int;

functions! {
    /// The functions that the wrappers stand in front of.
    struct Originals {
        execve = c"execve": Exec;
        execvpe = c"execvpe": Exec;
        fexecve = c"fexecve": unsafe extern "C" fn(c_int, Strings, Strings) -> c_int;
        posix_spawn = c"posix_spawn": Spawn;
        posix_spawnp = c"posix_spawnp": Spawn;
        system = c"system": unsafe extern "C-unwind" fn(*const c_char) -> c_int;
        popen = c"popen": unsafe extern "C-unwind" fn(*const c_char, *const c_char) -> *mut libc::FILE;
        wait4 = c"wait4": unsafe extern "C-unwind" fn(pid_t, *mut c_int, c_int, *mut libc::rusage) -> pid_t;
        waitid = c"waitid": unsafe extern "C-unwind" fn(c_int, libc::id_t, *mut libc::siginfo_t, c_int) -> c_int;
        unshare = c"unshare": unsafe extern "C" fn(c_int) -> c_int;
        setns = c"setns": unsafe extern "C" fn(c_int, c_int) -> c_int;
        exit = c"_exit": unsafe extern "C" fn(c_int) -> !;
    }
}

fn originals() -> Option<&'static Originals> {
    static ORIGINALS: OnceLock<Option<Originals>> = OnceLock::new();
    ORIGINALS
        .get_or_init(|| Originals::load(Library::NEXT).ok())
        .as_ref()
}

/// Done at the start, because the loader's lock cannot be taken where the wrappers run.
pub fn find_originals() {
    originals();
}

/// What a wrapper returns if the C library lacks the original.
fn unsupported() -> c_int {
    guard::set_errno(libc::ENOSYS);
    -1
}

pub fn follow() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn in_forked_child() {
        let restart = |session| {
            recorder::restart_in_forked_child(session);
            native::prepare_in_forked_child();
            sampling::start(session.settings.options);
            causal::start();
        };
        Thread::current()
            .native
            .while_muted(|| guard::run(None, || life_cycle::session().map(restart)));
    }
    extern "C" fn after_all_other_handlers(status: c_int, _: *mut c_void) {
        guard::run((), || {
            opencl::report_if_untraced();
            native::report_losses();
        });
        finish(status);
    }
    // SAFETY: the handlers have the right types, and the agent is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_forked_child));
        on_exit(after_all_other_handlers, std::ptr::null_mut());
    }
}

/// `None` in a `vfork` child, where the image in memory is the parent's.
fn own_recorder() -> Option<&'static recorder::Recorder> {
    recorder::current().filter(|recorder| recorder.is_this_process())
}

fn finish(status: c_int) {
    guard::run((), || {
        if let Some(recorder) = own_recorder() {
            causal::delays::end_thread();
            collector::stop_all();
            ticks::finish();
            recorder.finish(status as u8);
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(status: c_int) -> ! {
    finish(status);
    // SAFETY: either call ends the process.
    unsafe {
        if let Some(originals) = originals() {
            (originals.exit)(status);
        }
        loop {
            libc::syscall(libc::SYS_exit_group, c_long::from(status));
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _Exit(status: c_int) -> ! {
    // SAFETY: the same function under C's name for it.
    unsafe { _exit(status) }
}
