//! The library that records from inside the program, where `LD_PRELOAD` puts it.
//!
//! The program must not notice it. No panic leaves the library, and a source of events that cannot
//! work switches itself off and reports a loss that says why.
//!
//! | folder | job | may import |
//! |---|---|---|
//! | `arch` | all that depends on the processor | nothing |
//! | `hook` | gets between the program and its libraries | `core::guard` |
//! | `core` | carries events to the run, and follows fork, exec and exit | `arch`, `hook` |
//! | `sources` | one folder for each source of events | all of the above |
//!
//! Paths to the module `core` always begin with `crate::`, which tells it from Rust's own `core`.

mod arch;
mod core;
mod hook;
#[cfg(test)]
mod layering;
mod sources;

use crate::core::{guard, life_cycle, os};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

extern "C" fn construct() {
    guard::run((), life_cycle::start);
}

/// The C runtime's start-up code calls this in each library that is loaded, before the library's
/// constructors. It is the only notice of a `dlopen` that does not change how the `dlopen`
/// searches.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    // A library that needs no C library starts before it, when the settings cannot be read yet.
    if !os::environment().is_null() {
        guard::run_without_cancellation(life_cycle::announce_libraries);
    }
}
