//! Brings times onto the trace's clock. A snapshot reads several clocks at one moment, and so
//! relates them.

use std::collections::BTreeMap;
use std::ops::Range;

use lanescope_perfetto::{Clock, ClockSnapshot};
use serde::{Deserialize, Serialize};

use crate::MAX_TIME_NS;

/// The id that stands for the trace's own clock. A packet that names no clock is on it.
pub const TRACE_CLOCK: u32 = 0;
pub const MONOTONIC: u32 = 3;
const BOOTTIME: u32 = 6;
/// Each sequence has its own clocks with these ids.
const PRIVATE: Range<u32> = 64..128;
/// The most readings that are kept. Past it, the last offset of each clock stays in force.
const MAX_ENTRIES: usize = 1 << 18;

/// A time on one of the clocks that all sequences share.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Time {
    pub clock: u32,
    pub ns: i64,
}

impl Time {
    pub fn new(clock: u32, ns: i64) -> Option<Self> {
        (ns.unsigned_abs() <= MAX_TIME_NS).then_some(Self { clock, ns })
    }
}

struct PrivateClock {
    unit_ns: u64,
    /// The last reading, if each time is given as a step from the one before.
    last_ns: Option<i64>,
    /// The time at which this clock read zero.
    origin: Time,
}

#[derive(Default)]
pub struct Clocks {
    primary: Option<u32>,
    units_ns: BTreeMap<u32, u64>,
    /// What to add to reach the trace's clock, by clock and the time from which that holds.
    offsets_ns: BTreeMap<(u32, i64), i64>,
    /// The private clocks, by sequence and id.
    private: BTreeMap<(u32, u32), PrivateClock>,
    /// The number of readings that came after [`MAX_ENTRIES`] others.
    pub ignored: u64,
}

fn nanos(timestamp: u64, unit_ns: u64) -> Option<i64> {
    timestamp
        .checked_mul(unit_ns.max(1))
        .filter(|ns| *ns <= MAX_TIME_NS)
        .map(|ns| ns as i64)
}

impl Clocks {
    /// Takes a snapshot. Its clocks are related to the trace's by way of the one among them that is
    /// nearest to that.
    pub fn add(&mut self, sequence: u32, snapshot: &ClockSnapshot) {
        if self.primary.is_none() && snapshot.primary_trace_clock != 0 {
            self.primary = Some(snapshot.primary_trace_clock);
            self.offsets_ns.clear();
        }
        let read = |clock: &Clock| {
            Time::new(
                clock.clock_id,
                nanos(clock.timestamp, clock.unit_multiplier_ns)?,
            )
        };
        let readings = snapshot
            .clocks
            .iter()
            .filter_map(|clock| Some((clock, read(clock)?)));
        let (private, shared): (Vec<_>, Vec<_>) =
            readings.partition(|(_, time)| PRIVATE.contains(&time.clock));
        let nearest = |time: &Time| {
            (
                !self.is_primary(time.clock),
                self.on_trace_clock(*time).is_none(),
            )
        };
        let Some(anchor) = shared.iter().map(|(_, time)| *time).min_by_key(nearest) else {
            return;
        };
        let trace_ns = self.on_trace_clock(anchor);

        for (clock, time) in shared {
            if self.units_ns.len() < MAX_ENTRIES && self.offsets_ns.len() < MAX_ENTRIES {
                self.units_ns.insert(time.clock, clock.unit_multiplier_ns);
                self.offsets_ns
                    .extend(trace_ns.map(|trace_ns| ((time.clock, time.ns), trace_ns - time.ns)));
            } else {
                self.ignored += 1;
            }
        }
        for (clock, time) in private {
            if self.private.len() < MAX_ENTRIES
                || self.private.contains_key(&(sequence, time.clock))
            {
                let unit_ns = clock.unit_multiplier_ns;
                let last_ns = clock.is_incremental.then_some(time.ns);
                let origin = Time {
                    ns: anchor.ns - time.ns,
                    ..anchor
                };
                self.private.insert(
                    (sequence, time.clock),
                    PrivateClock {
                        unit_ns,
                        last_ns,
                        origin,
                    },
                );
            }
        }
    }

    /// Converts a packet's timestamp. Call it exactly once for every packet that has one, since it
    /// may be a step.
    pub fn read(&mut self, sequence: u32, clock: u32, timestamp: u64) -> Option<Time> {
        if !PRIVATE.contains(&clock) {
            return Time::new(
                clock,
                nanos(timestamp, self.units_ns.get(&clock).copied().unwrap_or(1))?,
            );
        }
        let PrivateClock {
            unit_ns,
            last_ns,
            origin,
        } = self.private.get_mut(&(sequence, clock))?;
        let ns = nanos(timestamp, *unit_ns)?.checked_add(last_ns.unwrap_or(0))?;
        *last_ns = last_ns.and(Some(ns));
        Time::new(origin.clock, origin.ns.checked_add(ns)?)
    }

    fn is_primary(&self, clock: u32) -> bool {
        clock == TRACE_CLOCK || clock == self.primary.unwrap_or(BOOTTIME)
    }

    /// Converts a time by the last snapshot before it, or else by the first.
    pub fn on_trace_clock(&self, Time { clock, ns }: Time) -> Option<i64> {
        if self.is_primary(clock) {
            return Some(ns);
        }
        let before = self
            .offsets_ns
            .range((clock, i64::MIN)..=(clock, ns))
            .next_back();
        let (_, offset_ns) = before.or_else(|| {
            self.offsets_ns
                .range((clock, ns)..=(clock, i64::MAX))
                .next()
        })?;
        Time::new(TRACE_CLOCK, ns + offset_ns).map(|time| time.ns)
    }
}
