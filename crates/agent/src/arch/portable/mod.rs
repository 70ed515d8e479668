//! Serves the processors that have no module of their own, with the monotonic clock and ordinary
//! thread-locals. `x86_64` documents each item.

pub mod frames;
pub mod side_stack;

use std::cell::UnsafeCell;

use lanescope_format::time::Nanos;

use super::THREAD_BLOCK_BYTES;

pub const COUNTER_CLOCK_SOURCE: Option<&str> = None;

pub fn read_counter() -> u64 {
    Nanos::now().0 as u64
}

pub fn thread_block() -> *mut u8 {
    thread_local! {
        static BLOCK: UnsafeCell<[u64; THREAD_BLOCK_BYTES / 8]> = const { UnsafeCell::new([0; _]) };
    }
    BLOCK.with(|block| block.get().cast())
}

/// # Safety
/// The arguments must be valid for the system call.
pub unsafe fn system_call(number: libc::c_long, [a, b, c, d]: [usize; 4]) -> isize {
    // SAFETY: the caller vouches for the arguments.
    match unsafe { libc::syscall(number, a, b, c, d) } {
        -1 => -(std::io::Error::last_os_error().raw_os_error().unwrap_or(0) as isize),
        result => result as isize,
    }
}

/// # Safety
/// This version needs nothing, because it stays on the caller's stack.
pub unsafe fn call_on_stack<T>(_top: usize, function: extern "C" fn(&T), argument: &T) {
    function(argument);
}

/// Exports nothing, so `execl` and its kin go straight to the C library.
macro_rules! define_variadic_exec {
    ($($name:ident => $with_array:path),* $(,)?) => {
        $(const _: *const () = $with_array as *const ();)*
    };
}
pub(crate) use define_variadic_exec;
