//! Interrupts each of the program's threads at a steady rate in its CPU time, for a [`Listener`].
//!
//! A tick is a signal from a timer or a perf event (`timers`). It comes only while a thread runs,
//! and so cuts no wait short. It is handled on a stack of the agent's (`signal`). The agent's
//! `tick_thread` arms the threads that the program starts (`thread_hooks`), and now and then runs a
//! round, in which the listener does the work that a signal handler cannot.

mod arming;
mod ring;
mod signal;
pub mod thread_hooks;
mod tick_thread;
mod timers;
mod watched;

use std::any::Any;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use lanescope_format::loss::LossCode;
use lanescope_sys::address_space;

pub use self::ring::{COPIED_BYTES, StackCopy};
use self::tick_thread::TickThread;
pub use self::timers::cpu_ns;
pub use self::watched::WatchedThread;
use self::watched::{ByTid, Origin};
use crate::arch::{Registers, frames};
use crate::core::recorder::{self, PerProcess};
use crate::core::{guard, os};
use crate::hook::objects;
use crate::sources::shared::code::memory::OwnMemory;
use crate::sources::shared::code::modules;

/// A source that uses ticks. All methods but [`Self::tick`] run on the tick thread, whose
/// descriptors the program cannot see.
pub trait Listener: Send + Sync {
    /// Returns the time that should pass from one round to the next.
    fn round_period(&self) -> Duration;

    /// Whether the thread's ticks are of use at present.
    fn wants(&self, thread: &WatchedThread) -> bool;

    /// Whether the thread's ticks in user code may come as [copies](WatchedThread::each_copy)
    /// instead, which cost it less.
    fn takes_copies(&self, _thread: &WatchedThread) -> bool {
        false
    }

    /// Makes the listener's own state for a thread, before its first tick.
    /// [`WatchedThread::attachment`] returns it.
    fn attach(&self, thread: &WatchedThread) -> Box<dyn Any + Send + Sync>;

    /// Runs on the thread, in a handler with all signals blocked. It may walk the stack and sleep,
    /// but not use the heap or a lock, nor thread-locals unless the thread has a
    /// [`WatchedThread::pthread`].
    fn tick(&self, tick: Tick);

    /// Does the listener's periodic work. A thread that has ended is among the `threads` one last
    /// time.
    fn round(&self, threads: &[Arc<WatchedThread>], round: Round);
}

pub struct Tick<'a> {
    pub thread: &'a WatchedThread,
    pub registers: Registers,
    pub memory: OwnMemory,
    /// The CPU time that the tick stands for. It may be several periods, since a timer's ticks come
    /// no faster than the kernel's own.
    pub cpu_ns: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Round {
    Routine,
    /// Nothing may be left for later, because an exec follows or the tick thread is about to end.
    Flush,
    /// Nothing may be left for later, and no round follows.
    Last,
}

struct Ticker {
    listener: Box<dyn Listener>,
    /// This is `None` if the listener wants only its rounds.
    period: Option<Duration>,
    pid: u32,
    by_tid: ByTid,
    /// The threads that have registered, and that the tick thread has not met yet.
    new_threads: Mutex<Vec<Arc<WatchedThread>>>,
    next_number: AtomicU32,
    /// How many threads `pthread_create` has made that have not registered yet.
    starting: AtomicU32,
    /// How many of the program's threads are running that are sure to say when they end. The tick
    /// thread must not outlive them.
    running: Mutex<u32>,
    /// Whether the tick thread could not be started.
    is_off: AtomicBool,
    tick_thread: TickThread,
}

static TICKER: PerProcess<OnceLock<Ticker>> = PerProcess::new();

/// Returns this process's ticker, or in a `vfork` child the parent's. This is safe in a signal
/// handler.
fn current() -> Option<&'static Ticker> {
    TICKER.existing()?.get()
}

/// Returns the ticker if it works and this is not a `vfork` child.
fn own() -> Option<&'static Ticker> {
    current().filter(|ticker| ticker.pid == os::pid() && !ticker.is_off.load(Relaxed))
}

/// Starts the ticks, once in each process, for its only listener. Threads that are running already
/// are found in the first round.
pub fn start(listener: Box<dyn Listener>, period: Option<Duration>) {
    if crate::core::sanitizer::watches_threads() {
        let reason = "nothing was sampled: ThreadSanitizer would take the samples for races";
        return recorder::report_loss(
            LossCode::SamplesMissing,
            reason,
            "build without -fsanitize=thread",
        );
    }
    if period.is_some() && !frames::CAN_UNWIND {
        recorder::report_loss(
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
    let ticker = TICKER.get().get_or_init(|| Ticker {
        listener,
        period,
        pid: os::pid(),
        by_tid: ByTid::new(),
        new_threads: Mutex::default(),
        next_number: AtomicU32::new(0),
        starting: AtomicU32::new(0),
        running: Mutex::new(0),
        is_off: AtomicBool::new(false),
        tick_thread: TickThread::default(),
    });
    ticker.starting.fetch_add(1, SeqCst);
    ticker.count_in();
    thread_hooks::register(ticker, Origin::First, ticker.next_number());
    // Only now, when the process has had a second thread, is the C library's own handler in place.
    if period.is_some() && own().is_some() {
        signal::install();
    }
    if address_space::is_tight() {
        // Otherwise the tick thread would start the saver, and get an arena of glibc's for that.
        recorder::prepare();
    }
    ticker.tick_thread.wake();
}

fn report_no_room() {
    recorder::report_once!(
        LossCode::SamplesMissing,
        "some threads were not sampled: there was no memory or no thread for it",
        "raise the limits on memory and threads (ulimit -v, ulimit -u)",
    );
}

impl Ticker {
    fn next_number(&self) -> u32 {
        self.next_number.fetch_add(1, Relaxed)
    }

    fn count_in(&'static self) {
        let mut running = guard::lock(&self.running);
        *running += 1;
        self.tick_thread.start(self);
    }

    fn count_out(&self) {
        let mut running = guard::lock(&self.running);
        *running -= 1;
        if *running == 0 {
            self.tick_thread.stop();
        }
    }
}

/// Brings the next round forward. This is safe in a tick.
pub fn hurry() {
    current().inspect(|ticker| ticker.tick_thread.hurry());
}

/// Has the listener save what it holds, as before an exec.
pub(super) fn flush() {
    own().inspect(|ticker| ticker.tick_thread.request(Round::Flush));
}

/// Flushes if a library has been unloaded, since copies of stacks that are still unread may lie in
/// it. This must come before the modules are refreshed.
pub(super) fn flush_if_unloaded() {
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

/// Has the listener save what it holds for the last time, and ends the ticks.
pub(super) fn stop() {
    own().inspect(|ticker| ticker.tick_thread.request(Round::Last));
}

pub fn has_thread() -> bool {
    own().is_some_and(|ticker| ticker.tick_thread.is_running())
}

/// Runs `work` while the process has no tick thread.
pub(super) fn without_thread<T>(work: impl FnOnce() -> T) -> T {
    let Some(ticker) = own() else { return work() };
    let running = guard::lock(&ticker.running);
    guard::run((), || ticker.tick_thread.stop());
    let result = work();
    if *running > 0 {
        guard::run((), || ticker.tick_thread.start(ticker));
    }
    result
}
