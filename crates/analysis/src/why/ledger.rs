//! Sums time by cause and place.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::cause::Cause;
use super::places::{Line, Name, Places, Spot};
use super::{CauseTime, PlaceTime};
use crate::tally::{Key, Sums, Tally};

const MAX_PLACES_SHOWN: usize = 10;

pub type Blame = (Cause, Spot);

impl Key for Blame {
    fn overflow(self) -> Self {
        (self.0, Name::FURTHER.into())
    }
}

impl Sums for i64 {
    fn merge(&mut self, other: Self) {
        *self = self.saturating_add(other);
    }
}

/// Disjoint intervals in order of time, each with the length of those before it.
pub struct Windows(Vec<(i64, i64, i64)>);

impl Windows {
    pub fn union_of(mut intervals: Vec<(i64, i64)>) -> Self {
        intervals.sort_unstable();
        let mut windows = Vec::new();
        let (mut reached_ns, mut total_ns) = (i64::MIN, 0);
        for (start_ns, end_ns) in intervals {
            let start_ns = start_ns.max(reached_ns);
            if start_ns < end_ns {
                windows.push((start_ns, end_ns, total_ns));
                (reached_ns, total_ns) = (end_ns, total_ns + (end_ns - start_ns));
            }
        }
        Self(windows)
    }

    pub fn total_before(&self, time_ns: i64) -> i64 {
        let started = &self.0[..self.0.partition_point(|(start_ns, ..)| *start_ns < time_ns)];
        started
            .last()
            .map_or(0, |(start_ns, end_ns, before_ns)| before_ns + (time_ns.min(*end_ns) - start_ns))
    }

    pub fn overlap_ns(&self, start_ns: i64, end_ns: i64) -> i64 {
        (self.total_before(end_ns) - self.total_before(start_ns)).max(0)
    }
}

pub struct Ledger<'a> {
    /// If given, only time within these counts.
    focus: Option<&'a Windows>,
    sums: Tally<Blame, i64>,
}

impl<'a> Ledger<'a> {
    pub fn new(focus: Option<&'a Windows>) -> Self {
        Self { focus, sums: Tally::default() }
    }

    pub fn charge(&mut self, blame: Blame, start_ns: i64, end_ns: i64) {
        if let time_ns @ 1.. =
            self.focus.map_or(end_ns - start_ns, |focus| focus.overlap_ns(start_ns, end_ns))
        {
            self.sums.add(blame, time_ns);
        }
    }

    pub fn into_causes(self, places: &Places) -> Vec<CauseTime> {
        /// One line launches many kernels, and one `.item()` makes several calls. They are one place, which
        /// goes by the name of the largest.
        #[derive(PartialEq, Eq, PartialOrd, Ord)]
        enum Group {
            UsersLine(Option<Line>),
            Other(Spot),
        }
        let mut rows: Vec<_> = self.sums.into_rows().collect();
        rows.sort_by_key(|((_, spot), time_ns)| (Reverse(*time_ns), *spot));
        let mut by_cause = BTreeMap::<Cause, BTreeMap<Group, (Spot, i64)>>::new();
        for ((cause, spot), time_ns) in rows {
            let group = if spot.is_users() { Group::UsersLine(spot.line) } else { Group::Other(spot) };
            by_cause.entry(cause).or_default().entry(group).or_insert((spot, 0)).1 += time_ns;
        }
        let causes = by_cause.into_iter().map(|(cause, groups)| {
            let mut spots: Vec<_> = groups.into_values().collect();
            spots.sort_by_key(|(_, time_ns)| Reverse(*time_ns));
            let shown = spots.iter().take(MAX_PLACES_SHOWN);
            CauseTime {
                cause,
                place: places.place(spots[0].0),
                idle_ns: spots.iter().map(|(_, time_ns)| time_ns).sum(),
                advice: cause.advice(),
                places: shown
                    .map(|&(spot, idle_ns)| PlaceTime { place: places.place(spot), idle_ns })
                    .collect(),
            }
        });
        let mut causes: Vec<_> = causes.collect();
        causes.sort_by_key(|cause| Reverse(cause.idle_ns));
        causes
    }
}
