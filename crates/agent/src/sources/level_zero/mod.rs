//! Level Zero. `loader` puts the wrappers of `driver` into the loader's tables, and `hooks` feeds `timing`.
//! `extensions` does the same for functions that the program looks up by name. `tools` records metrics and faults.

mod driver;
mod extensions;
mod hooks;
mod loader;
mod timing;
mod tools;

pub use self::loader::{LIBRARIES, enter_library};

/// Calls the driver, unseen by the trace. The arguments are the program's own, passed on, or else handles
/// that the driver gave and has not taken back, and pointers to the caller's variables.
macro_rules! ze {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match $crate::sources::level_zero::driver::$name::below() {
            // SAFETY: as the macro's documentation says.
            Some(function) => unsafe { function($($argument),*) },
            None => lanescope_level_zero::ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
        }
    };
}
use ze;
