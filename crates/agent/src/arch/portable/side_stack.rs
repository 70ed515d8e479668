//! Threads have no side stack on these processors.

pub fn is_supported() -> bool {
    false
}

/// # Safety
/// This version needs nothing, because it never calls `work`.
pub unsafe fn switch(_argument: usize, _work: unsafe extern "C" fn(usize) -> bool) -> bool {
    false
}

macro_rules! define_switch {
    ($($unused:tt)*) => {};
}
pub(crate) use define_switch;
