//! Why each thread was not running, and who held it up.
//!
//! Every call of the C library that can block is wrapped (`functions`) and timed (`timing`). Only
//! for a long one is it worked out what the thread waited for (`describe`) and at which line
//! (`writer`). Whoever may end another's wait first leaves a note: in `locks` and `semaphores` for
//! the threads' primitives, in `gil` for Python's, and in `channels` for pipes and local sockets.
//! The `observer` adds the waits that have not ended, and the time that threads had no core.
//!
//! A wrapper may run in a signal handler, in a `vfork` child, or inside the program's allocator. So
//! nothing here calls `malloc` or starts a thread, and no lock is waited for that such a caller
//! could hold.

mod channels;
mod coarse_clock;
mod describe;
mod functions;
mod gil;
mod locks;
mod observer;
mod preemption;
mod sandbox;
mod semaphores;
mod slots;
mod sockets;
mod timing;
mod writer;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::record::Record;

pub use self::slots::OwnSlot;
use crate::core::recorder;
use crate::core::session::Session;
use crate::core::source::Source;
use crate::hook::imports;
use crate::hook::objects::Object;
use crate::sources::python;
use crate::sources::shared::ticks::thread_hooks::{self, ThreadListener};

static IS_ON: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// The source of threads' waits.
pub struct Waits;

impl Source for Waits {
    fn prepare(&self, session: &'static Session) {
        if session.settings.options.waits {
            timing::begin_calibration();
            imports::add(functions::wrappers());
        }
    }

    fn start(&self, session: &'static Session) {
        if session.settings.options.waits {
            writer::start();
            channels::start(session);
            observer::start();
            timing::end_calibration();
            thread_hooks::listen(ThreadListener {
                before_creation,
                on_start: || _ = slots::current(),
            });
            IS_ON.store(true, Relaxed);
        }
    }

    fn library_loaded(&self, library: &Object) {
        gil::look_for_interpreter(library);
    }

    fn after_fork(&self, _: &'static Session) {
        if is_on() {
            slots::free_all();
            locks::forget_waiters();
            writer::restart();
            observer::start();
        }
        python::blocking::forget_readers();
    }

    fn pause(&self) {
        writer::note_pause();
    }

    fn observe(&self, write: &mut dyn FnMut(Record) -> bool) {
        if is_on() {
            observer::look_if_due(write);
        }
    }

    fn thread_ending(&self) {
        if let Some(slot) = slots::existing().filter(|_| is_on()) {
            observer::look_at_ending_thread(slot);
        }
        slots::release();
    }

    fn stop(&self) {
        if is_on() {
            writer::write_last_look();
            channels::note_exit();
        }
        sandbox::report_stop();
    }
}

/// A program that starts a thread can also be given the saver thread, which then watches for hangs
/// and for threads that have no core.
fn before_creation() {
    if is_on() {
        writer::note_second_thread();
        recorder::prepare();
    }
}
