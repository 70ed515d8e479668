//! Gives each thread a slot, in which it shows the call that it is in and keeps its own counts.
//!
//! Slots form a list that only grows, and that other threads read without a lock. The slot of a
//! thread that has ended is used again.

use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use lanescope_format::record::waits::HostThread;
use lanescope_format::time::Ticks;
use lanescope_format::wakes::Note;

use super::functions::Function;
use super::preemption::LastCounts;
use super::timing::Pace;
use crate::core::mute::Mute;
use crate::core::{clock, guard, os, recorder, thread_exit};
use crate::sources::ThreadData;
use crate::sources::shared::code::walker::Walker;

/// Each slot has its own cache lines, since its thread writes to it at every call.
#[repr(align(64))]
#[derive(Default)]
pub struct Slot {
    /// The thread's id, or 0 if the slot is free.
    tid: AtomicU32,
    /// When the thread took the slot.
    taken: AtomicU64,
    /// The function that the thread is in, or null.
    function: AtomicPtr<Function>,
    first_argument: AtomicUsize,
    /// When that call began. For a call that is not timed, it is when the last timed one ended.
    start: AtomicU64,
    /// The thread that held the lock when that call began, [packed](HostThread::pack), or 0.
    holder: AtomicU64,
    next: AtomicPtr<Slot>,
    private: Private,
}

/// The part of a slot that only its own thread uses.
#[derive(Default)]
pub struct Private {
    pub pace: Pace,
    pub counts: LastCounts,
    /// The start of a wait for the GIL that has timed out, and is about to go on.
    pub gil_wanted_since: Cell<Option<Ticks>>,
    pub walker: RefCell<Option<Box<Walker>>>,
}

// SAFETY: other threads reach only the atomics, since only an `Owned` leads to the private part.
unsafe impl Sync for Slot {}

/// The calling thread's slot.
#[derive(Clone, Copy)]
pub struct Owned {
    slot: &'static Slot,
    /// This keeps the value on its thread.
    private: &'static Private,
}

/// A call that a thread is in, as another thread sees it.
#[derive(Clone, Copy)]
pub struct OpenCall {
    pub function: &'static Function,
    pub first_argument: usize,
    pub start: Ticks,
    pub holder: Option<HostThread>,
}

/// The source's part of a thread's block. It starts as zeros.
pub struct OwnSlot {
    slot: Cell<Option<&'static Slot>>,
    /// The thread is ending, and nothing would free a new slot.
    has_ended: Cell<bool>,
}

static FIRST: AtomicPtr<Slot> = AtomicPtr::new(null_mut());

/// Lists the slots, whether or not they are in use.
pub fn all() -> impl Iterator<Item = &'static Slot> {
    // SAFETY: each link is null, or points to a box that is never freed.
    let follow = |link: &AtomicPtr<Slot>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&FIRST), move |slot| follow(&slot.next))
}

/// Returns the calling thread's slot, if it has one yet.
#[inline(always)]
pub fn existing() -> Option<Owned> {
    let slot = ThreadData::current().waits.slot.get()?;
    let private = &slot.private;
    Some(Owned { slot, private })
}

/// Returns the calling thread's slot, or `None` if the thread's waits are not recorded.
#[inline(always)]
pub fn current() -> Option<Owned> {
    super::is_on().then(|| existing().or_else(take))?
}

#[cold]
fn take() -> Option<Owned> {
    let own = &ThreadData::current().waits;
    if own.has_ended.get() || Mute::ForGood.is_set() {
        return None;
    }
    guard::run(None, || {
        recorder::current().filter(|recorder| recorder.is_this_process())?;
        let tid = os::tid();
        let is_won = |slot: &&Slot| {
            slot.tid().is_none() && slot.tid.compare_exchange(0, tid, Acquire, Relaxed).is_ok()
        };
        let slot = all().find(is_won).unwrap_or_else(|| add(tid));
        slot.taken.store(clock::now().0, Relaxed);
        // A signal handler may have given the thread a slot meanwhile.
        own.slot.replace(Some(slot)).inspect(|other| other.free());
        thread_exit::request_notice();
        existing()
    })
}

fn add(tid: u32) -> &'static Slot {
    let slot: &Slot = Box::leak(Box::default());
    slot.tid.store(tid, Relaxed);
    let _ = FIRST.fetch_update(AcqRel, Acquire, |first| {
        slot.next.store(first, Relaxed);
        Some(std::ptr::from_ref(slot).cast_mut())
    });
    slot
}

/// Frees the slot of a thread that is ending.
pub fn release() {
    let own = &ThreadData::current().waits;
    own.has_ended.set(true);
    own.slot.take().inspect(|slot| slot.free());
}

/// Frees every slot, in a forked child. Its one thread has a new id.
pub fn free_all() {
    ThreadData::current().waits.slot.set(None);
    all().for_each(Slot::free);
}

impl Slot {
    pub fn tid(&self) -> Option<u32> {
        Some(self.tid.load(Relaxed)).filter(|tid| *tid != 0)
    }

    pub fn taken(&self) -> Ticks {
        Ticks(self.taken.load(Relaxed))
    }

    /// The fields may be those of two calls, if the thread goes from one to the next meanwhile.
    /// Such a call is young, or is found to have changed at the next look.
    pub fn open_call(&self) -> Option<OpenCall> {
        let holder = Some(self.holder.load(Relaxed)).filter(|word| *word != 0);
        Some(OpenCall {
            // SAFETY: the pointer is null, or that of a static.
            function: unsafe { self.function.load(Acquire).as_ref() }?,
            first_argument: self.first_argument.load(Relaxed),
            start: Ticks(self.start.load(Relaxed)),
            holder: holder.map(HostThread::unpack),
        })
    }

    /// No other thread may be using the slot.
    fn free(&self) {
        self.function.store(null_mut(), Relaxed);
        self.private.pace.reset();
        self.private.counts.forget();
        self.private.gil_wanted_since.take();
        self.tid.store(0, Release);
    }
}

impl Owned {
    #[inline(always)]
    pub fn private(self) -> &'static Private {
        self.private
    }

    pub fn shared(self) -> &'static Slot {
        self.slot
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        self.slot.tid.load(Relaxed)
    }

    pub fn thread(self) -> Option<HostThread> {
        let pid = recorder::current()?.pid();
        let tid = self.tid();
        Some(HostThread { pid, tid })
    }

    /// Makes a note that names this thread.
    pub fn note(self, time: Ticks) -> Option<Note> {
        let thread = self.thread()?;
        Some(Note { thread, time })
    }

    /// Sets the start and the holder of the calls that the thread goes on to open.
    #[inline(always)]
    pub fn set_start(self, start: Ticks, holder: Option<HostThread>) {
        self.slot.start.store(start.0, Relaxed);
        let holder = holder.map_or(0, HostThread::pack);
        self.slot.holder.store(holder, Relaxed);
    }

    #[inline(always)]
    pub fn start(self) -> Ticks {
        Ticks(self.slot.start.load(Relaxed))
    }

    /// Shows that the thread is in `function` for as long as `pass_on` runs.
    #[inline(always)]
    pub fn while_in(
        self,
        function: &'static Function,
        first_argument: usize,
        pass_on: impl FnOnce() -> isize,
    ) -> isize {
        self.slot.first_argument.store(first_argument, Relaxed);
        let function = std::ptr::from_ref(function).cast_mut();
        self.slot.function.store(function, Release);
        let result = pass_on();
        self.slot.function.store(null_mut(), Relaxed);
        result
    }
}
