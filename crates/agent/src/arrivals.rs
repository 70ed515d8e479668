//! Notices the libraries that the agent must get into, as they are loaded.

use std::sync::atomic::AtomicU64;

use crate::markers::roctx;
use crate::{
    causal, code, collectives, cuda, files, hip, level_zero, mpi, native, objects, opencl, python,
    shield, ticks,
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
        shield::run((), look);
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
            roctx::take_over(object);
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
