//! Holds the global locks across a fork, so that no engine's thread leaves one locked in the child.

use std::any::Any;
use std::cell::Cell;

use crate::{debug, lock, objects, work};

thread_local!(static HELD: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) });

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = watch;

extern "C" fn watch() {
    extern "C" fn take() {
        HELD.set(Some(Box::new((
            lock(&debug::WORLD),
            lock(&work::LEDGER),
            objects::LIVE.write(),
        ))));
    }
    extern "C" fn release() {
        HELD.take();
    }
    // SAFETY: the handlers have the right types, and the C library forgets them if this library is unloaded.
    unsafe { libc::pthread_atfork(Some(take), Some(release), Some(release)) };
}
