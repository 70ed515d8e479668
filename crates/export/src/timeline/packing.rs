//! Spreads intervals over as few tracks as it can. Viewers drop or distort a slice that half overlaps
//! another on its track, and both markers and device ops do that.

use std::collections::BTreeMap;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Of each track's outermost intervals. Older ones are merged, which can only cost an extra track.
const MAX_REMEMBERED: usize = 4096;
/// Tracks that are tried for each interval. An interval that fits none gets one of its own.
const MAX_SHARED: usize = 1024;

/// The tracks of each group, under the ids that a format has for them.
pub struct Tracks<G, Id>(FxHashMap<G, (Packing, Vec<Id>)>);

impl<G, Id> Default for Tracks<G, Id> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<G: Clone + Eq + Hash, Id: Copy> Tracks<G, Id> {
    /// `None` if the interval needs a new track, which the caller must then [add](Self::add).
    pub fn place(&mut self, group: &G, nests: bool, start_ns: i64, end_ns: i64) -> Option<Id> {
        let (packing, ids) = self
            .0
            .entry(group.clone())
            .or_insert_with(|| (Packing::new(nests), Vec::new()));
        ids.get(packing.place(start_ns, end_ns) as usize).copied()
    }

    pub fn add(&mut self, group: &G, id: Id) -> Id {
        self.0
            .get_mut(group)
            .into_iter()
            .for_each(|(_, ids)| ids.push(id));
        id
    }
}

pub struct Packing {
    /// Whether an interval may enclose those that came before it.
    nests: bool,
    /// Per track, the ends by start.
    tracks: Vec<BTreeMap<i64, i64>>,
    count: u32,
}

impl Packing {
    pub fn new(nests: bool) -> Self {
        Self {
            nests,
            tracks: Vec::new(),
            count: 0,
        }
    }

    /// The track's number, from 0.
    pub fn place(&mut self, start_ns: i64, end_ns: i64) -> u32 {
        if let Some(index) = self
            .tracks
            .iter_mut()
            .position(|track| try_place(track, start_ns, end_ns, self.nests))
        {
            return index as u32;
        }
        if self.tracks.len() < MAX_SHARED {
            self.tracks.push(BTreeMap::from([(start_ns, end_ns)]));
        }
        self.count += 1;
        self.count - 1
    }
}

/// Events of equal time keep the order in which they are written. So an interval may start where an earlier
/// one ended, but may not share its start, nor end where it started.
fn try_place(track: &mut BTreeMap<i64, i64>, start_ns: i64, end_ns: i64, nests: bool) -> bool {
    let is_inside = |(start, end): (&i64, &i64)| {
        nests && *start > start_ns && *start < end_ns && *end <= end_ns
    };
    let clear_before = track
        .range(..start_ns)
        .next_back()
        .is_none_or(|(_, end)| *end <= start_ns);
    if !clear_before || !track.range(start_ns..=end_ns).rev().all(is_inside) {
        return false;
    }
    track
        .extract_if(start_ns..=end_ns, |_, _| true)
        .for_each(drop);
    track.insert(start_ns, end_ns);
    if track.len() > MAX_REMEMBERED
        && let (Some((start, _)), Some((_, end))) = (track.pop_first(), track.pop_first())
    {
        track.insert(start, end);
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tracks(nests: bool, intervals: &[(i64, i64)]) -> Vec<u32> {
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
}
