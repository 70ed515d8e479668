//! Sets of ranks, as people write them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A set of ranks, kept as disjoint ranges in order. It reads and prints as `0,8-15`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSet(Vec<RangeInclusive<u32>>);

impl RankSet {
    /// No job is larger, so a size that is read from a run is cut to this.
    pub const MAX_SIZE: u32 = 1 << 24;

    fn of_ranges(mut ranges: Vec<RangeInclusive<u32>>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|later, earlier| {
            let touches = *later.start() <= earlier.end().saturating_add(1);
            if touches {
                *earlier = *earlier.start()..=*earlier.end().max(later.end());
            }
            touches
        });
        Self(ranges)
    }

    pub fn contains(&self, rank: u32) -> bool {
        self.0.iter().any(|range| range.contains(&rank))
    }

    /// Counts the ranks of the set that exist in a job of this size.
    pub fn count_below(&self, size: u32) -> u32 {
        self.0
            .iter()
            .map(|range| {
                range
                    .end()
                    .saturating_add(1)
                    .min(size)
                    .saturating_sub(*range.start())
            })
            .sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Names the set in a sentence, as in `rank 3` or `ranks 0-2,5`.
    pub fn phrase(&self) -> String {
        format!(
            "rank{} {self}",
            if self.count_below(u32::MAX) == 1 {
                ""
            } else {
                "s"
            }
        )
    }
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        Self::of_ranges(ranks.into_iter().map(|rank| rank..=rank).collect())
    }
}

impl FromStr for RankSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|range| !range.is_empty())
        };
        let ranges: Option<_> = text.split(',').map(range).collect();
        ranges
            .map(Self::of_ranges)
            .ok_or_else(|| "give ranks and rising ranges, as in 0,8-15".into())
    }
}

impl fmt::Display for RankSet {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let part = |range: &RangeInclusive<u32>| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        formatter.write_str(&self.0.iter().map(part).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_merged_and_counted() {
        let set: RankSet = "9, 0,4-7,5-6,8,20-4294967295".parse().unwrap();
        assert_eq!(set.phrase(), "ranks 0,4-9,20-4294967295");
        assert_eq!([0, 5, 22].map(|size| set.count_below(size)), [0, 2, 9]);
        assert_eq!(RankSet::from_iter([3, 3]).phrase(), "rank 3");
        for text in ["", "3-1", "1,", "-1", "all"] {
            assert!(text.parse::<RankSet>().is_err(), "{text}");
        }
    }
}
