//! What a window of some lanes looks like, at one resolution.
//!
//! Time is cut into steps of about a pixel. An item of a step or longer is sent as it is. Shorter ones become a crowd,
//! which has the label of its longest and tells how much of its time they fill.

use std::io;
use std::ops::Range;

use serde::Serialize;

use crate::index::{Group, Index, LabelId, Reader, Row};
use crate::overview::Legend;

/// A crowd's density is in parts of this.
const DENSITIES: i64 = 8;

#[derive(Clone, Copy, Serialize)]
pub struct Window {
    pub from_ns: i64,
    pub step_ns: i64,
    pub steps: i64,
}

impl Window {
    /// Steps are a power of two, and begin at its multiples, so that a picture does not shimmer as it is panned.
    pub fn covering(from_ns: i64, to_ns: i64, pixels: u32) -> Self {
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

    fn to_ns(self) -> i64 {
        self.from_ns + self.steps * self.step_ns - 1
    }

    fn step_of(self, time_ns: i64) -> usize {
        ((time_ns - self.from_ns).max(0) >> self.step_ns.trailing_zeros()).min(self.steps - 1)
            as usize
    }
}

#[derive(Serialize)]
pub struct Picture<'a> {
    #[serde(flatten)]
    window: Window,
    rows: Vec<Strip>,
    labels: Legend<'a>,
}

#[derive(Default, Serialize)]
struct Strip {
    lane: usize,
    level: u32,
    /// Start, duration and label. The start counts from the window's.
    slices: Vec<(i64, i64, LabelId)>,
    /// First step, number of steps, label and density.
    crowds: Vec<(usize, usize, LabelId, i64)>,
    /// Of a counter: first step, number of steps, and the least and the greatest.
    readings: Vec<(usize, usize, f64, f64)>,
}

impl Picture<'_> {
    pub fn renumber(&mut self, lane: impl Fn(usize) -> usize) {
        self.rows
            .iter_mut()
            .for_each(|strip| strip.lane = lane(strip.lane));
    }
}

/// What lies within one step.
#[derive(Clone, Copy, Default)]
struct Bin {
    busy_ns: i64,
    longest: Option<(i64, LabelId)>,
    readings: Option<(f64, f64)>,
}

/// `wanted` has lanes, each with its levels.
pub fn draw<'a>(
    index: &'a Index,
    wanted: &[(usize, Range<u32>)],
    window: Window,
) -> io::Result<Picture<'a>> {
    let mut strips = Vec::new();
    for (lane, levels) in wanted {
        for row in index.lanes()[*lane]
            .rows(&index.file)?
            .iter()
            .filter(|row| levels.contains(&row.level))
        {
            if row.whole.touches(window.from_ns, window.to_ns()) {
                strips.push(Strip {
                    lane: *lane,
                    ..draw_row(row, &index.file, window)?
                });
            }
        }
    }
    let labels = strips.iter().flat_map(|it| {
        it.slices
            .iter()
            .map(|it| it.2)
            .chain(it.crowds.iter().map(|it| it.2))
    });
    Ok(Picture {
        window,
        labels: index.legend(labels)?,
        rows: strips,
    })
}

fn draw_row(row: &Row, file: &Reader, window: Window) -> io::Result<Strip> {
    let (mut strip, mut cursor) = (
        Strip {
            level: row.level,
            ..Strip::default()
        },
        row.forwards(file),
    );
    let mut bins = vec![Bin::default(); window.steps as usize];
    // Returns whether it is in the window, and too wide for a crowd.
    let take = |group: &Group, bins: &mut [Bin]| {
        let (is_seen, is_wide) = (
            group.touches(window.from_ns, window.to_ns()),
            group.end_ns - group.start_ns >= window.step_ns,
        );
        if is_seen && !is_wide {
            add(group, bins, window);
        }
        is_seen && is_wide
    };
    while let Some(item) = cursor.next(|group| take(group, &mut bins))? {
        match item.as_group() {
            group if !take(&group, &mut bins) => {}
            group @ Group {
                readings: Some(_), ..
            } => add(&group, &mut bins, window),
            _ => strip.slices.push((
                item.start_ns - window.from_ns,
                item.duration_ns(),
                item.label,
            )),
        }
    }
    let density = |bin: &Bin| (bin.busy_ns * DENSITIES + window.step_ns / 2) / window.step_ns;
    let look = |bin: &Bin| {
        (
            bin.readings,
            bin.longest
                .map(|(_, label)| (label, density(bin).min(DENSITIES))),
        )
    };
    let mut first = 0;
    for run in bins.chunk_by(|bin, next| look(bin) == look(next)) {
        match look(&run[0]) {
            (Some((low, high)), _) => strip.readings.push((first, run.len(), low, high)),
            (_, Some((label, density))) => strip.crowds.push((first, run.len(), label, density)),
            _ => {}
        }
        first += run.len();
    }
    Ok(strip)
}

/// Its time is shared out evenly among the steps that it touches.
#[inline]
fn add(group: &Group, bins: &mut [Bin], window: Window) {
    let (first, last) = (
        window.step_of(group.start_ns),
        window.step_of((group.end_ns - 1).max(group.start_ns)),
    );
    for (step, bin) in (first as i64..).zip(&mut bins[first..=last]) {
        if let Some((low, high)) = group.readings {
            let (least, greatest) = bin.readings.unwrap_or((low, high));
            bin.readings = Some((least.min(low), greatest.max(high)));
            continue;
        }
        let from_ns = window.from_ns + step * window.step_ns;
        let within_ns = group.end_ns.min(from_ns + window.step_ns) - group.start_ns.max(from_ns);
        bin.busy_ns += (group.busy_ns as f64 * within_ns as f64
            / (group.end_ns - group.start_ns).max(1) as f64) as i64;
        bin.longest = bin.longest.max(Some((group.longest_ns, group.label)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::index::row::tests::row_of;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_item_shows_and_the_picture_is_no_larger_than_its_steps(
            shapes in prop::collection::vec((0..14_u32, 0..12_u32, 0..5_u32), 1..3000),
            pixels in 1..2000_u32,
        ) {
            let (items, row, file) = row_of(shapes.into_iter().map(|(gap, len, label)| ((1 << gap) - 1, (1 << len) - 1, label)));
            let window = Window::covering(row.whole.start_ns, row.whole.end_ns, pixels);
            let Strip { slices, crowds, .. } = draw_row(&row, &file, window).unwrap();
            prop_assert!(slices.len().max(crowds.len()) as i64 <= window.steps && window.steps <= i64::from(pixels) + 2);
            for item in &items {
                let step = window.step_of(item.start_ns);
                let is_exact = slices.contains(&(item.start_ns - window.from_ns, item.duration_ns(), item.label));
                prop_assert_eq!(is_exact, item.duration_ns() >= window.step_ns);
                prop_assert!(is_exact || crowds.iter().any(|(first, count, ..)| (*first..=first + count).contains(&step)));
            }
            let drawn_ns: i64 = slices.iter().map(|it| it.1).chain(crowds.iter().map(|it| it.1 as i64 * it.3 * window.step_ns / DENSITIES)).sum();
            prop_assert!((drawn_ns - row.whole.busy_ns).abs() <= window.steps * (window.step_ns / DENSITIES + 4));
        }
    }
}
