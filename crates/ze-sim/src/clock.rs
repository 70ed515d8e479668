//! The host's clock, each device's counter, and waiting.

use std::sync::LazyLock;
use std::time::Duration;

use lanescope_level_zero::ZE_RESULT_NOT_READY;
use rustix::time::{ClockId, clock_gettime};

use crate::{Result, require, settings};

/// The offset from one device's or tile's counter to the next, so that no two agree.
const TICKS_BETWEEN_DEVICES: u64 = 1_234_567;

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Reads the monotonic clock, on which all the simulator's times are.
pub fn now_ns() -> i64 {
    read(ClockId::Monotonic)
}

/// Reads one moment on the monotonic clock and on the raw one, which the API speaks of. Of three
/// tries, the one that took least time counts.
pub fn now_on_both() -> (i64, i64) {
    let attempt = |_| {
        let before = now_ns();
        let raw = read(ClockId::MonotonicRaw);
        let after = now_ns();
        (after - before, before.midpoint(after), raw)
    };
    let (_, monotonic, raw) = (0..3).map(attempt).min().unwrap_or_default();
    (monotonic, raw)
}

/// Returns a device's counter at a time, cut to `bits`. The first device's reads the `offset`
/// setting at the first call.
pub fn ticks(device: usize, time_ns: i64, bits: u32) -> u64 {
    static START_NS: LazyLock<i64> = LazyLock::new(now_ns);
    let settings = settings::get();
    let elapsed = (time_ns - *START_NS) as f64
        * 1e-9
        * settings.hertz as f64
        * (1.0 + settings.drift_ppm * 1e-6);
    let start = settings
        .offset_ticks
        .wrapping_add(device as u64 * TICKS_BETWEEN_DEVICES);
    start.wrapping_add_signed(elapsed.floor() as i64) & u64::MAX >> (64 - bits)
}

/// Polls until `check` gives something else than "not ready", or the time is up.
pub fn wait<T>(timeout_ns: u64, check: impl Fn() -> Result<T>) -> Result<T> {
    let started_ns = now_ns();
    loop {
        match check() {
            Err(ZE_RESULT_NOT_READY) => {}
            other => return other,
        }
        let waited_ns = (now_ns() - started_ns) as u64;
        require(waited_ns < timeout_ns, ZE_RESULT_NOT_READY)?;
        match waited_ns {
            ..20_000 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_nanos((waited_ns / 8).min(1_000_000))),
        }
    }
}
