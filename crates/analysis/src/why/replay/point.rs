//! The arithmetic of the replay.

use std::array;

use rustc_hash::FxHashMap;

use crate::why::ranks::Attendance;

/// The number of scenarios that one replay carries.
pub const COLUMNS: usize = 26;

/// A figure for each scenario.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Row(pub [f64; COLUMNS]);

impl Row {
    /// Adds the given shares of a time.
    #[inline]
    pub fn add(&mut self, shares: &Self, time_ns: i64) {
        for (sum, share) in self.0.iter_mut().zip(shares.0) {
            *sum += share * time_ns as f64;
        }
    }
}

/// A moment of the recording, and how much earlier it comes in each scenario.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub time_ns: i64,
    pub saved: Row,
}

impl Point {
    /// Returns what something that happened at `time_ns` would save if it waited only for this.
    #[inline]
    pub fn saved_at(&self, time_ns: i64) -> Row {
        let slack_ns = time_ns.saturating_sub(self.time_ns) as f64;
        Row(self.saved.0.map(|saved| saved + slack_ns))
    }

    /// Returns the point by which both have happened, whichever is later in each scenario.
    #[inline]
    pub fn latest(&self, other: &Self) -> Self {
        let time_ns = self.time_ns.max(other.time_ns);
        let own = self.saved_at(time_ns);
        let others = other.saved_at(time_ns);
        let lesser = |column: usize| match own.0[column] < others.0[column] {
            true => own.0[column],
            false => others.0[column],
        };
        Self {
            time_ns,
            saved: Row(array::from_fn(lesser)),
        }
    }

    /// Returns the later point, with whichever saves more in each scenario.
    pub fn best(&self, other: &Self) -> Self {
        Self {
            time_ns: self.time_ns.max(other.time_ns),
            saved: Row(array::from_fn(|column| {
                self.saved.0[column].max(other.saved.0[column])
            })),
        }
    }

    /// Returns the point that follows after a fixed lag, but no later than `limit_ns`.
    pub fn after(&self, lag_ns: i64, limit_ns: i64) -> Self {
        Self {
            time_ns: self.time_ns.saturating_add(lag_ns).min(limit_ns),
            ..*self
        }
    }
}

/// The collectives and messages that some rank has yet to leave.
#[derive(Default)]
pub struct Meetings(FxHashMap<u64, Meeting>);

#[derive(Default)]
struct Meeting {
    /// The point by which all those that have come so far had come.
    all: Option<Point>,
    rows_seen: u32,
}

impl Meetings {
    pub fn come(&mut self, attendance: &Attendance, point: &Point) {
        let meeting = self.0.entry(attendance.meeting).or_default();
        meeting.all = Some(meeting.all.map_or(*point, |all| all.latest(point)));
    }

    /// Is done with one of a meeting's rows. Returns the point by which all so far had come.
    pub fn leave(&mut self, attendance: &Attendance) -> Option<Point> {
        let meeting = self.0.entry(attendance.meeting).or_default();
        meeting.rows_seen += 1;
        let all = meeting.all;
        if meeting.rows_seen == attendance.rows {
            self.0.remove(&attendance.meeting);
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(time_ns: i64, saved: [f64; 2]) -> Point {
        let mut row = Row::default();
        row.0[..2].copy_from_slice(&saved);
        Point {
            time_ns,
            saved: row,
        }
    }

    #[test]
    fn a_saving_lasts_only_until_the_other_path_is_the_longer() {
        let early = point(70, [0.0, 0.0]);
        let late = point(100, [10.0, 50.0]);
        assert_eq!(late.latest(&early), point(100, [10.0, 30.0]));
        assert_eq!(early.latest(&late), late.latest(&early));
    }
}
