//! The library that records from inside the program, where `LD_PRELOAD` puts it.
//!
//! `recorder` moves events to the run; `process` follows the program through fork, exec and exit; and each
//! of the other modules is a source of events. The program must not notice any of them: no panic leaves
//! this library, and a source that cannot work switches itself off and leaves a note that says why.

mod arch;
mod core;
mod hook;
mod sources;

use crate::core::{guard, life_cycle, sanitizer};
use crate::sources::{causal, files, mpi, python, sampling};

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

extern "C" fn construct() {
    guard::run((), || {
        if let Some(session) = life_cycle::session() {
            sanitizer::hide_own_memory();
            python::watch_for_start(session);
            life_cycle::look();
            mpi::report_if_linked_statically(session);
            if session.settings.options.io {
                files::start();
            }
            sampling::start(session.settings.options);
            causal::start();
        }
    });
}
