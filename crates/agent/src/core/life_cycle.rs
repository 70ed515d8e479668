//! Notices the libraries that the agent must get into, as they are loaded.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use lanescope_format::settings::{self, Settings};

use crate::core::session::Session;
use crate::core::{clock, filter, guard, process, recorder, standalone};
use crate::hook::objects;
use crate::sources::markers::roctx;
use crate::sources::shared::{code, ticks};
use crate::sources::{
    causal, collectives, cuda, files, hip, level_zero, mpi, native, opencl, python,
};

/// The C runtime's start-up code calls this in each library that is loaded, before its constructors. It is
/// the only notice of a `dlopen` that does not change how the `dlopen` searches.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    unsafe extern "C" {
        static environ: *const *const std::ffi::c_char;
    }
    // A library that needs no C library starts before it, when the settings cannot be read yet.
    // SAFETY: only the C library's constructor sets this from null.
    if !unsafe { environ }.is_null() {
        guard::run((), look);
    }
}

/// This may run before the agent's constructor, and uses the heap only if it finds something. An object is
/// met again whenever another is loaded.
pub fn look() {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    ticks::flush_if_unloaded();
    code::modules::refresh_if_used();
    objects::each_if_changed(&LOADS, |object| {
        if object.has_name(level_zero::LIBRARIES) {
            level_zero::enter_library(object);
        } else if roctx::LIBRARIES.iter().any(|name| object.has_name(name)) {
            roctx::interpose(object);
        } else if object.has_name(mpi::LIBRARY) {
            mpi::enter_library(object);
        } else {
            python::watch_if_loaded_late(object);
            cuda::enter_if_cupti(object);
            hip::enter_if_part(object);
            opencl::enter_if_part(object);
            collectives::enter_if_library(object);
        }
    });
    opencl::keep_loader_loaded();
    files::enter_new_objects();
    causal::enter_new_objects();
    native::look();
}

static SESSION: OnceLock<Option<Session>> = OnceLock::new();

/// `None` when nothing is being recorded. Other libraries' constructors run before the agent's and may call
/// into it, so whoever comes first starts the session.
pub fn session() -> Option<&'static Session> {
    static STARTING: AtomicBool = AtomicBool::new(false);
    // Not `get_or_init`: starting calls into the C library, which may call back in here.
    if SESSION.get().is_none() && !STARTING.swap(true, Relaxed) {
        guard::run((), start);
    }
    SESSION.get()?.as_ref()
}

fn start() {
    process::find_originals();
    let settings = match std::env::var_os(settings::VARIABLE) {
        Some(value) => Settings::decode(&value),
        None => standalone::begin_run_if_rewritten(),
    };
    if let Some(session) = SESSION.get_or_init(|| settings.and_then(Session::new)) {
        guard::report_panics_as_losses();
        clock::choose();
        recorder::start(session);
        filter::load(session);
        causal::open_board(session);
        process::follow();
    }
}
