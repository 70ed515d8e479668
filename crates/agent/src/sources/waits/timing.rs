//! Times the calls that may block, and picks those that become rows.
//!
//! A long call is a row of its own. Short ones are added up, and the call that takes the sum past a
//! limit stands for them all. The longer a call is, the likelier it is to be that one, so each line
//! and each file gets its share of the time.
//!
//! Reading the clock twice would add a tenth to the smallest system calls. So a thread that has
//! made thousands in quick succession times only one in [`STRIDE`]. It sees that one of the others
//! has blocked by the [`coarse_clock`], and then goes back to timing them all.
//!
//! Even a wrapper that only returns adds a twentieth, on a processor that forgets its return
//! addresses in a system call. So calls on the file that such a thread is busy with are not even
//! watched: the wrapper jumps to the original. A stall among them is found at the next timed call.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_format::record::waits::HostThread;
use lanescope_format::time::{ClockPair, Ticks};

use super::functions::{Function, Subject};
use super::preemption::OwnTime;
use super::slots::{self, Owned, Private};
use super::writer::{self, Length};
use super::{channels, coarse_clock};
use crate::core::clock;
use crate::hook::imports::Arguments;

/// A call that takes this long is a row of its own.
pub const LONG_US: u64 = 100;
/// Short calls make a row each time that they add up to this.
const ESTIMATE_US: u64 = 2000;
/// The number is prime, so that the timed calls do not fall on the same place in a loop.
const STRIDE: u32 = 61;
/// A group of [`STRIDE`] calls is quick if it takes less than this, with all that lies between
/// them.
const QUICK_GROUP_US: u64 = 200;
/// A thread passes over calls while it has this many quick groups to its credit. It loses them all
/// when it blocks.
const QUICK_GROUPS: u32 = 128;
const MAX_QUICK_GROUPS: u32 = 192;
/// A group may be slow only because of an interrupt, so it costs the thread no more than this.
const SLOW_GROUP_COST: u32 = 16;

static CALIBRATION_START: OnceLock<ClockPair> = OnceLock::new();
static TICKS_PER_US: AtomicU64 = AtomicU64::new(1000);

pub fn begin_calibration() {
    CALIBRATION_START.get_or_init(clock::pair);
}

/// Sets the clock's rate. The tens of microseconds that the agent takes to start are enough for
/// that, since the rate only decides what counts as long.
pub fn end_calibration() {
    if let Some(start) = CALIBRATION_START.get() {
        let ticks_per_us = 1000.0 / clock::ns_per_tick(*start, clock::pair());
        TICKS_PER_US.store(ticks_per_us as u64, Relaxed);
    }
}

#[inline(always)]
pub fn ticks_in(microseconds: u64) -> u64 {
    microseconds * TICKS_PER_US.load(Relaxed)
}

pub fn ticks_between(start: Ticks, end: Ticks) -> u64 {
    end.0.saturating_sub(start.0)
}

/// A call, with what had to be found out before it was made.
#[derive(Clone, Copy)]
pub struct Call {
    pub function: &'static Function,
    /// The arguments, laid out as the function's [`Subject`] says.
    pub arguments: Arguments,
    /// The thread that held the lock, or that is being joined.
    pub holder: Option<HostThread>,
    /// The call is known to wait for a lock, although its function has other uses.
    pub is_for_lock: bool,
}

impl Call {
    #[inline(always)]
    pub fn new(function: &'static Function, arguments: Arguments) -> Self {
        Self {
            function,
            arguments,
            holder: None,
            is_for_lock: false,
        }
    }
}

/// A call that has returned.
#[derive(Clone, Copy)]
pub struct Returned {
    pub call: Call,
    pub result: isize,
    pub start: Ticks,
    pub end: Ticks,
}

impl Returned {
    pub fn ticks(&self) -> u64 {
        ticks_between(self.start, self.end)
    }
}

