//! Puts a device's timestamps on the host's clock. Both of its counters wrap, and its rate drifts,
//! so the two clocks are read together now and then, and times are interpolated between those
//! samples.

use std::collections::VecDeque;

use lanescope_format::time::Nanos;

use crate::core::clock;

const MAX_SAMPLES: usize = 256;
/// The shortest stretch over which the rate is measured. Over a shorter one the samples' jitter
/// outweighs the drift, and the nominal rate is better.
const MIN_STRETCH_NS: i64 = 500_000;
/// The longest that a sample is relied on before another is taken.
const MAX_AGE_NS: i64 = 50_000_000;
/// How far after the present a stamp may seem to lie.
const MAX_AHEAD_NS: f64 = 10e6;

/// A device's counter as it would read if it never wrapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct DeviceTicks(i64);

#[derive(Clone, Copy)]
struct Sample {
    ticks: DeviceTicks,
    ns: i64,
}

/// The mapping from one device's counter to the host's monotonic clock.
pub struct DeviceClock {
    /// The valid bits of the global counter.
    global_bits: u32,
    /// The valid bits of a kernel's stamps, which may be fewer.
    kernel_bits: u32,
    ns_per_tick: f64,
    /// The samples, which rise in both units. There is always at least one.
    samples: VecDeque<Sample>,
    /// The latest end that was given out.
    last_end: Sample,
}

/// Returns the value that is nearest to 0 among those with the same low `bits`.
fn signed(value: i64, bits: u32) -> i64 {
    value << (64 - bits) >> (64 - bits)
}

impl DeviceClock {
    /// Makes a clock whose first sample is the global counter's `reading` at `ns`.
    pub fn new(hertz: f64, global_bits: u32, kernel_bits: u32, reading: u64, ns: i64) -> Self {
        let sane = |bits| if (1..62).contains(&bits) { bits } else { 62 };
        let global_bits = sane(global_bits);
        let first = Sample {
            ticks: DeviceTicks(signed(reading as i64, global_bits)),
            ns,
        };
        Self {
            global_bits,
            kernel_bits: sane(kernel_bits).min(global_bits),
            ns_per_tick: 1e9 / hertz,
            samples: [first].into(),
            last_end: first,
        }
    }

    /// Returns how long a kernel's stamps take to wrap around.
    pub fn wrap_ns(&self) -> f64 {
        (1_u64 << self.kernel_bits) as f64 * self.ns_per_tick
    }

    fn latest(&self) -> Sample {
        self.samples[self.samples.len() - 1]
    }

    /// Whether a new sample is due. The rate is trusted for half as long as it has been measured.
    pub fn needs_sample(&self, now_ns: i64) -> bool {
        let latest_ns = self.latest().ns;
        now_ns - latest_ns
            > ((latest_ns - self.samples[0].ns) / 2).clamp(MIN_STRETCH_NS, MAX_AGE_NS)
    }

    pub fn add_sample(&mut self, reading: u64, ns: i64) {
        let expected = self.ticks_at(ns).0;
        let ticks = DeviceTicks(
            expected + signed((reading as i64).wrapping_sub(expected), self.global_bits),
        );
        if ticks > self.latest().ticks && ns > self.latest().ns {
            if self.samples.len() == MAX_SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_back(Sample { ticks, ns });
            let first = self.samples[0];
            self.ns_per_tick = (ns - first.ns) as f64 / (ticks.0 - first.ticks.0) as f64;
        }
    }

    fn ticks_at(&self, ns: i64) -> DeviceTicks {
        let latest = self.latest();
        DeviceTicks(
            latest
                .ticks
                .0
                .saturating_add(((ns - latest.ns) as f64 / self.ns_per_tick) as i64),
        )
    }

    fn ns_at(&self, ticks: DeviceTicks) -> i64 {
        let after = if ticks >= self.latest().ticks {
            self.samples.len()
        } else {
            self.samples.partition_point(|sample| sample.ticks <= ticks)
        };
        let from = self.samples[after.saturating_sub(1)];
        let ns_per_tick = match self.samples.get(after).filter(|_| after > 0) {
            Some(to) => (to.ns - from.ns) as f64 / (to.ticks.0 - from.ticks.0) as f64,
            None => self.ns_per_tick,
        };
        from.ns
            .saturating_add((ticks.0.saturating_sub(from.ticks.0) as f64 * ns_per_tick) as i64)
    }

    /// Converts the stamps of an op that has ended by `now_ns`, and less than one wrap before.
    /// Returns `None` if its start fails `is_plausible`.
    pub fn place(
        &mut self,
        [start, end]: [u64; 2],
        now_ns: i64,
        is_plausible: impl Fn(i64) -> bool,
    ) -> Option<[i64; 2]> {
        let mask = (1 << self.kernel_bits) - 1;
        let latest = self
            .ticks_at(now_ns)
            .0
            .saturating_add(((MAX_AHEAD_NS / self.ns_per_tick) as i64).min(mask / 8));
        let end_ticks = DeviceTicks(latest - (latest.wrapping_sub(end as i64) & mask));
        let start_ticks = DeviceTicks(
            end_ticks
                .0
                .saturating_sub(end.wrapping_sub(start) as i64 & mask),
        );
        let mut start_ns = self.ns_at(start_ticks);
        let end_ns = self.ns_at(end_ticks);
        // A new sample moves times by a hair, which must not make neighbours overlap.
        if start_ticks >= self.last_end.ticks {
            start_ns = start_ns.max(self.last_end.ns);
        }
        is_plausible(start_ns).then(|| {
            self.last_end = Sample {
                ticks: end_ticks,
                ns: end_ns.max(start_ns),
            };
            [start_ns, self.last_end.ns]
        })
    }
}

/// Returns a device's counter, and the time on the monotonic clock at which it was read. `read`
/// gives the driver's stamp of the host, and the counter.
///
/// If that stamp lies within the call it is exact. Otherwise the middle of the quickest of four
/// calls is taken.
pub fn sample_clock(read: impl Fn() -> Option<(u64, u64)>) -> Option<(u64, i64)> {
    let attempt = |_| {
        let before = Nanos::raw().0;
        let (host, reading) = read()?;
        let call = before..=Nanos::raw().0;
        // The host's stamp should be on the raw clock, but the specification does not say so.
        Some(match host as i64 {
            host if call.contains(&host) => (0, reading, host),
            _ => (call.end() - before, reading, before.midpoint(*call.end())),
        })
    };
    let first = attempt(0)?;
    let (_, reading, raw_ns) = if first.0 == 0 {
        first
    } else {
        (0..3).filter_map(attempt).fold(first, Ord::min)
    };
    Some((reading, raw_ns + clock::monotonic_less_raw_ns()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_hold_across_wraps_of_both_counters_and_with_drift() {
        let ticks = |ns: i64| (ns as f64 * 0.012 * 1.0005) as u64 + 123_456_789;
        let global = |ns| ticks(ns) % (1 << 24);
        let kernel = |ns| ticks(ns) % (1 << 21);
        let mut clock = DeviceClock::new(12e6, 24, 21, global(0), 0);
        for step in 1..2000 {
            let now_ns = step * step * 3000;
            if clock.needs_sample(now_ns) {
                clock.add_sample(global(now_ns), now_ns);
            }
            let truth = [now_ns - 2900 * step, now_ns - 1000];
            let times = clock.place(truth.map(kernel), now_ns, |_| true).unwrap();
            assert!(
                (0..2).all(|side| (times[side] - truth[side]).abs() < 500),
                "{times:?} {truth:?}"
            );
        }
    }
}
