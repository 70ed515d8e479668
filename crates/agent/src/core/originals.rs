//! The C library's functions that the agent's own exports hide, and pass their calls on to.

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use libc::{pid_t, posix_spawn_file_actions_t, posix_spawnattr_t};

use crate::core::guard;
use crate::core::os::Strings;
use crate::hook::libraries::{Library, functions};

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
    pub struct Originals {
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

/// The first call takes the loader's lock. Later ones are safe in a signal handler.
pub fn get() -> Option<&'static Originals> {
    static ORIGINALS: OnceLock<Option<Originals>> = OnceLock::new();
    ORIGINALS
        .get_or_init(|| Originals::load(Library::NEXT).ok())
        .as_ref()
}

/// Fails as a wrapper must if the C library lacks the original.
pub fn unsupported() -> c_int {
    guard::set_errno(libc::ENOSYS);
    -1
}
