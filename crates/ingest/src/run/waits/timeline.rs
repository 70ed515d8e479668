//! Keeps one thread's waits from overlapping, and places the time that was only counted.
//!
//! Whatever comes first keeps its place, and later waits get the time that is still free. So a call
//! that a signal handler interrupted is split around the handler's own wait.

use std::collections::VecDeque;
use std::ops::Range;

/// Only this many of a thread's latest rows are remembered, and nothing is placed before them.
const MAX_TAKEN: usize = 16_384;
/// No period and no estimate reaches further back than this from a wait that has been read.
const MEMORY_NS: i64 = 10_000_000_000;
/// Time without a core is spread over its period, in a row for each stretch of this length.
const SPREAD_NS: i64 = 10_000_000;
/// A long period gets longer stretches, so that it has no more rows than this.
const MAX_STRETCHES: i64 = 2000;
/// The shares of short stretches are gathered until they make a row of this length.
const MIN_SHARE_NS: i64 = 500_000;

struct Taken {
    times: Range<i64>,
    /// The thread may have been on a core meanwhile, as it is when it copies to a file's cache.
    may_have_run: bool,
}

/// What the scheduler did with a thread in one period.
pub struct Period {
    pub times: Range<i64>,
    pub running_ns: i64,
    pub ready_ns: i64,
}

pub struct Timeline {
    /// The stretches that rows have taken, in order of time.
    taken: VecDeque<Taken>,
    /// No time before this is free.
    floor_ns: i64,
}

fn length(times: &Range<i64>) -> i64 {
    times.end - times.start
}

impl Timeline {
    pub fn new(floor_ns: i64) -> Self {
        Self {
            taken: VecDeque::new(),
            floor_ns,
        }
    }

    /// Returns the time at which the last row ends.
    pub fn end_ns(&self) -> i64 {
        let last = self.taken.back();
        last.map_or(self.floor_ns, |taken| taken.times.end)
    }

    /// Gives back the memory of a thread that has ended. Only later time stays free.
    pub fn forget(&mut self) {
        *self = Self::new(self.end_ns());
    }

    /// Forgets the rows that ended long before `time_ns`, so that idle threads take little memory.
    pub fn forget_long_before(&mut self, time_ns: i64) {
        let is_old = |taken: &mut Taken| taken.times.end < time_ns - MEMORY_NS;
        while let Some(oldest) = self.taken.pop_front_if(is_old) {
            self.floor_ns = self.floor_ns.max(oldest.times.end);
        }
    }

    fn position_after(&self, time_ns: i64) -> usize {
        self.taken
            .partition_point(|taken| taken.times.end <= time_ns)
    }

    fn taken_within(&self, times: &Range<i64>) -> impl Iterator<Item = &Taken> {
        let later = self.taken.range(self.position_after(times.start)..);
        later.take_while(|taken| taken.times.start < times.end)
    }

