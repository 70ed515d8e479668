//! Finds, in a list of boxes, those that overlap a given box.
//!
//! A box has bounds in each of a few dimensions. Above the list stands a tree in which each node
//! is the box around its children. Rows come in order of time, and ids and correlations grow with
//! time, so neighbours are alike and the boxes are tight without any sorting.

use crate::condition::Bounds;

const CHILDREN: usize = 4;

/// The least and the greatest value in one dimension.
#[derive(Clone, Copy)]
pub struct Extent {
    pub low: i64,
    pub high: i64,
}

impl Extent {
    pub const EMPTY: Self = Self {
        low: i64::MAX,
        high: i64::MIN,
    };

    pub fn around(values: &[i64]) -> Self {
        let point = |value: &i64| Self::from(&(*value..=*value));
        values.iter().map(point).fold(Self::EMPTY, Self::union)
    }

    fn union(self, other: Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
        }
    }

    #[inline]
    pub fn contains(self, value: i64) -> bool {
        (self.low <= value) & (value <= self.high)
    }
}

impl From<&Bounds> for Extent {
    fn from(bounds: &Bounds) -> Self {
        Self {
            low: *bounds.start(),
            high: *bounds.end(),
        }
    }
}

pub struct Zones {
    dimensions: usize,
    /// The list comes first, and the root's children last.
    levels: Vec<Level>,
}

struct Level {
    boxes: usize,
    /// The extents of one box after another.
    extents: Vec<Extent>,
}

impl Zones {
    /// `extents` has those of one box after another.
    pub fn new(boxes: usize, dimensions: usize, extents: Vec<Extent>) -> Self {
        let mut levels = vec![Level { boxes, extents }];
        while let Some(below) = levels.last().filter(|level| level.boxes > CHILDREN) {
            let boxes = below.boxes.div_ceil(CHILDREN);
            let mut extents = vec![Extent::EMPTY; boxes * dimensions];
            for child in 0..below.boxes {
                let parent = &mut extents[child / CHILDREN * dimensions..][..dimensions];
                for (own, childs) in parent.iter_mut().zip(&below.extents[child * dimensions..]) {
                    *own = own.union(*childs);
                }
            }
            levels.push(Level { boxes, extents });
        }
        Self { dimensions, levels }
    }

    /// The first box from `index` on that overlaps `wanted`. Counts the boxes that it looks at.
    #[inline]
    pub fn next(&self, mut index: usize, wanted: &[Extent], looks: &mut i64) -> Option<usize> {
        let mut level = 0;
        loop {
            // A first child's parent speaks for its siblings too.
            while index.is_multiple_of(CHILDREN) && level + 1 < self.levels.len() {
                index /= CHILDREN;
                level += 1;
            }
            loop {
                let Level { boxes, extents } = &self.levels[level];
                if index >= *boxes {
                    return None;
                }
                *looks += 1;
                let pairs = extents[index * self.dimensions..].iter().zip(wanted);
                let overlaps = pairs.fold(true, |overlaps, (own, wanted)| {
                    overlaps & (own.low <= wanted.high) & (wanted.low <= own.high)
                });
                if !overlaps {
                    break;
                }
                if level == 0 {
                    return Some(index);
                }
                level -= 1;
                index *= CHILDREN;
            }
            index += 1;
        }
    }

    pub fn size_bytes(&self) -> usize {
        (self.levels.iter().map(|level| size_of_val(&*level.extents))).sum()
    }
}
