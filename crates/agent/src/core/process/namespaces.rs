//! The kernel lets only a single-threaded process enter some namespaces, so the agent ends its own
//! threads for such a call, and starts them again afterwards.

use std::ffi::c_int;

use crate::core::life_cycle;
use crate::core::originals::{self, Originals};

fn pass_on(needs_one_thread: bool, call: impl Fn(&Originals) -> c_int) -> c_int {
    let Some(originals) = originals::get() else {
        return originals::unsupported();
    };
    if !needs_one_thread {
        return call(originals);
    }
    let mut result = -1;
    life_cycle::without_threads(&mut || result = call(originals));
    result
}

#[unsafe(no_mangle)]
extern "C" fn unshare(flags: c_int) -> c_int {
    const FOR_ONE_THREAD: c_int =
        libc::CLONE_NEWUSER | libc::CLONE_THREAD | libc::CLONE_SIGHAND | libc::CLONE_VM;
    // SAFETY: this is the program's own call, passed on.
    pass_on(flags & FOR_ONE_THREAD != 0, |originals| unsafe {
        (originals.unshare)(flags)
    })
}

#[unsafe(no_mangle)]
extern "C" fn setns(namespace: c_int, kinds: c_int) -> c_int {
    // SAFETY: this is the program's own call, passed on.
    pass_on(kinds != libc::CLONE_NEWNET, |originals| unsafe {
        (originals.setns)(namespace, kinds)
    })
}