/// How fast one thread is making calls. A signal handler may spoil these counts, which does no
/// harm.
#[derive(Default)]
pub struct Pace {
    /// How many more calls may go untimed.
    skips: Cell<u32>,
    /// The [`coarse_clock`] at the last timed call.
    coarse_time: Cell<u64>,
    /// How many calls were allowed to go untimed after that call.
    granted_skips: Cell<u32>,
    /// The descriptor of the file that the last estimate was for, if it was for one.
    busy_file: Cell<Option<i32>>,
    group_calls: Cell<u32>,
    group_start: Cell<Ticks>,
    quick_groups: Cell<u32>,
    /// The time in short calls that no row stands for yet.
    unrecorded_ticks: Cell<u64>,
}

impl Pace {
    pub fn reset(&self) {
        self.note_blocking();
        self.busy_file.set(None);
        self.unrecorded_ticks.set(0);
    }

    /// Counts a timed call that ended `now`, and decides how many of the next may go untimed.
    /// Returns how many calls have been made since the last timed one.
    fn count_timed_call(&self, now: Ticks) -> u32 {
        let calls = 1 + self.granted_skips.get().saturating_sub(self.skips.get());
        let group_calls = self.group_calls.get() + calls;
        let is_slow = ticks_between(self.group_start.get(), now) >= ticks_in(QUICK_GROUP_US);
        if is_slow || group_calls >= STRIDE {
            let credit = self.quick_groups.get();
            self.quick_groups.set(match is_slow {
                true => credit.saturating_sub(SLOW_GROUP_COST),
                false => MAX_QUICK_GROUPS.min(credit + 1),
            });
            self.group_calls.set(0);
            self.group_start.set(now);
        } else {
            self.group_calls.set(group_calls);
        }
        let is_quick = self.quick_groups.get() >= QUICK_GROUPS && coarse_clock::is_found();
        let skips = if is_quick { STRIDE - 1 } else { 0 };
        self.skips.set(skips);
        self.granted_skips.set(skips);
        self.coarse_time.set(coarse_clock::read());
        calls
    }

    /// Has every call timed again, since a thread that has blocked will probably do so again.
    fn note_blocking(&self) {
        self.quick_groups.set(0);
        self.granted_skips.set(0);
        self.skips.set(0);
    }

    pub fn set_busy_file(&self, descriptor: Option<i32>) {
        self.busy_file.set(descriptor);
    }

    #[inline(always)]
    fn is_on_busy_file(&self, function: &Function, arguments: Arguments) -> bool {
        matches!(function.subject, Subject::Transfer(_))
            && self.busy_file.get() == Some(arguments[0] as i32)
    }

    /// Whether the thread would pass over calls, if only the coarse clock had been found.
    pub fn needs_coarse_clock(&self) -> bool {
        self.quick_groups.get() >= QUICK_GROUPS && !coarse_clock::is_found()
    }
}

/// The thread is closing a descriptor, whose number may next be a socket's.
#[inline(always)]
pub fn forget_busy_file() {
    slots::existing().inspect(|slot| slot.private().pace.set_busy_file(None));
}

/// Makes a call through `pass_on`, and times it unless the thread is making very many.
#[inline(always)]
pub fn sample(
    function: &'static Function,
    arguments: Arguments,
    pass_on: impl Fn() -> isize,
) -> isize {
    if let Some(slot) = slots::existing()
        && let pace = &slot.private().pace
        && pace.skips.get() > 0
        && pace.coarse_time.get() == coarse_clock::read()
    {
        pace.skips.set(pace.skips.get().wrapping_sub(1));
        if pace.is_on_busy_file(function, arguments) {
            return pass_on();
        }
        // These are read now, because a signal handler's calls may change them.
        let start = slot.start();
        let coarse_time = pace.coarse_time.get();
        let result = slot.while_in(function, arguments[0], pass_on);
        if coarse_time != coarse_clock::read() {
            account_for_untimed(slot, Call::new(function, arguments), start, result);
        }
        return result;
    }
    measure_in_sample(Call::new(function, arguments), pass_on)
}

/// This is out of line so that the closure is built only for a call that is timed.
#[cold]
#[inline(never)]
fn measure_in_sample(call: Call, pass_on: impl Fn() -> isize) -> isize {
    time(call, &pass_on, true)
}

