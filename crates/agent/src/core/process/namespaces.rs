//! The kernel lets only a single-threaded process enter some namespaces, so the agent's threads step out.

use std::ffi::c_int;

use super::{originals, own_recorder, unsupported};
use crate::sources::shared::ticks;

fn single_threaded(call: impl FnOnce() -> c_int) -> c_int {
    match own_recorder() {
        Some(recorder) => ticks::without_thread(|| recorder.without_thread(call)),
        None => call(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn unshare(flags: c_int) -> c_int {
    // SAFETY: the program's own call, passed on.
    let call = || {
        originals().map_or_else(unsupported, |originals| unsafe {
            (originals.unshare)(flags)
        })
    };
    let needs_one_thread =
        libc::CLONE_NEWUSER | libc::CLONE_THREAD | libc::CLONE_SIGHAND | libc::CLONE_VM;
    if flags & needs_one_thread == 0 {
        call()
    } else {
        single_threaded(call)
    }
}

#[unsafe(no_mangle)]
extern "C" fn setns(namespace: c_int, kinds: c_int) -> c_int {
    // SAFETY: the program's own call, passed on.
    let call = || {
        originals().map_or_else(unsupported, |originals| unsafe {
            (originals.setns)(namespace, kinds)
        })
    };
    if kinds == libc::CLONE_NEWNET {
        call()
    } else {
        single_threaded(call)
    }
}
