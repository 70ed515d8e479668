//! The library that records from inside the program, where `LD_PRELOAD` puts it.
//!
//! `recorder` moves events to the run; `process` follows the program through fork, exec and exit; and each
//! of the other modules is a source of events. The program must not notice any of them: no panic leaves
//! this library, and a source that cannot work switches itself off and leaves a note that says why.

mod allocator;
mod api;
mod arch;
mod arrivals;
mod causal;
mod clock;
mod code;
mod collectives;
mod collector;
mod correlations;
mod cuda;
mod files;
mod filter;
mod hip;
mod imports;
mod level_zero;
mod libraries;
mod markers;
mod metrics;
mod mpi;
#[cfg_attr(not(target_arch = "x86_64"), path = "native/absent.rs")]
mod native;
mod objects;
mod opencl;
mod peek;
mod process;
mod python;
mod recorder;
mod runtime_names;
mod sampling;
mod sanitizer;
mod session;
mod shield;
mod takeover;
mod threads;
mod ticks;
mod waits;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;

extern "C" fn construct() {
    shield::run((), || {
        if let Some(session) = session::get() {
            sanitizer::hide_own_memory();
            python::watch_for_start(session);
            arrivals::look();
            mpi::report_if_linked_statically(session);
            if session.settings.options.io {
                files::start();
            }
            sampling::start(session.settings.options);
            causal::start();
        }
    });
}
