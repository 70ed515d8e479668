//! Follows the program through exec, wait and exit, by exporting the C library's functions.
//!
//! Most of these wrappers may run in a signal handler or a `vfork` child, so they use no heap.
//! Those that are cancellation points let the unwinding through, and hold nothing that needs
//! dropping.

mod child_environment;
mod exec;
pub mod forks;
mod namespaces;
mod wait;

use std::ffi::{c_int, c_long};

pub use self::wait::wrap_waits_for_children;
use crate::core::{life_cycle, originals};

#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    life_cycle::stop(status);
    // SAFETY: either call takes any status, and ends the process.
    unsafe {
        if let Some(originals) = originals::get() {
            (originals.exit)(status);
        }
        loop {
            libc::syscall(libc::SYS_exit_group, c_long::from(status));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}
