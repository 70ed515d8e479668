//! Takes items in any order, and plays them back one track at a time.

use std::hash::Hash;
use std::io;

use lanescope_spill::{Lanes, SortedLanes};
use rustc_hash::FxHashMap;

use super::{Item, Kind, Listener, Note, Stack};

/// The side tracks of one owner. Items that fit none of them share one more, without nesting.
const MAX_SIDE_TRACKS: usize = 512;

/// A sequence of items that nest. `O` tells whose they are, such as a thread's or a stream's.
pub struct Track<O> {
    pub owner: O,
    /// This is 0 for the owner's main track, and counts its side tracks from 1.
    pub side: usize,
    /// The first start and the last end of its items. With no items the start is after the end.
    pub start_ns: i64,
    pub end_ns: i64,
}

impl<O> Track<O> {
    /// The items of a track that is not nested are played one after another, though they overlap.
    pub fn is_nested(&self) -> bool {
        self.side <= MAX_SIDE_TRACKS
    }
}

/// The items of some tracks. It is fastest if each owner's come roughly in order of their ends.
pub struct Playback<O, N: Note> {
    tracks: Vec<Track<O>>,
    main_tracks: FxHashMap<O, usize>,
    /// The track of the latest item, which mostly takes the next too.
    latest: usize,
    items: Lanes<Item<N>>,
}

impl<O, N: Note> Default for Playback<O, N> {
    fn default() -> Self {
        Self {
            tracks: Vec::new(),
            main_tracks: FxHashMap::default(),
            latest: 0,
            items: Lanes::default(),
        }
    }
}

impl<O: Clone + Eq + Hash, N: Note> Playback<O, N> {
    fn add_track(&mut self, owner: O, side: usize) -> usize {
        self.tracks.push(Track {
            owner,
            side,
            start_ns: i64::MAX,
            end_ns: i64::MIN,
        });
        self.items.add_lane()
    }

    /// Makes sure that the owner has a track. Owners are played in the order of their first
    /// mention.
    pub fn add_owner(&mut self, owner: &O) -> usize {
        self.main_tracks.get(owner).copied().unwrap_or_else(|| {
            let number = self.add_track(owner.clone(), 0);
            self.main_tracks.insert(owner.clone(), number);
            number
        })
    }

    #[inline]
    pub fn push(&mut self, owner: &O, item: Item<N>) -> io::Result<()> {
        if self
            .tracks
            .get(self.latest)
            .is_none_or(|track| track.owner != *owner)
        {
            self.latest = self.add_owner(owner);
        }
        self.push_on(self.latest, item)
    }

    #[inline]
    fn push_on(&mut self, number: usize, item: Item<N>) -> io::Result<()> {
        let track = &mut self.tracks[number];
        track.start_ns = track.start_ns.min(item.start_ns);
        track.end_ns = track.end_ns.max(item.end_ns());
        self.items.push(number, item)
    }

    /// Each owner's main track, with the times of its items so far.
    pub fn tracks(&self) -> &[Track<O>] {
        &self.tracks
    }

    /// The first start and the last end, if there are items.
    pub fn times_ns(&self) -> Option<[i64; 2]> {
        let start_ns = self.tracks.iter().map(|track| track.start_ns).min()?;
        let end_ns = self.tracks.iter().map(|track| track.end_ns).max()?;
        (start_ns <= end_ns).then_some([start_ns, end_ns])
    }

    /// Calls `visit` for each main track, and then for each side track.
    pub fn play(self, mut visit: impl FnMut(Player<O, N>) -> io::Result<()>) -> io::Result<()> {
        let mut round = self;
        // Every item fits the side track that it is moved to, so there are two rounds at most.
        while !round.tracks.is_empty() {
            let mut items = round.items.into_sorted()?;
            let mut next_round = Self::default();
            for track in &round.tracks {
                visit(Player {
                    track,
                    items: &mut items,
                    next_round: &mut next_round,
                })?;
            }
            round = next_round;
        }
        Ok(())
    }
}

/// One track's turn. It must be played or skipped, or the next track would get its items.
pub struct Player<'a, O, N: Note> {
    pub track: &'a Track<O>,
    items: &'a mut SortedLanes<Item<N>>,
    next_round: &'a mut Playback<O, N>,
}

struct SideTrack {
    /// The track's number in the next round.
    number: usize,
    /// The ends of the items that are open on it, the innermost last.
    open_ends_ns: Vec<i64>,
}

