//! A process's place in its job, and sets of ranks as people write them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// The variables in which one kind of job launcher gives a process its rank and the number of ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Convention {
    rank: &'static str,
    /// `None` if the launcher does not say.
    size: Option<&'static str>,
}

pub const TORCH: Convention = Convention {
    rank: "RANK",
    size: Some("WORLD_SIZE"),
};
pub const OPEN_MPI: Convention = Convention {
    rank: "OMPI_COMM_WORLD_RANK",
    size: Some("OMPI_COMM_WORLD_SIZE"),
};
pub const PMIX: Convention = Convention {
    rank: "PMIX_RANK",
    size: None,
};
pub const PMI: Convention = Convention {
    rank: "PMI_RANK",
    size: Some("PMI_SIZE"),
};
pub const PALS: Convention = Convention {
    rank: "PALS_RANKID",
    size: None,
};
pub const FLUX: Convention = Convention {
    rank: "FLUX_TASK_RANK",
    size: Some("FLUX_JOB_SIZE"),
};
const MVAPICH: Convention = Convention {
    rank: "MV2_COMM_WORLD_RANK",
    size: Some("MV2_COMM_WORLD_SIZE"),
};
const ALPS: Convention = Convention {
    rank: "ALPS_APP_PE",
    size: None,
};
pub const SLURM: Convention = Convention {
    rank: "SLURM_PROCID",
    size: Some("SLURM_STEP_NUM_TASKS"),
};

/// Each comes before those that may have started it.
const CONVENTIONS: [Convention; 9] = [TORCH, OPEN_MPI, PMIX, PMI, PALS, FLUX, MVAPICH, ALPS, SLURM];

/// The first of these that holds a number gives a process's rank.
pub const RANK_VARIABLES: [&str; CONVENTIONS.len()] = {
    let mut names = [""; CONVENTIONS.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = CONVENTIONS[index].rank;
        index += 1;
    }
    names
};

impl Convention {
    /// The calling process's rank, if it was started in this way.
    pub fn rank(self) -> Option<u32> {
        number_in(self.rank)
    }

    pub fn size(self) -> Option<u32> {
        number_in(self.size?)
    }
}

fn number_in(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The calling process's rank, and how many its job has.
pub fn of_this_process() -> (Option<u32>, Option<u32>) {
    let Some(first) = CONVENTIONS
        .into_iter()
        .find(|convention| convention.rank().is_some())
    else {
        return (None, None);
    };
    // PMIx gives no size, but the launcher that offers it may do so in variables of its own.
    let size_beside_pmix = || {
        let agrees = |other: &Convention| first == PMIX && other.rank() == first.rank();
        [PMI, FLUX, SLURM]
            .into_iter()
            .filter(agrees)
            .find_map(Convention::size)
    };
    (first.rank(), first.size().or_else(size_beside_pmix))
}

/// Disjoint ranges, in order. It reads and prints as `0,8-15`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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

    /// As in `rank 3` and `ranks 0-2,5`.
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
