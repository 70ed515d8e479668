//! Regions that are popped by their name, for the libraries that stand in for other tools' marker
//! APIs. The library gives the domain.

use std::ffi::c_char;
use std::hash::BuildHasher;

use lanescope_format::record::Marker;
use rustc_hash::FxBuildHasher;

use super::c_text;
use super::stack::{self, Begun};
use crate::core::guard;

/// # Safety
/// `domain` and `name` must each be null, or a C string that outlives the result.
unsafe fn marker<'a>(domain: *const c_char, name: *const c_char) -> Marker<'a> {
    // SAFETY: `c_text` needs just what this function asks of its caller.
    let [domain, name] = [domain, name].map(|text| unsafe { c_text(text) });
    Marker {
        name,
        domain,
        ..Marker::default()
    }
}

/// Returns the stack that a region belongs to. A pop ends the latest region of its name, so each
/// name is a stack of its own. The top bit, which no address has, keeps these stacks apart from
/// those of other APIs.
fn owner(marker: &Marker) -> stack::Owner {
    std::ptr::without_provenance(
        FxBuildHasher.hash_one(marker.name.0) as usize | !(usize::MAX >> 1),
    )
}

/// # Safety
/// `domain` and `name` must each be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn lanescope_push_named(domain: *const c_char, name: *const c_char) {
    // SAFETY: the strings live until this call returns, and the marker no longer.
    let marker = unsafe { marker(domain, name) };
    stack::push(
        owner(&marker),
        guard::run(Begun::default(), || super::begin_pushed(marker)),
    );
}

/// Ends the thread's latest region of this name.
///
/// # Safety
/// `name` must be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn lanescope_pop_named(name: *const c_char) {
    // SAFETY: the string lives until this call returns, and the marker no longer.
    let marker = unsafe { marker(std::ptr::null(), name) };
    stack::pop(
        owner(&marker),
        "named regions were popped on a thread that had not pushed them",
    );
}

/// Records a mark, which is a progress point in a causal profile.
///
/// # Safety
/// `domain` and `name` must each be null or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn lanescope_mark_named(domain: *const c_char, name: *const c_char) {
    // SAFETY: the strings live until this call returns, and the marker no longer.
    guard::run((), || super::mark(unsafe { marker(domain, name) }));
}
