//! The regions and progress points of rocprof-sys's user API, for our `librocprof-sys-user.so` and the `rocprofsys`
//! package.

use std::ffi::c_char;
use std::hash::BuildHasher;

use lanescope_format::record::{Marker, ROCPROF_SYS, Text};
use rustc_hash::FxBuildHasher;

use super::c_text;
use super::stack::{self, Begun};
use crate::core::guard;

fn marker(name: Text) -> Marker {
    Marker {
        name,
        domain: ROCPROF_SYS.into(),
        ..Marker::default()
    }
}

/// A pop ends the latest region of its name, so each name is a stack of its own. No address has the top bit.
fn owner(name: Text) -> stack::Owner {
    std::ptr::without_provenance(FxBuildHasher.hash_one(name.0) as usize | !(usize::MAX >> 1))
}

/// # Safety
/// Here and below, `name` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn lanescope_rocprofsys_push(name: *const c_char) {
    // SAFETY: the caller's promise.
    let name = unsafe { c_text(name) };
    stack::push(
        owner(name),
        guard::run(Begun::default(), || super::begin_pushed(marker(name))),
    );
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lanescope_rocprofsys_pop(name: *const c_char) {
    let loss = "rocprof-sys regions were popped on a thread that had not pushed them";
    // SAFETY: the caller's promise.
    stack::pop(owner(unsafe { c_text(name) }), loss);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lanescope_rocprofsys_progress(name: *const c_char) {
    // SAFETY: the caller's promise.
    guard::run((), || super::mark(marker(unsafe { c_text(name) })));
}
