//! Spreads intervals over as few tracks as it can, so that none hides another. Markers and device
//! ops may half overlap, and viewers drop or distort such a slice if it shares a track.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// The outermost intervals that a track remembers. Older ones are merged into one, which can only
/// cost an extra track.
const MAX_REMEMBERED: usize = 4096;
/// The tracks that are tried for each interval. An interval that fits none gets one to itself.
pub const MAX_SHARED_TRACKS: usize = 1024;

/// The tracks of several groups, such as streams, under the ids that a format has for them.
pub struct Tracks<G, Id>(FxHashMap<G, (Packing, Vec<Id>)>);

impl<G, Id> Default for Tracks<G, Id> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<G: Clone + Eq + Hash, Id: Copy> Tracks<G, Id> {
    /// Returns `None` if the interval needs a new track, which the caller must then
    /// [add](Self::add).
    pub fn place(&mut self, group: &G, nests: bool, start_ns: i64, end_ns: i64) -> Option<Id> {
        let (packing, ids) = self
            .0
            .entry(group.clone())
            .or_insert_with(|| (Packing::new(nests), Vec::new()));
        ids.get(packing.place(start_ns, end_ns)).copied()
    }

    pub fn add(&mut self, group: &G, id: Id) -> Id {
        if let Some((_, ids)) = self.0.get_mut(group) {
            ids.push(id);
        }
        id
    }
}

/// The tracks of one group. Intervals may come in any order.
pub struct Packing {
    /// Whether an interval may enclose those that came before it.
    nests: bool,
    shared: Vec<Track>,
    /// The number of tracks, with those that are not shared.
    count: usize,
}

impl Packing {
    pub fn new(nests: bool) -> Self {
        Self {
            nests,
            shared: Vec::new(),
            count: 0,
        }
    }

    /// Puts the interval on the first track that has room, and returns that track's number, from 0.
    #[inline]
    pub fn place(&mut self, start_ns: i64, end_ns: i64) -> usize {
        let interval = Interval { start_ns, end_ns };
        if let Some(number) = self
            .shared
            .iter_mut()
            .position(|track| track.try_place(interval, self.nests))
        {
            return number;
        }
        if self.shared.len() < MAX_SHARED_TRACKS {
            self.shared.push(Track([interval].into()));
        }
        self.count += 1;
        self.count - 1
    }
}

#[derive(Clone, Copy)]
struct Interval {
    start_ns: i64,
    end_ns: i64,
}

/// A track's outermost intervals, in order of time. It has at least one.
struct Track(VecDeque<Interval>);

impl Track {
    /// Viewers keep events of equal time in the order in which they were written. So an interval
    /// may start where an earlier one ended, but may not share its start, nor end where it started.
    #[inline]
    fn try_place(&mut self, new: Interval, nests: bool) -> bool {
        let intervals = &mut self.0;
        // The intervals that start within the new one. Mostly it comes after them all.
        let within = if intervals
            .back()
            .is_none_or(|last| last.start_ns < new.start_ns)
        {
            intervals.len()..intervals.len()
        } else {
            let first = intervals.partition_point(|old| old.start_ns < new.start_ns);
            first
                ..intervals
                    .partition_point(|old| old.start_ns <= new.end_ns)
                    .max(first)
        };
        let is_clear_before =
            within.start == 0 || intervals[within.start - 1].end_ns <= new.start_ns;
        let is_enclosed = |old: &Interval| {
            nests
                && old.start_ns > new.start_ns
                && old.start_ns < new.end_ns
                && old.end_ns <= new.end_ns
        };
        if !is_clear_before || !intervals.range(within.clone()).rev().all(is_enclosed) {
            return false;
        }
        intervals.drain(within.clone());
        intervals.insert(within.start, new);
        if intervals.len() > MAX_REMEMBERED
            && let Some(oldest) = intervals.pop_front()
        {
            intervals[0].start_ns = oldest.start_ns;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tracks(nests: bool, intervals: &[(i64, i64)]) -> Vec<usize> {
        let mut packing = Packing::new(nests);
        intervals
            .iter()
            .map(|(start, end)| packing.place(*start, *end))
            .collect()
    }

    #[test]
    fn only_what_nests_or_follows_shares_a_track() {
        assert_eq!(
            tracks(true, &[(2, 3), (4, 6), (1, 6), (5, 9), (6, 10), (0, 11)]),
            [0, 0, 0, 1, 0, 0]
        );
    }

    #[test]
    fn late_ops_fill_gaps_and_never_overlap() {
        assert_eq!(
            tracks(
                false,
                &[(10, 20), (20, 30), (0, 5), (12, 14), (5, 10), (-5, 40)]
            ),
            [0, 0, 0, 1, 1, 2]
        );
    }

    #[test]
    fn instants_at_the_same_time_do_not_hide_each_other() {
        assert_eq!(
            tracks(false, &[(1, 5), (5, 5), (5, 5), (6, 6)]),
            [0, 0, 1, 0]
        );
    }

    #[test]
    fn a_gap_that_is_forgotten_counts_as_taken() {
        let mut intervals: Vec<_> = (0..=MAX_REMEMBERED as i64)
            .map(|n| (10 * n, 10 * n + 5))
            .collect();
        intervals.extend([(6, 8), (26, 28)]);
        assert_eq!(tracks(false, &intervals)[MAX_REMEMBERED..], [0, 1, 0]);
    }
}