impl SideTrack {
    fn has_room_for<N>(&mut self, item: &Item<N>) -> bool {
        while self
            .open_ends_ns
            .pop_if(|end_ns| *end_ns <= item.start_ns)
            .is_some()
        {}
        self.open_ends_ns
            .last()
            .is_none_or(|end_ns| item.kind != Kind::Op && item.end_ns() <= *end_ns)
    }
}

impl<O: Clone + Eq + Hash, N: Note> Player<'_, O, N> {
    /// Returns how many items the track has.
    pub fn skip(self) -> io::Result<u64> {
        let mut count = 0;
        self.items.drain_lane(|_| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }

    pub fn play(self, listener: &mut impl Listener<N>) -> io::Result<()> {
        if !self.track.is_nested() {
            return self.items.drain_lane(|item| {
                listener.enter(item.start_ns, &item, true)?;
                listener.leave(item.end_ns(), &item, true)
            });
        }
        let mut stack = Stack::default();
        let mut sides = Vec::<SideTrack>::new();
        self.items.drain_lane(|item| {
            let Some(mut item) = stack.play(item, listener)? else {
                return Ok(());
            };
            let nested = sides.len().min(MAX_SIDE_TRACKS);
            let side = sides[..nested]
                .iter_mut()
                .position(|side| side.has_room_for(&item));
            let side = side.unwrap_or(nested);
            if side == sides.len() {
                let number = self
                    .next_round
                    .add_track(self.track.owner.clone(), side + 1);
                sides.push(SideTrack {
                    number,
                    open_ends_ns: Vec::new(),
                });
            }
            if side < MAX_SIDE_TRACKS {
                sides[side].open_ends_ns.push(item.end_ns());
            }
            item.kind = Kind::Call;
            self.next_round.push_on(sides[side].number, item)
        })?;
        stack.finish(listener)
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::Kind::*;
    use super::*;

    impl Listener<char> for String {
        fn enter(&mut self, time_ns: i64, item: &Item<char>, is_first: bool) -> io::Result<()> {
            let mark = if is_first { "" } else { "+" };
            write!(self, "{mark}{}{time_ns}(", char::from(item.label as u8))
                .map_err(io::Error::other)
        }

        fn leave(&mut self, time_ns: i64, _: &Item<char>, _: bool) -> io::Result<()> {
            write!(self, "){time_ns} ").map_err(io::Error::other)
        }

        fn point(&mut self, _: i64, note: char) -> io::Result<()> {
            self.push(note);
            Ok(())
        }
    }

    fn span(kind: Kind, name: char, start_ns: i64, end_ns: i64) -> Item<char> {
        Item::span(kind, name.into(), start_ns, end_ns)
    }

    fn played(items: impl IntoIterator<Item = Item<char>>) -> Vec<String> {
        let mut playback = Playback::default();
        let mut tracks = Vec::new();
        items
            .into_iter()
            .for_each(|item| playback.push(&(), item).unwrap());
        playback
            .play(|player| player.play(tracks.push_mut(String::new())))
            .unwrap();
        tracks
            .iter()
            .map(|track| track.trim_end().replace(" )", ")"))
            .collect()
    }

    #[test]
    fn a_range_between_two_wrappers_is_one_piece() {
        let items = [
            span(Call, 'a', 1, 3),
            span(Call, 'b', 4, 5),
            span(Marker, 'm', 2, 7),
            span(Call, 'c', 6, 8),
        ];
        assert_eq!(played(items), ["a1()3 m3(b4()5)6 c6()8"]);
    }

    #[test]
    fn a_piece_stays_if_it_holds_something_or_is_long() {
        let items = [
            span(Call, 'a', 1, 4),
            Item::point(3, '.'),
            span(Marker, 'm', 2, 9_000_000),
        ];
        let items = items.into_iter().chain([span(Call, 'b', 5, 9_000_001)]);
        assert_eq!(
            played(items),
            ["a1(m2(.)4)4 +m4()5 b5(+m5()9000000)9000001"]
        );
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
    fn items_that_fit_no_side_track_are_still_played() {
        let tracks = played((0..600).map(|start| span(Detached, 'r', start, start + 1000)));
        assert_eq!(
            (tracks.len(), tracks.concat().matches('r').count()),
            (MAX_SIDE_TRACKS + 2, 600)
        );
    }

    #[test]
    fn points_stay_in_their_span_when_another_touches_it() {
        let points = [
            Item::point(1, '<'),
            Item::end_point(1, 2, '>'),
            Item::point(2, '['),
        ];
        let items = points
            .into_iter()
            .chain([span(Call, 'a', 1, 2), span(Call, 'b', 2, 3)]);
        assert_eq!(played(items), ["a1(<>)2 b2([)3"]);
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
