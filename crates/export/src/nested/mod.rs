//! Plays spans back as enters and leaves that nest, a track at a time, for the formats that are call stacks.
//!
//! Calls and ops keep their times: one that cannot nest moves to a side track of its lane. Markers stay on
//! their lane, in pieces if they must.

mod stack;

use std::cmp::Reverse;
use std::hash::Hash;
use std::io;

use lanescope_spill::{Keyed, Lanes, SortedLanes};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::stack::Stack;

/// For each lane. Rows that fit none of these share one more track, on which they are not nested.
const MAX_SIDE_TRACKS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Call,
    Marker,
    /// Always goes to a side track.
    Detached,
    /// Encloses nothing.
    Op,
    Point,
}

/// `N` is whatever else a format wants to know of it.
#[derive(Serialize, Deserialize)]
pub struct Row<N> {
    pub start_ns: i64,
    /// A point has none. It uses the field to come before or after the spans that start at its time.
    length_ns: i64,
    /// Orders the spans that have the same times.
    pub depth: u16,
    kind: Kind,
    pub region: u32,
    pub note: Option<Box<N>>,
}

impl<N> Row<N> {
    #[inline]
    pub fn span(kind: Kind, region: u32, start_ns: i64, end_ns: i64) -> Self {
        Self {
            start_ns,
            length_ns: (end_ns - start_ns).max(0),
            depth: 0,
            kind,
            region,
            note: None,
        }
    }

    /// It lies in any span that starts at its time.
    pub fn point(time_ns: i64, note: N) -> Self {
        Self {
            length_ns: -1,
            note: Some(Box::new(note)),
            ..Self::span(Kind::Point, 0, time_ns, time_ns)
        }
    }

    /// The point at which something ends. It lies in any span that ends with it.
    pub fn end_point(start_ns: i64, end_ns: i64, note: N) -> Self {
        let point = Self::point(end_ns.max(start_ns), note);
        if start_ns < end_ns {
            Self {
                length_ns: i64::MAX,
                ..point
            }
        } else {
            point
        }
    }

    #[inline]
    pub fn end_ns(&self) -> i64 {
        if self.kind == Kind::Point {
            self.start_ns
        } else {
            self.start_ns + self.length_ns
        }
    }
}

pub trait Note: Serialize + DeserializeOwned + Send + 'static {}

impl<N: Serialize + DeserializeOwned + Send + 'static> Note for N {}

impl<N: Note> Keyed for Row<N> {
    type Key = (i64, Reverse<i64>, u16);

    #[inline]
    fn key(&self) -> Self::Key {
        (self.start_ns, Reverse(self.length_ns), self.depth)
    }
}

/// Hears one track, in the order of time. `is_first` is false for the further pieces of a marker.
pub trait Listener<N> {
    fn enter(&mut self, time_ns: i64, row: &Row<N>, is_first: bool) -> io::Result<()>;
    fn leave(&mut self, time_ns: i64, row: &Row<N>, is_first: bool) -> io::Result<()>;
    fn point(&mut self, time_ns: i64, note: N) -> io::Result<()>;
}

pub struct Track<L> {
    pub lane: L,
    /// 0 for the lane's own track.
    pub side: usize,
    /// They cover its rows, and are the wrong way round if it has none.
    pub start_ns: i64,
    pub end_ns: i64,
}

impl<L> Track<L> {
    /// If not, its rows are played one after the other, whole, though they overlap in time.
    pub fn is_nested(&self) -> bool {
        self.side <= MAX_SIDE_TRACKS
    }
}

/// Takes rows in any order, and is fastest if each lane's come about as they end.
pub struct Script<L, N: Note> {
    tracks: Vec<Track<L>>,
    numbers: FxHashMap<L, usize>,
    latest: usize,
    rows: Lanes<Row<N>>,
}

impl<L, N: Note> Default for Script<L, N> {
    fn default() -> Self {
        Self {
            tracks: Vec::new(),
            numbers: FxHashMap::default(),
            latest: 0,
            rows: Lanes::default(),
        }
    }
}

impl<L: Clone + Eq + Hash, N: Note> Script<L, N> {
    fn add_track(&mut self, lane: L, side: usize) -> usize {
        self.tracks.push(Track {
            lane,
            side,
            start_ns: i64::MAX,
            end_ns: i64::MIN,
        });
        self.rows.add_lane()
    }

