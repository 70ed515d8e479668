//! Keeps ThreadSanitizer from reporting the agent. It cannot see how the agent's threads and the
//! program's take turns, and so would take them for races.

use std::ffi::c_void;
use std::path::Path;
use std::sync::LazyLock;

use crate::hook::libraries::{self, Library};
use crate::hook::objects;

/// Whether the program runs under ThreadSanitizer.
pub fn watches_threads() -> bool {
    static IS_THERE: LazyLock<bool> =
        LazyLock::new(|| objects::first_export(c"__tsan_init").is_some());
    *IS_THERE
}

/// The sanitizer sees the agent's memory only through the C library's functions that it wraps. This
/// binds the agent's imports of those to the real ones.
pub fn hide_own_memory() {
    let Some(libc) = watches_threads()
        .then(|| Library::if_loaded(Path::new("libc.so.6")))
        .flatten()
    else {
        return;
    };
    for name in [
        c"memcpy", c"memmove", c"memset", c"memcmp", c"bcmp", c"strlen",
    ] {
        if let Some(own) = libc.address(name) {
            // SAFETY: the replacement is the C library's own function of this name.
            unsafe {
                libraries::redirect_import(hide_own_memory as *const c_void, name, own.cast())
            };
        }
    }
}
