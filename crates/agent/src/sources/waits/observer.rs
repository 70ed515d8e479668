//! Looks at the process's threads from outside, a few times a second, for what no call reports: how
//! long each has waited for a core, and the waits that have not ended.
//!
//! The kernel's `schedstat` gives a thread's total time in a run queue. It needs no privilege and
//! no perf event, and costs the thread nothing.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_format::record::Record;
use lanescope_format::record::waits::Scheduling;
use lanescope_format::time::Ticks;
use lanescope_sys::folder;
use lanescope_sys::scheduler::{self, Times};
use rustc_hash::FxHashMap;

use super::slots::{self, OpenCall, Owned, Slot};
use super::timing::{LONG_US, ticks_between, ticks_in};
use super::{describe, preemption, writer};
use crate::core::recorder::{self, PerProcess, Recorder};
use crate::core::{clock, guard, os};

/// The shortest time between looks.
const PERIOD_US: u64 = 200_000;
/// Looking takes at most one part in this many of a core, however many threads there are.
const TIME_SHARE_DIVISOR: u64 = 200;
/// While the process runs, only a call that is this old is recorded as open.
const OPEN_US: u64 = 100_000;
/// Time without a core is recorded if it is at least this, and one part in a hundred of its period.
const MIN_READY_NS: u64 = 1_000_000;
/// A thread that lives for less than this gets no look of its own as it ends.
const SHORT_LIFE_US: u64 = 10_000;

/// Returns whether there was room for the record.
type Write<'a> = &'a mut dyn FnMut(Record) -> bool;

static OBSERVER: PerProcess<Mutex<Observer>> = PerProcess::new();
static PROCESS_START: AtomicU64 = AtomicU64::new(0);

/// What is known of one thread.
#[derive(Default)]
struct Seen {
    /// The thread's totals at the end of its last period.
    times: Times,
    period_start: Ticks,
    /// The start of the call that the run has as open.
    open_since: Option<Ticks>,
    /// Whether the thread is the program's. It is `None` until that matters.
    is_programs: Option<bool>,
}

#[derive(Default)]
struct Observer {
    threads: FxHashMap<u32, Seen>,
    last_look: Ticks,
    due: Ticks,
}

pub fn start() {
    PROCESS_START.store(clock::now().0, Relaxed);
}

pub fn look_if_due(write: Write) {
    if let Ok(mut observer) = OBSERVER.get().try_lock()
        && let start = clock::now()
        && start >= observer.due
    {
        observer.look(OPEN_US, write);
        let spent = ticks_between(start, clock::now()).min(ticks_in(PERIOD_US / 10));
        observer.due = Ticks(start.0 + ticks_in(PERIOD_US).max(spent * TIME_SHARE_DIVISOR));
    }
}

/// If the saver thread is looking at this very moment, its look serves.
pub fn look_at_the_end(write: Write) {
    if let Ok(mut observer) = OBSERVER.get().try_lock() {
        observer.look(LONG_US, write);
    }
}

/// Records the last period of the calling thread, whose totals are about to be gone.
///
/// The program's other threads would see the descriptor if this one opened `schedstat`. But a
/// thread that is preempted more often than it blocks was ready whenever it neither ran nor has a
/// row, so readers can work that time out.
pub fn look_at_ending_thread(slot: Owned) {
    let end = clock::now();
    if ticks_between(slot.shared().taken(), end) >= ticks_in(SHORT_LIFE_US)
        && recorder::current().is_some_and(Recorder::has_pool)
        && let Some(cpu_ns) = preemption::cpu_ns_if_mostly_preempted()
    {
        let mut observer = guard::lock(OBSERVER.get());
        let seen = observer.seen(slot.tid(), Some(slot.shared()));
        seen.is_programs = Some(true);
        let period_ns = nanoseconds_between(seen.period_start, end);
        let running_ns = cpu_ns.saturating_sub(seen.times.running_ns);
        let times = Times {
            running_ns: cpu_ns,
            ready_ns: seen.times.ready_ns + period_ns.saturating_sub(running_ns),
        };
        seen.end_period(slot.tid(), times, &mut writer::write_own);
    }
}

fn nanoseconds_between(start: Ticks, end: Ticks) -> u64 {
    ticks_between(start, end) / ticks_in(1).max(1) * 1000
}