/// Makes a call through `pass_on`, and times it.
pub fn measure(call: Call, pass_on: &dyn Fn() -> isize) -> isize {
    time(call, pass_on, false)
}

/// A call that `is_sampled` also stands for those that the thread has passed over before it.
fn time(call: Call, pass_on: &dyn Fn() -> isize, is_sampled: bool) -> isize {
    let Some(slot) = slots::current() else {
        return pass_on();
    };
    let pace = &slot.private().pace;
    if pace.granted_skips.get() > 0 {
        look_for_stall(slot, call);
    }
    let start = slot.private().counts.before_call();
    if let Subject::Transfer(direction) | Subject::Descriptor(direction) = call.function.subject {
        channels::note_use(slot, call.arguments[0] as i32, direction, start);
    }
    let returned = time_from(start, slot, call, pass_on);
    let calls = is_sampled.then(|| pace.count_timed_call(returned.end));
    account(slot, &returned, calls.unwrap_or(1));
    returned.result
}

/// Makes a call whose wait began at `start`.
#[inline(always)]
pub fn time_from(start: Ticks, slot: Owned, call: Call, pass_on: &dyn Fn() -> isize) -> Returned {
    slot.set_start(start, call.holder);
    let result = slot.while_in(call.function, call.arguments[0], pass_on);
    let end = clock::now();
    slot.set_start(end, None);
    Returned {
        call,
        result,
        start,
        end,
    }
}

/// Records a long call, or adds a short one to the thread's sum as that many `calls`.
#[inline]
pub fn account(slot: Owned, returned: &Returned, calls: u32) {
    let ticks = returned.ticks();
    if ticks >= ticks_in(LONG_US) {
        return write_if_still_long(slot, returned);
    }
    // A descriptor that has been closed no longer says whether it was a file's.
    if returned.call.function.subject != Subject::Closed {
        let unrecorded = &slot.private().pace.unrecorded_ticks;
        unrecorded.set(unrecorded.get() + ticks * u64::from(calls));
        if unrecorded.get() >= ticks_in(ESTIMATE_US) {
            writer::write(slot, returned, Length::Estimated(unrecorded.take()));
        }
    }
}

/// Records a long call, less any time for which it had only lost its core.
#[cold]
fn write_if_still_long(slot: Owned, returned: &Returned) {
    let counts = &slot.private().counts;
    let OwnTime { ticks, has_blocked } = counts.own_time(returned.start, returned.end);
    if has_blocked {
        slot.private().pace.note_blocking();
    }
    if ticks >= ticks_in(LONG_US) {
        writer::write(slot, returned, Length::Observed(ticks));
    }
}

/// Looks at an untimed call during which the kernel's timer has ticked. Calls were coming fast, so
/// it is taken to have begun at `start`, when the last timed one ended.
#[cold]
#[inline(never)]
fn account_for_untimed(slot: Owned, call: Call, start: Ticks, result: isize) {
    let returned = Returned {
        call,
        result,
        start,
        end: clock::now(),
    };
    if returned.ticks() >= ticks_in(QUICK_GROUP_US) && super::is_on() {
        write_if_still_long(slot, &returned);
    }
}

/// Looks whether the thread has blocked since its last timed call, and so in one that it passed
/// over. If `call`, which is about to be made, is on the busy file, it stands for that one.
fn look_for_stall(slot: Owned, call: Call) {
    let Private { pace, counts, .. } = slot.private();
    let start = slot.start();
    let end = clock::now();
    let gap = ticks_between(start, end);
    if gap < ticks_in(QUICK_GROUP_US) {
        return;
    }
    let ticks = counts.blocked_ticks().min(gap);
    if ticks < ticks_in(LONG_US) {
        return;
    }
    pace.note_blocking();
    if pace.is_on_busy_file(call.function, call.arguments) {
        let returned = Returned {
            call,
            result: 0,
            start,
            end,
        };
        writer::write(slot, &returned, Length::Estimated(ticks));
    }
}
