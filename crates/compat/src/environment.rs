//! Changes this process's environment, which the recorded program then inherits.
//!
//! This is the crate's only unsafe code. A stand-in calls it only while it prepares a recording,
//! when it must have one thread anyway, as [`lanescope_launch::record`] demands.

#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};

pub fn set(name: &str, value: impl AsRef<OsStr>) {
    // SAFETY: the process has one thread, so nothing reads the environment meanwhile.
    unsafe { std::env::set_var(name, value) };
}

/// Sets a search path to the parts that are not empty, with colons between them, or removes the
/// variable if there is none. An empty entry would stand for the working folder.
pub fn set_search_path(name: &str, parts: impl IntoIterator<Item = OsString>) {
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    if parts.is_empty() {
        // SAFETY: the process has one thread, so nothing reads the environment meanwhile.
        unsafe { std::env::remove_var(name) };
    } else {
        set(name, parts.join(OsStr::new(":")));
    }
}

/// Gives a variable's value, which is empty if it is not set.
pub fn get(name: &str) -> OsString {
    std::env::var_os(name).unwrap_or_default()
}