impl Observer {
    fn seen(&mut self, tid: u32, slot: Option<&Slot>) -> &mut Seen {
        // The first thread may have been there for long before it took a slot.
        let taken = slot.filter(|_| tid != os::pid()).map(Slot::taken);
        let known_absent = self.last_look.max(Ticks(PROCESS_START.load(Relaxed)));
        self.threads.entry(tid).or_insert_with(|| Seen {
            period_start: known_absent.max(taken.unwrap_or_default()),
            ..Seen::default()
        })
    }

    /// Looks at every thread. Calls that are younger than `open_us` do not count as open.
    fn look(&mut self, open_us: u64, write: Write) {
        let start = clock::now();
        let slots: FxHashMap<_, _> = slots::all()
            .filter_map(|slot| Some((slot.tid()?, slot)))
            .collect();
        let names = folder::names(Path::new("/proc/self/task"));
        let mut tids: Vec<u32> = names.filter_map(|name| name.parse().ok()).collect();
        tids.sort_unstable();
        self.threads.retain(|tid, seen| {
            tids.binary_search(tid).is_ok() || !seen.set_open(*tid, None, write)
        });
        // To read the saver's own totals would slow the reaping of the process.
        let saver = recorder::current().and_then(Recorder::saver_tid);
        for tid in tids.into_iter().filter(|tid| Some(*tid) != saver) {
            let slot = slots.get(&tid).copied();
            let seen = self.seen(tid, slot);
            let is_wanted = seen.is_programs != Some(false);
            let times = is_wanted.then(|| Times::of_thread(tid)).flatten();
            let was_busy = times.and_then(|times| seen.end_period(tid, times, write));
            let is_old = |call: &OpenCall| ticks_between(call.start, start) >= ticks_in(open_us);
            // A thread that has left its call by a jump still shows it, but is seen to run.
            let is_stale = |call: &OpenCall| was_busy.is_some_and(|since| call.start < since);
            let call = slot.and_then(Slot::open_call);
            seen.set_open(
                tid,
                call.filter(is_old).filter(|call| !is_stale(call)),
                write,
            );
        }
        self.last_look = start;
    }
}

impl Seen {
    /// Records the thread's time without a core since its last period, if there was enough. Returns
    /// the start of the period if the thread ran for much of it.
    fn end_period(&mut self, tid: u32, times: Times, write: Write) -> Option<Ticks> {
        let period = Scheduling {
            tid,
            start: self.period_start,
            end: clock::now(),
            running_ns: times.running_ns.saturating_sub(self.times.running_ns),
            ready_ns: times.ready_ns.saturating_sub(self.times.ready_ns),
        };
        let period_ns = nanoseconds_between(period.start, period.end);
        let is_wanted = period.ready_ns >= MIN_READY_NS.max(period_ns / 100);
        if !is_wanted || !self.is_programs(tid, write) || write(Record::Scheduling(period)) {
            self.times = times;
            self.period_start = period.end;
        }
        (period.running_ns > period_ns / 4).then_some(period.start)
    }

    /// Tells the program's threads from the agent's by their names. One that has recorded nothing
    /// else is given its name in the run here.
    fn is_programs(&mut self, tid: u32, write: Write) -> bool {
        *self.is_programs.get_or_insert_with(|| {
            let name = scheduler::thread_name(tid).unwrap_or_default();
            let is_programs = tid == os::pid() || !name.starts_with("lanescope");
            if is_programs {
                write(Record::ThreadName {
                    tid,
                    name: name.as_str().into(),
                    chosen: false,
                });
            }
            is_programs
        })
    }

    /// Tells the run of any change in the thread's open call. Returns whether the run is up to
    /// date.
    fn set_open(&mut self, tid: u32, call: Option<OpenCall>, write: Write) -> bool {
        let start = call.map(|call| call.start);
        if start == self.open_since || call.is_some() && !self.is_programs(tid, write) {
            return true;
        }
        let described = call.map(|call| (call, describe::open_call(call, tid)));
        let wait = described.as_ref().map(|(call, description)| {
            let ticks = ticks_between(call.start, clock::now());
            description.to_wait(call.function, call.start, ticks)
        });
        let is_written = write(Record::OpenWait { tid, wait });
        if is_written {
            self.open_since = start;
        }
        is_written
    }
}
