//! Converts a process's clock ticks to the trace's nanoseconds. Each block records a pair of
//! readings of both clocks, and times are interpolated along straight lines between those pairs.

use std::io;

use lanescope_format::time::{ClockPair, Nanos, Ticks};
use serde::{Deserialize, Serialize};

use super::catalog::Recording;
use super::lane_file::Blocks;

const MIN_SPACING_NS: i64 = 100_000_000;
const MAX_PAIRS: usize = 1 << 16;
/// Each part of a time (a reading, an offset, an extrapolation) is within this of zero, or within
/// three times this for the Unix epoch, so that sums and differences of times cannot overflow.
pub const TIME_LIMIT: i64 = 1 << 60;

/// Maps a host's monotonic clock to the trace's. It is one straight line, so no event moves against
/// its neighbours.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Shift {
    /// The offset at the moment when the host's clock reads `anchor_ns`.
    pub offset_ns: i64,
    pub drift: f64,
    pub anchor_ns: i64,
}

impl Shift {
    pub fn of(&self, Nanos(nanos): Nanos) -> i64 {
        let nanos = nanos.clamp(0, TIME_LIMIT);
        nanos + self.offset_ns + ((nanos - self.anchor_ns) as f64 * self.drift) as i64
    }
}

pub struct Clock {
    /// The pairs rise in both units, and there is at least one.
    pairs: Vec<ClockPair>,
    shift: Shift,
    /// The line last used: it holds for `len` ticks from `from`.
    from: u64,
    len: u64,
    from_ns: i64,
    /// The line's slope in nanoseconds per tick, with 48 bits after the point.
    slope: u64,
}

impl Clock {
    /// Reads the pair of every block. Those that come close together are thinned, since their
    /// jitter would show as a change of rate.
    pub fn read(recording: &Recording) -> io::Result<Self> {
        let mut blocks = Blocks::open(recording)?;
        let mut clock = Self::new(recording.identity.start, recording.shift);
        let mut spacing_ns = MIN_SPACING_NS;
        while let Some(header) = blocks.next_header()? {
            clock.add(header.clock, spacing_ns);
            if clock.pairs.len() == MAX_PAIRS {
                clock.pairs = clock.pairs.iter().step_by(2).copied().collect();
                spacing_ns = spacing_ns.saturating_mul(2);
            }
        }
        Ok(clock)
    }

    pub fn new(start: ClockPair, shift: Shift) -> Self {
        Self {
            pairs: vec![start],
            shift,
            from: 0,
            len: 0,
            from_ns: 0,
            slope: 0,
        }
    }

    /// Adds one pair, for a reader that follows a live run and so meets them one by one.
    pub fn extend(&mut self, pair: ClockPair) {
        if self.pairs.len() == MAX_PAIRS {
            self.pairs.drain(1..MAX_PAIRS / 2);
        }
        self.add(pair, MIN_SPACING_NS);
        self.len = 0;
    }

    /// Converts a time that the agent took on the monotonic clock.
    pub fn shift(&self, nanos: Nanos) -> i64 {
        self.shift.of(nanos)
    }

    fn add(&mut self, pair: ClockPair, spacing_ns: i64) {
        let is_plausible = |last: &ClockPair| {
            pair.ticks > last.ticks && (last.nanos.0..TIME_LIMIT).contains(&pair.nanos.0)
        };
        match &mut self.pairs[..] {
            [.., last] if !is_plausible(last) => {}
            [.., before, last] if last.nanos.0 - before.nanos.0 < spacing_ns => *last = pair,
            _ => self.pairs.push(pair),
        }
    }

    /// Returns the time of the last block.
    pub fn last_ns(&self) -> i64 {
        self.shift(self.pairs[self.pairs.len() - 1].nanos)
    }

    #[inline(always)]
    pub fn nanos(&mut self, Ticks(ticks): Ticks) -> i64 {
        if ticks.wrapping_sub(self.from) >= self.len {
            self.choose_line(ticks);
        }
        let elapsed = (u128::from(ticks.saturating_sub(self.from)) * u128::from(self.slope)) >> 48;
        self.from_ns + elapsed.min(TIME_LIMIT as u128) as i64
    }

    /// Returns a cheaper form of [`Self::nanos`], which gives `None` once the line last used no
    /// longer holds.
    #[inline(always)]
    pub fn along_line(&self) -> impl Fn(Ticks) -> Option<i64> + use<> {
        let Self {
            from,
            len,
            from_ns,
            slope,
            ..
        } = *self;
        let len = len.min(1 << 44);
        move |Ticks(ticks)| {
            let elapsed = Some(ticks.wrapping_sub(from)).filter(|elapsed| *elapsed < len)?;
            Some(from_ns + ((u128::from(elapsed << 16) * u128::from(slope)) >> 64) as i64)
        }
    }

    /// Finds the line for a reading. After the last pair the rate is that of the whole run, and
    /// before the first, time stands still.
    #[cold]
    fn choose_line(&mut self, ticks: u64) {
        let index = self
            .pairs
            .partition_point(|pair| pair.ticks.0 <= ticks)
            .saturating_sub(1);
        let from = self.pairs[index];
        let next = self.pairs.get(index + 1);
        let (a, b) = next.map_or((self.pairs[0], from), |next| (from, *next));
        let slope = (((self.shift(b.nanos) - self.shift(a.nanos)) as u128) << 48)
            .checked_div((b.ticks.0 - a.ticks.0).into());
        self.slope = slope.map_or(1 << 48, |slope| slope.try_into().unwrap_or(u64::MAX));
        self.len = next.map_or(u64::MAX, |next| next.ticks.0) - from.ticks.0;
        self.from = from.ticks.0;
        self.from_ns = self.shift(from.nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_a_change_of_rate_and_ignores_a_pair_that_runs_backwards() {
        let pair = |ticks, nanos| ClockPair {
            ticks: Ticks(ticks),
            nanos: Nanos(nanos),
        };
        let mut clock = Clock::new(
            pair(1000, 0),
            Shift {
                offset_ns: 7,
                ..Shift::default()
            },
        );
        for next in [
            pair(3000, 1000),
            pair(2000, 1500),
            pair(7000, 2000),
            pair(9000, 4000),
        ] {
            clock.add(next, 10);
        }
        let times = [0, 2000, 5000, 8000, 11_000, 3000].map(|ticks| clock.nanos(Ticks(ticks)) - 7);
        assert_eq!(times, [0, 500, 1500, 3000, 5000, 1000]);
    }
}