    /// Lanes are played in the order in which they are first named.
    pub fn add_lane(&mut self, lane: &L) -> usize {
        self.numbers.get(lane).copied().unwrap_or_else(|| {
            let number = self.add_track(lane.clone(), 0);
            self.numbers.insert(lane.clone(), number);
            number
        })
    }

    #[inline]
    pub fn push(&mut self, lane: &L, row: Row<N>) -> io::Result<()> {
        if self
            .tracks
            .get(self.latest)
            .is_none_or(|track| track.lane != *lane)
        {
            self.latest = self.add_lane(lane);
        }
        self.push_on(self.latest, row)
    }

    #[inline]
    fn push_on(&mut self, number: usize, row: Row<N>) -> io::Result<()> {
        let track = &mut self.tracks[number];
        (track.start_ns, track.end_ns) = (
            track.start_ns.min(row.start_ns),
            track.end_ns.max(row.end_ns()),
        );
        self.rows.push(number, row)
    }

    /// One for each lane, with the times of its rows so far.
    pub fn tracks(&self) -> &[Track<L>] {
        &self.tracks
    }

    /// The first start and the last end, if there are rows.
    pub fn times_ns(&self) -> Option<[i64; 2]> {
        let start_ns = self.tracks.iter().map(|track| track.start_ns).min()?;
        let end_ns = self.tracks.iter().map(|track| track.end_ns).max()?;
        (start_ns <= end_ns).then_some([start_ns, end_ns])
    }

    /// Calls `visit` for each lane, and then for each side track.
    pub fn play(self, mut visit: impl FnMut(Player<L, N>) -> io::Result<()>) -> io::Result<()> {
        let mut script = self;
        // All rows fit their side tracks, so there are two rounds at most.
        while !script.tracks.is_empty() {
            let (mut rows, mut sides) = (script.rows.into_sorted()?, Self::default());
            for track in &script.tracks {
                visit(Player {
                    track,
                    rows: &mut rows,
                    sides: &mut sides,
                })?;
            }
            script = sides;
        }
        Ok(())
    }
}

/// Must be played or skipped.
pub struct Player<'a, L, N: Note> {
    pub track: &'a Track<L>,
    rows: &'a mut SortedLanes<Row<N>>,
    sides: &'a mut Script<L, N>,
}

