//! What a window of some lanes looks like, at one resolution.
//!
//! Time is cut into steps of about a pixel. An item of a step or longer is sent as it is. Shorter
//! ones become a crowd, which has the label of its longest and tells how much of its time they
//! fill.

use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use crate::index::{Burst, Cursor, Direction, Index, Item, LabelId, Leaf, Reader, Strip, Summary};
use crate::overview::{Legend, legend};
use crate::time::Window;

/// A crowd's density is given in parts of this.
const DENSITIES: i64 = 8;
/// The steps of all strips that are drawn together, which bounds the memory.
const MAX_BINS: usize = 1 << 18;

/// A window cut into steps.
#[derive(Clone, Copy, Serialize)]
pub struct Grid {
    from_ns: i64,
    step_ns: i64,
    steps: i64,
}

impl Grid {
    /// A step is a power of two long and begins at a multiple of its length, so that a picture does
    /// not shimmer as it is panned.
    pub fn covering(Window { from_ns, to_ns }: Window, pixels: u32) -> Self {
        let step_ns = ((to_ns - from_ns).max(1) as u64)
            .div_ceil(pixels.max(1).into())
            .next_power_of_two() as i64;
        let from_ns = from_ns - from_ns.rem_euclid(step_ns);
        Self {
            from_ns,
            step_ns,
            steps: (to_ns - from_ns) / step_ns + 1,
        }
    }

    fn window(self) -> Window {
        Window {
            from_ns: self.from_ns,
            to_ns: self.from_ns + self.steps * self.step_ns - 1,
        }
    }

    fn step_of(self, time_ns: i64) -> usize {
        ((time_ns - self.from_ns).max(0) >> self.step_ns.trailing_zeros()).min(self.steps - 1)
            as usize
    }
}

/// Some levels of a lane, which the page wants drawn.
pub struct Wanted {
    pub lane: usize,
    pub levels: Range<u32>,
}

#[derive(Serialize)]
pub struct Picture<'a> {
    #[serde(flatten)]
    grid: Grid,
    rows: Vec<DrawnStrip>,
    labels: Legend<'a>,
}

impl Picture<'_> {
    pub fn renumber_lanes(&mut self, new_number: impl Fn(usize) -> usize) {
        self.rows
            .iter_mut()
            .for_each(|strip| strip.lane = new_number(strip.lane));
    }
}

/// The page reads each tuple as an array.
#[derive(Default, Serialize)]
struct DrawnStrip {
    lane: usize,
    level: u32,
    /// Each has its start, its duration and its label. The start counts from the grid's.
    slices: Vec<(i64, i64, LabelId)>,
    /// Each has its first step, its number of steps, its label and its density.
    crowds: Vec<(usize, usize, LabelId, i64)>,
    /// Each has its first step, its number of steps, and a counter's least and greatest value.
    readings: Vec<(usize, usize, f64, f64)>,
}

pub fn draw<'a>(index: &'a Index, wanted: &[Wanted], grid: Grid) -> Result<Picture<'a>> {
    let mut strips = Vec::new();
    for Wanted { lane, levels } in wanted {
        let is_seen = |strip: &Strip| {
            levels.contains(&strip.level) && strip.root.summary.touches(grid.window())
        };
        strips.extend(
            index
                .strips(*lane)?
                .into_iter()
                .filter(is_seen)
                .map(|strip| (*lane, strip)),
        );
    }
    let mut rows = Vec::new();
    for strips in strips.chunks((MAX_BINS / grid.steps as usize).max(1)) {
        rows.extend(draw_strips(strips, grid, &index.file, |burst| {
            index.events.items_of(burst)
        })?);
    }
    let labels = rows.iter().flat_map(|strip| {
        let of_slices = strip.slices.iter().map(|(_, _, label)| *label);
        of_slices.chain(strip.crowds.iter().map(|(_, _, label, _)| *label))
    });
    Ok(Picture {
        grid,
        labels: legend(index.labels(), labels)?,
        rows,
    })
}

/// Draws strips, each given with its lane's number.
///
/// First all that the index has is drawn. What is left are the bursts that are wider than a step.
/// Strips share the store's blocks, so those bursts are read in the order of their blocks.
fn draw_strips(
    strips: &[(usize, Strip)],
    grid: Grid,
    file: &Reader,
    items_of: impl Fn(&Burst) -> Result<Vec<Item>>,
) -> Result<Vec<DrawnStrip>> {
    let mut canvases = Vec::new();
    let mut wide_bursts = Vec::new();
    for (number, (lane, strip)) in strips.iter().enumerate() {
        let canvas = canvases.push_mut(Canvas {
            grid,
            bins: vec![Bin::default(); grid.steps as usize],
            drawn: DrawnStrip {
                lane: *lane,
                level: strip.level,
                ..DrawnStrip::default()
            },
        });
        let mut cursor = Cursor::new(strip, file, Direction::Forwards);
        while let Some(leaf) = cursor.next_leaf(|group| !canvas.try_add(&group.summary))? {
            match leaf {
                Leaf::Item(item) => canvas.add_item(&item),
                Leaf::Burst(burst) if !canvas.try_add(&burst.summary) => {
                    wide_bursts.push((number, burst))
                }
                Leaf::Burst(_) => {}
            }
        }
    }
    wide_bursts.sort_by_key(|(_, burst)| burst.first);
    for (number, burst) in wide_bursts {
        items_of(&burst)?
            .iter()
            .for_each(|item| canvases[number].add_item(item));
    }
    Ok(canvases.into_iter().map(Canvas::finish).collect())
}

