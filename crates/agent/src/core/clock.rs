//! The clock of events: the processor's counter where the kernel trusts it, and otherwise the
//! monotonic clock. Readers turn ticks into nanoseconds by the [`pair`]s that are saved with them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::time::{ClockPair, Nanos, Ticks};
use lanescope_sys::host::clock_source;

use crate::arch;

pub static USES_COUNTER: AtomicBool = AtomicBool::new(false);

/// Chooses between the two clocks. This must come before the first reading.
pub fn choose() {
    USES_COUNTER.store(arch::COUNTER_CLOCK_SOURCE == Some(&clock_source()), Relaxed);
}

#[inline(always)]
pub fn now() -> Ticks {
    Ticks(if USES_COUNTER.load(Relaxed) {
        arch::read_counter()
    } else {
        monotonic()
    })
}

#[cold]
fn monotonic() -> u64 {
    Nanos::now().0 as u64
}

/// Returns what must be added to a time on the raw clock, at present, to get the monotonic time.
pub fn monotonic_less_raw_ns() -> i64 {
    let attempt = |_| {
        let before = Nanos::now().0;
        let raw = Nanos::raw().0;
        let after = Nanos::now().0;
        (after - before, before.midpoint(after) - raw)
    };
    (0..3).map(attempt).min().unwrap_or_default().1
}

pub fn ns_per_tick(from: ClockPair, to: ClockPair) -> f64 {
    (to.nanos.0 - from.nanos.0).max(1) as f64
        / to.ticks.0.saturating_sub(from.ticks.0).max(1) as f64
}

/// Reads the ticks and the monotonic time together. An interrupt may come between the two readings,
/// so this takes the tightest of a few tries.
pub fn pair() -> ClockPair {
    if !USES_COUNTER.load(Relaxed) {
        let ticks = monotonic();
        return ClockPair {
            ticks: Ticks(ticks),
            nanos: Nanos(ticks as i64),
        };
    }
    let attempt = |_| {
        let before = arch::read_counter();
        let nanos = Nanos::now();
        let width = arch::read_counter().wrapping_sub(before);
        (
            width,
            ClockPair {
                ticks: Ticks(before.wrapping_add(width / 2)),
                nanos,
            },
        )
    };
    (0..3).map(attempt).min().unwrap_or_default().1
}
