//! For processors whose stacks the agent cannot walk. Only [`system_call`] is of use there.

pub const CAN_UNWIND: bool = false;
pub const SAVED_REGISTERS: [usize; 3] = [0; 3];

pub fn registers() -> [usize; 3] {
    [0; 3]
}

/// Gives the negative of an error.
///
/// # Safety
/// That of the system call.
pub unsafe fn system_call(number: libc::c_long, [a, b, c, d]: [usize; 4]) -> isize {
    // SAFETY: the caller's promise.
    match unsafe { libc::syscall(number, a, b, c, d) } {
        -1 => -(std::io::Error::last_os_error().raw_os_error().unwrap_or(0) as isize),
        result => result as isize,
    }
}

/// # Safety
/// None here: it stays on the caller's stack.
pub unsafe fn call_on_stack<T>(_top: usize, function: extern "C" fn(&T), argument: &T) {
    function(argument);
}

pub fn ends_with_call(_code: [u8; 7]) -> bool {
    false
}

pub fn frame_bytes(_prologue: &[u8]) -> usize {
    0
}