/// What lies within one step.
#[derive(Clone, Copy, Default)]
struct Bin {
    busy_ns: i64,
    /// The duration and the label of the longest item.
    longest: Option<(i64, LabelId)>,
    readings: Option<(f64, f64)>,
}

/// One strip while it is drawn. Items may be added in any order.
struct Canvas {
    grid: Grid,
    bins: Vec<Bin>,
    drawn: DrawnStrip,
}

impl Canvas {
    /// Returns false, having added nothing, for what is in sight and too wide for a crowd.
    #[inline]
    fn try_add(&mut self, summary: &Summary) -> bool {
        if !summary.touches(self.grid.window()) {
            return true;
        }
        let is_narrow = summary.end_ns - summary.start_ns < self.grid.step_ns;
        if is_narrow {
            self.add_to_bins(summary);
        }
        is_narrow
    }

    #[inline]
    fn add_item(&mut self, item: &Item) {
        if self.try_add(&item.summary()) {
            return;
        }
        if item.reading.is_some() {
            self.add_to_bins(&item.summary());
        } else {
            self.drawn.slices.push((
                item.start_ns - self.grid.from_ns,
                item.duration_ns(),
                item.label,
            ));
        }
    }

    /// The busy time is shared out evenly among the steps that the summary touches.
    #[inline]
    fn add_to_bins(&mut self, summary: &Summary) {
        let Summary {
            start_ns, end_ns, ..
        } = *summary;
        let first = self.grid.step_of(start_ns);
        let last = self.grid.step_of((end_ns - 1).max(start_ns));
        for (step, bin) in (first as i64..).zip(&mut self.bins[first..=last]) {
            if let Some((low, high)) = summary.readings {
                let (least, greatest) = bin.readings.unwrap_or((low, high));
                bin.readings = Some((least.min(low), greatest.max(high)));
                continue;
            }
            let from_ns = self.grid.from_ns + step * self.grid.step_ns;
            let within_ns = end_ns.min(from_ns + self.grid.step_ns) - start_ns.max(from_ns);
            bin.busy_ns += (summary.busy_ns as f64 * within_ns as f64
                / (end_ns - start_ns).max(1) as f64) as i64;
            bin.longest = bin.longest.max(Some((summary.longest_ns, summary.label)));
        }
    }

    /// Joins neighbouring bins that look the same.
    fn finish(self) -> DrawnStrip {
        let Self {
            grid,
            bins,
            mut drawn,
        } = self;
        drawn.slices.sort_by_key(|(start_ns, ..)| *start_ns);
        let density = |bin: &Bin| {
            ((bin.busy_ns * DENSITIES + grid.step_ns / 2) / grid.step_ns).min(DENSITIES)
        };
        let look = |bin: &Bin| {
            (
                bin.readings,
                bin.longest.map(|(_, label)| (label, density(bin))),
            )
        };
        let mut first = 0;
        for alike in bins.chunk_by(|bin, next| look(bin) == look(next)) {
            match look(&alike[0]) {
                (Some((low, high)), _) => drawn.readings.push((first, alike.len(), low, high)),
                (_, Some((label, density))) => {
                    drawn.crowds.push((first, alike.len(), label, density))
                }
                _ => {}
            }
            first += alike.len();
        }
        drawn
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::index::strip_of;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_item_shows_and_the_picture_is_no_larger_than_its_steps(
            shapes in prop::collection::vec((0..14_u32, 0..12_u32, 0..5_u32), 1..3000),
            grain_ns in prop::sample::select(vec![0, 2_000, 50_000]),
            pixels in 1..2000_u32,
        ) {
            let shapes = shapes.into_iter().map(|(gap, len, label)| ((1 << gap) - 1, (1 << len) - 1, label));
            let (items, strip, file) = strip_of(shapes, grain_ns);
            let whole = strip.root.summary;
            let grid = Grid::covering(Window { from_ns: whole.start_ns, to_ns: whole.end_ns }, pixels);
            let store = |burst: &Burst| {
                assert!(grid.step_ns <= grain_ns, "a coarse picture reads no event");
                Ok(items[burst.first.position as usize..][..burst.count as usize].to_vec())
            };
            let DrawnStrip { slices, crowds, .. } = draw_strips(&[(0, strip)], grid, &file, store).unwrap().remove(0);
            prop_assert!(slices.len().max(crowds.len()) as i64 <= grid.steps && grid.steps <= i64::from(pixels) + 2);
            for item in &items {
                let step = grid.step_of(item.start_ns);
                let is_exact = slices.contains(&(item.start_ns - grid.from_ns, item.duration_ns(), item.label));
                prop_assert_eq!(is_exact, item.duration_ns() >= grid.step_ns);
                prop_assert!(is_exact || crowds.iter().any(|(first, count, ..)| (*first..=first + count).contains(&step)));
            }
            let in_slices_ns: i64 = slices.iter().map(|(_, duration_ns, _)| duration_ns).sum();
            let in_crowds_ns: i64 =
                crowds.iter().map(|(_, count, _, density)| *count as i64 * density * grid.step_ns / DENSITIES).sum();
            prop_assert!((in_slices_ns + in_crowds_ns - whole.busy_ns).abs() <= grid.steps * (grid.step_ns / DENSITIES + 4));
        }
    }
}
