//! Measures how long a device was busy: the length of the union of its ops.
//!
//! Ops arrive only roughly in order of time. The latest busy intervals are merged in memory, where
//! a late op can still join them. Older ones go to a temporary file, which is read again only if an
//! op comes later even than that.

use std::collections::VecDeque;
use std::io;

use lanescope_spill::Sorter;

use crate::intervals::{Interval, Union};

/// The number of disjoint intervals that stay in memory. An op seldom arrives later than this many
/// others.
const MAX_RECENT: usize = 1 << 16;

#[derive(Default)]
pub struct BusyTime {
    /// The starts and ends of disjoint intervals, in order, and all after `horizon_ns`.
    recent: VecDeque<(i64, i64)>,
    /// The intervals before `horizon_ns`.
    older: Sorter<Interval>,
    /// The length of `older`, if there are no late ops.
    older_ns: i64,
    /// The end of the last interval that has left memory.
    horizon_ns: Option<i64>,
    has_late_ops: bool,
    /// Why `older` is incomplete, which matters only if it is read.
    spill_error: Option<io::Error>,
    /// The first start and the last end.
    bounds: Option<(i64, i64)>,
}

impl BusyTime {
    pub fn add(&mut self, mut start_ns: i64, end_ns: i64) {
        let (first, last) = self.bounds.unwrap_or((start_ns, end_ns));
        self.bounds = Some((first.min(start_ns), last.max(end_ns)));
        if let Some(horizon_ns) = self.horizon_ns.filter(|horizon_ns| start_ns < *horizon_ns) {
            self.has_late_ops = true;
            self.spill(start_ns, end_ns.min(horizon_ns));
            start_ns = horizon_ns;
        }
        if start_ns >= end_ns {
            return;
        }
        if self
            .recent
            .back()
            .is_none_or(|(_, last_ns)| *last_ns < start_ns)
        {
            self.recent.push_back((start_ns, end_ns));
        } else {
            let first = self.recent.partition_point(|(_, end)| *end < start_ns);
            let touched = self
                .recent
                .drain(first..self.recent.partition_point(|(start, _)| *start <= end_ns));
            let union = touched.fold((start_ns, end_ns), |(from, to), (start, end)| {
                (from.min(start), to.max(end))
            });
            self.recent.insert(first, union);
        }
        if self.recent.len() > MAX_RECENT
            && let Some((start_ns, end_ns)) = self.recent.pop_front()
        {
            self.older_ns += end_ns - start_ns;
            self.horizon_ns = Some(end_ns);
            self.spill(start_ns, end_ns);
        }
    }

    fn spill(&mut self, start_ns: i64, end_ns: i64) {
        if self.spill_error.is_none() {
            self.spill_error = self.older.push(Interval { start_ns, end_ns }).err();
        }
    }

    /// Returns the time from the first op's start to the last one's end.
    pub fn span_ns(&self) -> i64 {
        self.bounds.map_or(0, |(first, last)| last - first)
    }

    pub fn into_busy_ns(self) -> io::Result<i64> {
        let recent_ns: i64 = self.recent.iter().map(|(start, end)| end - start).sum();
        if !self.has_late_ops {
            return Ok(recent_ns + self.older_ns);
        }
        self.spill_error.map_or(Ok(()), Err)?;
        let mut older = Union::default();
        self.older.drain(|Interval { start_ns, end_ns }| {
            older.add(start_ns, end_ns);
            Ok(())
        })?;
        Ok(recent_ns + older.total_ns)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn busy_time_is_the_union_in_any_order(ops in prop::collection::vec((0..300_i64, 0..30_i64), 0..40)) {
            let mut busy = BusyTime::default();
            ops.iter().for_each(|(start, len)| busy.add(*start, start + len));
            let covered = (0..330).filter(|time| ops.iter().any(|(start, len)| (*start..start + len).contains(time)));
            prop_assert_eq!(busy.into_busy_ns()?, covered.count() as i64);
        }
    }

    #[test]
    fn ops_that_arrive_after_very_many_later_ones_count_exactly() {
        let busy_ns_with = |late: &[(i64, i64)]| {
            let mut busy = BusyTime::default();
            (10..200_010).for_each(|index| busy.add(index * 10, index * 10 + 3));
            assert!(busy.recent.len() <= MAX_RECENT);
            late.iter().for_each(|(start, end)| busy.add(*start, *end));
            busy.into_busy_ns().unwrap()
        };
        assert_eq!(busy_ns_with(&[]), 600_000);
        assert_eq!(busy_ns_with(&[(0, 3_000_000)]), 3_000_000);
        assert_eq!(busy_ns_with(&[(100, 103), (110, 113), (123, 129)]), 600_006);
    }
}
