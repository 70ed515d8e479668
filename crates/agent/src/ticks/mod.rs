//! Interrupts each of the program's threads, so often in its CPU time, for a [`Listener`].
//!
//! A tick is a signal from a perf event or a timer (`sources`), which comes only as a thread runs and so cuts
//! no wait short. It is handled on a stack of the agent's (`signal`). A thread of the agent, the `keeper`,
//! arms the sources of the threads that the program starts (`hooks`), and does the listener's other work.

mod entry;
mod hooks;
mod keeper;
mod ring;
mod signal;
mod sources;
mod watched;

use std::any::Any;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub use self::hooks::unwatched;
use lanescope_format::address_space;
use lanescope_format::loss::LossCode;

use self::keeper::Keeper;
pub use self::ring::{COPIED_BYTES, Copy};
pub use self::watched::Watched;
use self::watched::{ByTid, Origin};
use crate::arch::frames;
use crate::code::memory::OwnMemory;
use crate::code::modules;
use crate::code::walker::Registers;
use crate::recorder::{self, PerImage};
use crate::{objects, process, session, shield};

/// All but [`Self::tick`] run on the keeper, whose descriptors the program cannot see.
pub trait Listener: Send + Sync {
    /// How long it may be from one round to the next.
    fn round_period(&self) -> Duration;

    /// Whether the thread's ticks are of use at present.
    fn wants(&self, thread: &Watched) -> bool;

    /// Whether its ticks in user code may come as [copies](Watched::each_copy) instead, which cost it less.
    fn takes_copies(&self, _thread: &Watched) -> bool {
        false
    }

    /// What to keep with a thread, from before its first tick: see [`Watched::attachment`].
    fn attach(&self, thread: &Watched) -> Box<dyn Any + Send + Sync>;

    /// Runs on the thread, in a handler with all signals blocked. It may walk the stack and sleep, but not use
    /// the heap or a lock, nor thread-locals unless the thread has a [`Watched::pthread`].
    fn tick(&self, tick: Tick);

    /// A thread that has ended is among the `threads` once more.
    fn round(&self, threads: &[Arc<Watched>], round: Round);
}

pub struct Tick<'a> {
    pub thread: &'a Watched,
    pub registers: Registers,
    pub memory: OwnMemory,
    /// The CPU time that it stands for. A timer's ticks come no faster than the kernel's own.
    pub cpu_ns: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Routine,
    /// Nothing may be left for later: an exec or a stop of the keeper follows.
    Flush,
    /// The same, as the process exits.
    Last,
}

struct Ticks {
    listener: Box<dyn Listener>,
    /// `None` if the listener wants only its rounds.
    period: Option<Duration>,
    pid: u32,
    by_tid: ByTid,
    /// Threads that the keeper has not met yet.
    arrivals: Mutex<Vec<Arc<Watched>>>,
    next_number: AtomicU32,
    /// Threads that `pthread_create` has made and that have not arrived.
    starting: AtomicU32,
    /// The program's threads that are sure to say when they end. The keeper must not outlive them.
    running: Mutex<u32>,
    /// The keeper could not be started.
    is_off: AtomicBool,
    keeper: Keeper,
}

static TICKS: PerImage<OnceLock<Ticks>> = PerImage::new();

/// Safe in a signal handler.
fn current() -> Option<&'static Ticks> {
    TICKS.existing()?.get()
}

/// `None` in a `vfork` child too.
fn own() -> Option<&'static Ticks> {
    current().filter(|ticks| ticks.pid == process::pid() && !ticks.is_off.load(Relaxed))
}

/// Called on the first thread, in each process image. There can be one listener.
pub fn start(listener: Box<dyn Listener>, period: Option<Duration>) {
    if crate::sanitizer::watches_threads() {
        let reason = "nothing was sampled: ThreadSanitizer would take the samples for races";
        return session::report(
            LossCode::SamplesMissing,
            reason,
            "build without -fsanitize=thread",
        );
    }
    if period.is_some() && !frames::CAN_UNWIND {
        session::report(
            LossCode::SamplesMissing,
            "stacks were not sampled: that needs an x86-64 processor",
            "record without --sample",
        );
    }
    let period = period.filter(|_| frames::CAN_UNWIND);
    if period.is_some() {
        modules::share();
        ring::Ring::forget_all();
    }
    let ticks = TICKS.get().get_or_init(|| Ticks {
        listener,
        period,
        pid: process::pid(),
        by_tid: ByTid::new(),
        arrivals: Mutex::default(),
        next_number: AtomicU32::new(0),
        starting: AtomicU32::new(0),
        running: Mutex::new(0),
        is_off: AtomicBool::new(false),
        keeper: Keeper::default(),
    });
    ticks.starting.fetch_add(1, SeqCst);
    ticks.count_in();
    hooks::arrive(ticks, Origin::First, ticks.next_number());
    // Only now, when the process has had a second thread, is the C library's own handler in place.
    if period.is_some() && own().is_some() {
        signal::install();
    }
    if address_space::is_tight() {
        // Otherwise the keeper would start the saver, and get an arena of glibc's for that.
        recorder::prepare();
    }
    ticks.keeper.wake();
}

fn report_no_room() {
    session::report_once!(
        LossCode::SamplesMissing,
        "some threads were not sampled: there was no memory or no thread for it",
        "raise the limits on memory and threads (ulimit -v, ulimit -u)",
    );
}

impl Ticks {
    fn next_number(&self) -> u32 {
        self.next_number.fetch_add(1, Relaxed)
    }

    fn count_in(&'static self) {
        let mut running = shield::lock(&self.running);
        *running += 1;
        self.keeper.start(self);
    }

    fn count_out(&self) {
        let mut running = shield::lock(&self.running);
        *running -= 1;
        if *running == 0 {
            self.keeper.stop();
        }
    }
}

/// Brings the next round forward. Safe in a tick.
pub fn hurry() {
    current().inspect(|ticks| ticks.keeper.hurry());
}

/// Has the listener save what it holds, as before an exec.
pub fn flush() {
    own().inspect(|ticks| ticks.keeper.request(Round::Flush));
}

/// Copies that are not read yet may lie in a library that is gone, so this comes before the modules are refreshed.
pub fn flush_if_unloaded() {
    static UNLOADS: AtomicU64 = AtomicU64::new(0);
    let mut has_unloaded = false;
    objects::find(|first| {
        has_unloaded = UNLOADS.swap(first.unloads(), Relaxed) != first.unloads();
        true
    });
    if has_unloaded && ring::is_in_use() {
        flush();
    }
}

/// Has the listener save what it holds for the last time, before the process exits.
pub fn finish() {
    own().inspect(|ticks| ticks.keeper.request(Round::Last));
}

pub fn has_thread() -> bool {
    own().is_some_and(|ticks| ticks.keeper.is_running())
}

/// Runs `work` while the process has no keeper.
pub fn without_thread<T>(work: impl FnOnce() -> T) -> T {
    let Some(ticks) = own() else { return work() };
    let running = shield::lock(&ticks.running);
    shield::run((), || ticks.keeper.stop());
    let result = work();
    if *running > 0 {
        shield::run((), || ticks.keeper.start(ticks));
    }
    result
}
