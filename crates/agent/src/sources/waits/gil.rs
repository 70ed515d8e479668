//! Tells waits for Python's global interpreter lock from others, and says who held it.
//!
//! In every version of CPython, a thread that finds the GIL taken waits on a condition variable in
//! `_PyRuntime`, 5 ms at a time, and the holder signals that as it lets go. Both do so under the
//! GIL's mutex, which therefore guards the statics here. The holder notes its own line as it lets
//! go, so no thread reads another's frames.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

use lanescope_format::record::SiteId;
use lanescope_format::record::waits::HostThread;
use lanescope_format::time::Ticks;
use lanescope_format::wakes::Note;

use super::timing::{self, Call, LONG_US, ticks_between, ticks_in};
use super::{locks, slots, writer};
use crate::core::clock;
use crate::hook::objects::{self, Object};

/// The bounds of `_PyRuntime`, which are 0 until an interpreter is loaded.
static RUNTIME_START: AtomicUsize = AtomicUsize::new(0);
static RUNTIME_END: AtomicUsize = AtomicUsize::new(0);
static HAS_PARKING_LOT: AtomicBool = AtomicBool::new(false);
/// The address of the condition variable, once a thread has waited on it.
static CONDITION: AtomicUsize = AtomicUsize::new(0);
/// The time since which the present holder has kept another thread waiting.
static CONTENDED_SINCE: AtomicU64 = AtomicU64::new(0);

/// The last time that the GIL was let go while a thread waited for it.
static LAST: Release = Release::new();
/// The last such time at which that thread had been kept waiting for long.
static LAST_LONG: Release = Release::new();

struct Release {
    time: AtomicU64,
    holder: AtomicU64,
    /// The holder's line plus one, or 0.
    line: AtomicU32,
}

/// The thread that a wait for the GIL is put down to.
pub struct GilHolder {
    pub thread: HostThread,
    pub line: Option<SiteId>,
}

impl Release {
    const fn new() -> Self {
        Self {
            time: AtomicU64::new(0),
            holder: AtomicU64::new(0),
            line: AtomicU32::new(0),
        }
    }

    fn set(&self, note: Note, line: Option<SiteId>) {
        self.time.store(note.time.0, Relaxed);
        self.holder.store(note.thread.pack(), Relaxed);
        self.line.store(line.map_or(0, |line| line.0 + 1), Relaxed);
    }

    fn set_unknown(&self, time: Ticks) {
        let thread = HostThread::unpack(0);
        self.set(Note { thread, time }, None);
    }

    fn since(&self, start: Ticks) -> Option<GilHolder> {
        (self.time.load(Relaxed) >= start.0).then(|| GilHolder {
            thread: HostThread::unpack(self.holder.load(Relaxed)),
            line: self.line.load(Relaxed).checked_sub(1).map(SiteId),
        })
    }
}

pub fn look_for_interpreter(library: &Object) {
    if RUNTIME_END.load(Relaxed) == 0
        && let Some(runtime) = library.extent_of_export(c"_PyRuntime")
    {
        RUNTIME_START.store(runtime.start, Relaxed);
        RUNTIME_END.store(runtime.end, Relaxed);
        let parks = objects::first_export(c"PyMutex_Lock").is_some();
        HAS_PARKING_LOT.store(parks, Relaxed);
    }
}

/// Whether the interpreter's locks park a thread on a semaphore of its own, as they do from 3.13.
pub fn has_parking_lot() -> bool {
    HAS_PARKING_LOT.load(Relaxed)
}

/// Whether the address is that of a part of the GIL. The runtime has no other primitive of the C
/// library's.
pub fn contains(address: usize) -> bool {
    (RUNTIME_START.load(Relaxed)..RUNTIME_END.load(Relaxed)).contains(&address)
}

pub fn is_condition(address: usize) -> bool {
    address == CONDITION.load(Relaxed)
}

/// Times a wait on the GIL's condition variable. If nobody has let go of the GIL meanwhile, the
/// thread will wait again at once, and the two waits are one.
pub fn wait(call: Call, pass_on: &dyn Fn() -> isize) -> isize {
    let Some(slot) = slots::current() else {
        return pass_on();
    };
    let [condition, ..] = call.arguments;
    CONDITION.store(condition, Relaxed);
    let wanted_since = &slot.private().gil_wanted_since;
    let begin = || slot.private().counts.before_call();
    let start = wanted_since.take().unwrap_or_else(begin);
    if locks::waiters_at(condition).load(Relaxed) == 0 {
        CONTENDED_SINCE.store(start.0, Relaxed);
    }
    let returned =
        locks::while_counted(condition, || timing::time_from(start, slot, call, pass_on));
    match LAST.since(start) {
        Some(_) => timing::account(slot, &returned, 1),
        None => wanted_since.set(Some(start)),
    }
    returned.result
}

/// Notes that the calling thread is letting go of the GIL, for which another waits.
pub fn note_release() {
    let time = clock::now();
    let contended_since = Ticks(CONTENDED_SINCE.swap(time.0, Relaxed));
    let Some(note) = slots::current().and_then(|slot| slot.note(time)) else {
        return LAST.set_unknown(time);
    };
    LAST.set(note, None);
    if ticks_between(contended_since, time) >= ticks_in(LONG_US) {
        LAST_LONG.set(note, writer::python_line());
    }
}

/// Returns the holder to blame for a wait that began at `start`. Several threads may have had the
/// GIL since, and one that kept it for long is preferred.
pub fn holder_since(start: Ticks) -> Option<GilHolder> {
    let holder = LAST_LONG.since(start).or_else(|| LAST.since(start));
    holder.filter(|holder| holder.thread.tid != 0)
}
