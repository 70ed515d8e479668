//! Takes out of a call the time for which its thread had only lost its core.
//!
//! On a busy machine a write of one byte can take 10 ms, because the kernel gives the core away as
//! the call returns. That is no wait for a file. So a thread reads its own counts now and then
//! before a call, and again after a long one. If it was preempted and never blocked, only its time
//! on the CPU belongs to the call, and the rest is left to the count of time without a core.

use std::cell::Cell;
use std::time::Duration;

use lanescope_format::time::Ticks;
use rustix::time::{ClockId, clock_gettime};

use super::timing::{ticks_between, ticks_in};
use crate::core::clock;

/// The counts are read before a call if they are older than this.
const MAX_AGE_US: u64 = 2000;

#[derive(Clone, Copy, Default)]
struct Counts {
    time: Ticks,
    cpu_us: u64,
    times_blocked: i64,
    times_preempted: i64,
}

impl Counts {
    fn of_this_thread() -> Self {
        // SAFETY: zeros are valid in each field, and the kernel fills the structure. The call
        // cannot fail, so it leaves `errno` alone. `getrusage` may be another tool's, which could
        // make a wrapped call and so come back here.
        let usage = unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::syscall(libc::SYS_getrusage, libc::RUSAGE_THREAD, &raw mut usage);
            usage
        };
        let cpu = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        Self {
            time: clock::now(),
            cpu_us: cpu.as_micros() as u64,
            times_blocked: usage.ru_nvcsw,
            times_preempted: usage.ru_nivcsw,
        }
    }
}

/// Returns the calling thread's time on the CPU, if it has been preempted more often than it has
/// blocked.
pub fn cpu_ns_if_mostly_preempted() -> Option<u64> {
    let counts = Counts::of_this_thread();
    (counts.times_preempted > counts.times_blocked).then_some(counts.cpu_us * 1000)
}

/// The part of a call that was not spent waiting for a core, as far as can be told.
pub struct OwnTime {
    pub ticks: u64,
    pub has_blocked: bool,
}

/// One thread's counts, as it last read them.
#[derive(Default)]
pub struct LastCounts(Cell<Counts>);

impl LastCounts {
    /// Returns the time at which a call begins, having read the counts if they are old.
    #[inline(always)]
    pub fn before_call(&self) -> Ticks {
        let now = clock::now();
        if ticks_between(self.0.get().time, now) < ticks_in(MAX_AGE_US) {
            now
        } else {
            self.renew()
        }
    }

    #[cold]
    fn renew(&self) -> Ticks {
        self.0.set(Counts::of_this_thread());
        self.0.get().time
    }

    pub fn forget(&self) {
        self.0.take();
    }

    /// Returns how long the thread has been blocked since it last read its counts. If it has been
    /// preempted too, that cannot be told, and this is 0.
    pub fn blocked_ticks(&self) -> u64 {
        let after = Counts::of_this_thread();
        let before = self.0.replace(after);
        if after.times_blocked == before.times_blocked
            || after.times_preempted != before.times_preempted
        {
            return 0;
        }
        let on_cpu = ticks_in(after.cpu_us.saturating_sub(before.cpu_us));
        ticks_between(before.time, after.time).saturating_sub(on_cpu)
    }

    /// Returns how much of the call that has just returned was its own time.
    pub fn own_time(&self, start: Ticks, end: Ticks) -> OwnTime {
        let after = Counts::of_this_thread();
        let before = self.0.replace(after);
        let mut ticks = ticks_between(start, end);
        let has_blocked = after.times_blocked != before.times_blocked;
        let was_preempted = after.times_preempted != before.times_preempted;
        // A signal handler may have read the counts within the call.
        if was_preempted && !has_blocked && before.time <= start {
            let on_cpu = ticks_in(after.cpu_us.saturating_sub(before.cpu_us));
            let outside = ticks_between(before.time, start) + ticks_between(end, after.time);
            ticks = ticks.min(on_cpu.saturating_sub(outside));
        }
        OwnTime { ticks, has_blocked }
    }
}