impl<L: Clone + Eq + Hash, N: Note> Player<'_, L, N> {
    /// Returns how many rows the track has.
    pub fn skip(self) -> io::Result<u64> {
        let mut count = 0;
        self.rows.drain_lane(|_| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }

    pub fn play(self, listener: &mut impl Listener<N>) -> io::Result<()> {
        if !self.track.is_nested() {
            return self.rows.drain_lane(|row| {
                crate::check_cancelled()?;
                listener.enter(row.start_ns, &row, true)?;
                listener.leave(row.end_ns(), &row, true)
            });
        }
        let mut stack = Stack::new(listener);
        // Each one's number, and the ends of its open rows.
        let mut sides: Vec<(usize, Vec<i64>)> = Vec::new();
        self.rows.drain_lane(|mut row| {
            crate::check_cancelled()?;
            if stack.advance_to(&row)? {
                return stack.add(row);
            }
            let has_room = |(_, ends): &mut (usize, Vec<i64>)| {
                while ends.pop_if(|end_ns| *end_ns <= row.start_ns).is_some() {}
                ends.last()
                    .is_none_or(|end_ns| row.kind != Kind::Op && row.end_ns() <= *end_ns)
            };
            let nested_sides = sides.len().min(MAX_SIDE_TRACKS);
            let side = sides[..nested_sides]
                .iter_mut()
                .position(has_room)
                .unwrap_or(nested_sides);
            if side == sides.len() {
                sides.push((
                    self.sides.add_track(self.track.lane.clone(), side + 1),
                    Vec::new(),
                ));
            }
            if side < MAX_SIDE_TRACKS {
                sides[side].1.push(row.end_ns());
            }
            row.kind = Kind::Call;
            self.sides.push_on(sides[side].0, row)
        })?;
        stack.leave_until(i64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::Kind::*;
    use super::*;

    impl Listener<char> for String {
        fn enter(&mut self, time_ns: i64, row: &Row<char>, is_first: bool) -> io::Result<()> {
            let mark = if is_first { "" } else { "+" };
            write!(self, "{mark}{}{time_ns}(", char::from(row.region as u8))
                .map_err(io::Error::other)
        }

        fn leave(&mut self, time_ns: i64, _: &Row<char>, _: bool) -> io::Result<()> {
            write!(self, "){time_ns} ").map_err(io::Error::other)
        }

        fn point(&mut self, _: i64, note: char) -> io::Result<()> {
            self.push(note);
            Ok(())
        }
    }

    fn span(kind: Kind, name: char, start_ns: i64, end_ns: i64) -> Row<char> {
        Row::span(kind, name.into(), start_ns, end_ns)
    }

    fn played(rows: impl IntoIterator<Item = Row<char>>) -> Vec<String> {
        let (mut script, mut tracks) = (Script::default(), Vec::new());
        rows.into_iter()
            .for_each(|row| script.push(&(), row).unwrap());
        script
            .play(|player| player.play(tracks.push_mut(String::new())))
            .unwrap();
        tracks
            .iter()
            .map(|track| track.trim_end().replace(" )", ")"))
            .collect()
    }

    #[test]
    fn a_range_between_two_wrappers_is_one_piece() {
        let rows = [
            span(Call, 'a', 1, 3),
            span(Call, 'b', 4, 5),
            span(Marker, 'm', 2, 7),
            span(Call, 'c', 6, 8),
        ];
        assert_eq!(played(rows), ["a1()3 m3(b4()5)6 c6()8"]);
    }

    #[test]
    fn a_piece_stays_if_it_holds_something_or_is_long() {
        let rows = [
            span(Call, 'a', 1, 4),
            Row::point(3, '.'),
            span(Marker, 'm', 2, 9_000_000),
        ];
        let rows = rows.into_iter().chain([span(Call, 'b', 5, 9_000_001)]);
        assert_eq!(played(rows), ["a1(m2(.)4)4 +m4()5 b5(+m5()9000000)9000001"]);
    }

    #[test]
    fn of_two_markers_that_cross_the_later_is_split() {
        assert_eq!(
            played([span(Marker, 'a', 1, 3), span(Marker, 'b', 2, 4)]),
            ["a1(b2()3)3 +b3()4"]
        );
    }

    #[test]
    fn what_cannot_be_split_moves_aside() {
        let calls = [
            span(Call, 'a', 1, 3),
            span(Call, 'b', 2, 4),
            span(Detached, 'c', 5, 6),
        ];
        assert_eq!(played(calls), ["a1()3", "b2()4 c5()6"]);
        let ops = [
            span(Op, 'a', 1, 9),
            span(Op, 'b', 2, 8),
            span(Op, 'c', 3, 4),
            span(Op, 'd', 9, 10),
        ];
        assert_eq!(played(ops), ["a1()9 d9()10", "b2()8", "c3()4"]);
    }

    #[test]
    fn rows_that_fit_no_side_track_are_still_played() {
        let tracks = played((0..600).map(|start| span(Detached, 'r', start, start + 1000)));
        assert_eq!(
            (tracks.len(), tracks.concat().matches('r').count()),
            (MAX_SIDE_TRACKS + 2, 600)
        );
    }

    #[test]
    fn points_stay_in_their_span_when_another_touches_it() {
        let points = [
            Row::point(1, '<'),
            Row::end_point(1, 2, '>'),
            Row::point(2, '['),
        ];
        let rows = points
            .into_iter()
            .chain([span(Call, 'a', 1, 2), span(Call, 'b', 2, 3)]);
        assert_eq!(played(rows), ["a1(<>)2 b2([)3"]);
    }

    #[test]
    fn many_markers_that_cross_do_not_multiply() {
        let tracks = played((0..300).map(|start| span(Marker, 'm', start, start + 1000))).concat();
        assert_eq!(
            tracks.matches('m').count() - tracks.matches('+').count(),
            300
        );
        assert!(tracks.matches('+').count() < 300);
    }
}
