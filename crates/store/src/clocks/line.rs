//! Fits one line, `offset + slope × time`, that passes above some points and below others. All are
//! in nanoseconds.

use std::ops::RangeInclusive;

/// NTP steers a clock by no more than this.
const MAX_SLOPE: f64 = 500e-6;
/// Over a shorter time, the scatter of the hints would read as drift.
const MIN_SPAN_FOR_SLOPE: f64 = 5e9;
/// Keeps rounding from carrying an event across a bound.
const CLEARANCE: f64 = 1000.0;
const STEPS: usize = 100;

/// A time and a value.
pub type Point = (f64, f64);

#[derive(Clone, Copy, Debug, Default)]
pub struct Line {
    pub offset: f64,
    pub slope: f64,
}

impl Line {
    pub fn at(&self, time: f64) -> f64 {
        self.offset + self.slope * time
    }
}

/// The room between a floor and a ceiling of points. Only their convex hulls are kept, since no
/// other point can touch a line.
pub struct Corridor {
    floor: Vec<Point>,
    /// The ceiling is kept upside down, so that both are upper hulls.
    ceiling: Vec<Point>,
}

fn upper_hull(points: impl Iterator<Item = Point>) -> Vec<Point> {
    let mut points: Vec<_> = points
        .filter(|(time, value)| time.is_finite() && value.is_finite())
        .collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let mut hull: Vec<Point> = Vec::new();
    for point in points {
        while let [.., a, b] = hull[..]
            && (b.0 - a.0) * (point.1 - a.1) >= (b.1 - a.1) * (point.0 - a.0)
        {
            hull.pop();
        }
        hull.push(point);
    }
    hull
}

/// Returns where a concave function is greatest, by ternary search.
fn peak(range: RangeInclusive<f64>, function: impl Fn(f64) -> f64) -> f64 {
    let narrow = |(low, high): (f64, f64), _| {
        let left = low + (high - low) / 3.0;
        let right = high - (high - low) / 3.0;
        if function(left) < function(right) {
            (left, high)
        } else {
            (low, right)
        }
    };
    (0..STEPS).fold(range.into_inner(), narrow).0
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// Returns the slope from the medians of the first third of the hints to those of the last.
fn trend(hints: &mut [Point]) -> Option<f64> {
    hints.sort_by(|a, b| a.0.total_cmp(&b.0));
    let third = Some(hints.len() / 3).filter(|third| *third >= 3)?;
    let middle = |part: &[Point]| {
        median(part.iter().map(|point| point.0)).zip(median(part.iter().map(|point| point.1)))
    };
    let early = middle(&hints[..third])?;
    let late = middle(&hints[hints.len() - third..])?;
    (late.0 - early.0 >= MIN_SPAN_FOR_SLOPE).then(|| (late.1 - early.1) / (late.0 - early.0))
}

/// Picks a value within the bounds: the nearest to `wanted` that is clear of them. If nothing is
/// wanted, that is 0, or the middle if 0 lies outside.
fn choose(wanted: Option<f64>, (low, high): (f64, f64), clearance: f64) -> f64 {
    let clearance = clearance.min((high - low) / 4.0);
    match wanted {
        _ if low > high => low.midpoint(high),
        None if !(low..=high).contains(&0.0) && (high - low).is_finite() => low.midpoint(high),
        _ => wanted
            .unwrap_or(0.0)
            .max(low + clearance)
            .min(high - clearance),
    }
}

impl Corridor {
    /// Points that are not finite bound nothing.
    pub fn new(floor: impl Iterator<Item = Point>, ceiling: impl Iterator<Item = Point>) -> Self {
        Self {
            floor: upper_hull(floor),
            ceiling: upper_hull(ceiling.map(|(time, value)| (time, -value))),
        }
    }

    /// Returns the least and the greatest offset with which a line of this slope passes.
    fn offsets(&self, slope: f64) -> (f64, f64) {
        let top = |hull: &[Point], slope: f64| {
            hull.iter()
                .map(|(time, value)| value - slope * time)
                .fold(f64::NEG_INFINITY, f64::max)
        };
        (top(&self.floor, slope), -top(&self.ceiling, -slope))
    }

    fn width(&self, slope: f64) -> f64 {
        let (low, high) = self.offsets(slope);
        high - low
    }

    /// Returns the slopes that pass, or, if none does, the one that comes nearest.
    fn slopes(&self) -> RangeInclusive<f64> {
        let widest = peak(-MAX_SLOPE..=MAX_SLOPE, |slope| self.width(slope));
        let edge = |outside: f64| {
            let halve = |(inside, outside): (f64, f64), _| {
                let middle = inside.midpoint(outside);
                if self.width(middle) >= 0.0 {
                    (middle, outside)
                } else {
                    (inside, middle)
                }
            };
            (0..STEPS).fold((widest, outside), halve).0
        };
        edge(-MAX_SLOPE)..=edge(MAX_SLOPE)
    }

    /// Returns a line that passes. `hints` lie near the true line, on either side. They matter
    /// where one bound is loose, as for a rank that always comes late.
    pub fn fit(&self, hints: &mut [Point]) -> Line {
        let (least, most) = self.slopes().into_inner();
        let slope = choose(trend(hints), (least, most), (most - least) / 20.0);
        let hinted = median(hints.iter().map(|(time, value)| value - slope * time));
        Line {
            offset: choose(hinted, self.offsets(slope), CLEARANCE),
            slope,
        }
    }

    /// Returns the line along a corridor's only side, as if the quickest messages took no time.
    /// Returns `None` if it has two sides.
    pub fn hug(&self) -> Option<Line> {
        let (hull, sign) = match (&self.floor[..], &self.ceiling[..]) {
            (hull, []) => (hull, 1.0),
            ([], hull) => (hull, -1.0),
            _ => return None,
        };
        let middle = hull.first()?.0.midpoint(hull.last()?.0);
        let edge = hull.windows(2).find(|edge| edge[1].0 > middle);
        let slope = edge.map_or(0.0, |edge| {
            sign * (edge[1].1 - edge[0].1) / (edge[1].0 - edge[0].0)
        });
        let slope = slope.clamp(-MAX_SLOPE, MAX_SLOPE);
        let (low, high) = self.offsets(slope);
        Some(Line {
            offset: if sign > 0.0 { low } else { high },
            slope,
        })
    }

    /// Returns how far below `line` and how far above it any line that passes can be, within
    /// `times`.
    pub fn errors_of(&self, line: Line, times: [f64; 2]) -> [f64; 2] {
        let slopes = self.slopes();
        let furthest = |distance: &dyn Fn(f64, f64) -> f64| {
            let at =
                |time| distance(time, peak(slopes.clone(), |slope| distance(time, slope))).abs();
            at(times[0]).max(at(times[1]))
        };
        [
            furthest(&|time, slope| line.at(time) - self.offsets(slope).0 - slope * time),
            furthest(&|time, slope| self.offsets(slope).1 + slope * time - line.at(time)),
        ]
    }
}