    /// Returns the free stretches within `times`, in order.
    pub fn gaps(&self, times: Range<i64>) -> Vec<Range<i64>> {
        let mut gaps = Vec::new();
        let mut from_ns = times.start.max(self.floor_ns);
        for taken in self.taken_within(&times) {
            gaps.push(from_ns..taken.times.start);
            from_ns = from_ns.max(taken.times.end);
        }
        gaps.push(from_ns..times.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    /// Returns the latest free stretches before the end of `times` that add up to its length. They
    /// are sought no further back than a few times that length.
    pub fn gaps_for_estimate(&self, times: Range<i64>) -> Vec<Range<i64>> {
        const REACH: i64 = 16;
        let mut left_ns = length(&times);
        let from_ns = times.end.saturating_sub(left_ns.saturating_mul(REACH));
        let latest_first = self.gaps(from_ns..times.end).into_iter().rev();
        let used = latest_first.map_while(|gap| {
            let used_ns = length(&gap).min(left_ns);
            left_ns -= used_ns;
            (used_ns > 0).then(|| gap.end - used_ns..gap.end)
        });
        used.collect()
    }

    /// Returns free stretches, spread evenly over the period, for its time without a core.
    ///
    /// A thread that is woken waits for a core before its call returns, and that time is already
    /// part of the call's row. So only what neither the rows nor the thread's running explain is
    /// placed here.
    pub fn gaps_for_period(&self, period: &Period) -> Vec<Range<i64>> {
        let times = &period.times;
        let gaps = self.gaps(times.clone());
        let free_ns: i64 = gaps.iter().map(length).sum();
        let in_rows = self.taken_within(times).filter(|taken| taken.may_have_run);
        let running_in_rows_ns: i64 = in_rows
            .map(|taken| taken.times.end.min(times.end) - taken.times.start.max(times.start))
            .sum();
        let running_ns = (period.running_ns - running_in_rows_ns).max(0);
        let ready_ns = period.ready_ns.min(free_ns - running_ns);
        if ready_ns <= 0 {
            return Vec::new();
        }
        let share = ready_ns as f64 / free_ns as f64;
        let stretch_ns = SPREAD_NS.max(free_ns / MAX_STRETCHES);
        let stretches = gaps.into_iter().flat_map(|gap| {
            let starts = gap.clone().step_by(stretch_ns as usize);
            starts.map(move |start_ns| start_ns..gap.end.min(start_ns + stretch_ns))
        });
        let mut passed_ns = 0;
        let mut placed_ns = 0;
        let placed = stretches.filter_map(|stretch| {
            passed_ns += length(&stretch);
            let due_ns = (passed_ns as f64 * share).round() as i64 - placed_ns;
            let row_ns = due_ns.min(length(&stretch));
            let is_last = passed_ns == free_ns;
            (due_ns >= MIN_SHARE_NS.min(length(&stretch)) || is_last && due_ns > 0).then(|| {
                placed_ns += row_ns;
                stretch.start..stretch.start + row_ns
            })
        });
        placed.collect()
    }

    /// Takes a stretch that is free.
    pub fn take(&mut self, times: Range<i64>, may_have_run: bool) {
        let position = self.position_after(times.start);
        let taken = Taken {
            times,
            may_have_run,
        };
        self.taken.insert(position, taken);
        if self.taken.len() > MAX_TAKEN
            && let Some(oldest) = self.taken.pop_front()
        {
            self.floor_ns = self.floor_ns.max(oldest.times.end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: i64 = 1_000_000;

    fn with_taken(stretches: &[Range<i64>]) -> Timeline {
        let mut timeline = Timeline::new(0);
        for times in stretches {
            timeline.take(times.clone(), false);
        }
        timeline
    }

    #[test]
    fn a_wait_is_split_around_those_within_it() {
        let timeline = with_taken(&[40..50, 10..20]);
        assert_eq!(timeline.gaps(-5..60), [0..10, 20..40, 50..60]);
        assert_eq!(timeline.gaps(12..18), []);
    }

    #[test]
    fn an_estimate_keeps_its_length_by_reaching_back_past_other_waits() {
        let timeline = with_taken(&[50..60, 70..95]);
        assert_eq!(
            timeline.gaps_for_estimate(80..100),
            [95..100, 60..70, 45..50]
        );
    }

    #[test]
    fn time_without_a_core_is_spread_and_is_not_counted_twice() {
        let timeline = with_taken(&[0..20 * MS, 60 * MS..100 * MS]);
        let placed = |running_ms, ready_ms| {
            timeline.gaps_for_period(&Period {
                times: 0..100 * MS,
                running_ns: running_ms * MS,
                ready_ns: ready_ms * MS,
            })
        };
        let two_ms_of_each_ten = [20, 30, 40, 50].map(|ms| ms * MS..(ms + 2) * MS);
        assert_eq!(placed(10, 8), two_ms_of_each_ten);
        assert_eq!(placed(32, 50), two_ms_of_each_ten);
        assert_eq!(placed(40, 50), []);
    }
}
