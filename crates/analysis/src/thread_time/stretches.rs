//! Divides self times among the stretches between given moments, such as the bounds of steps.
//!
//! A call such as `train` lasts through many steps. Its self time in one of them is its time there
//! less its callees' time there, which may differ widely from step to step.

use lanescope_model::{Span, SpanKind};
use rustc_hash::FxHashMap;

use super::ended::Logs;

/// Cuts all of time at some moments. Stretch 0 lies before the first of them.
#[derive(Default)]
pub struct Stretches(Vec<i64>);

impl Stretches {
    pub fn new(moments: impl IntoIterator<Item = i64>) -> Self {
        let mut moments = Vec::from_iter(moments);
        moments.sort_unstable();
        moments.dedup();
        Self(moments)
    }

    /// Returns the number of the stretch that holds a moment. A stretch holds its own start.
    #[inline]
    pub fn at(&self, time_ns: i64) -> usize {
        self.0.partition_point(|moment| *moment <= time_ns)
    }

    /// Calls `visit` with each stretch that an interval passes through, and the start and the end of
    /// its part there.
    #[inline]
    pub fn divide(&self, mut start_ns: i64, end_ns: i64, mut visit: impl FnMut(usize, i64, i64)) {
        let mut stretch = self.at(start_ns);
        while let Some(&next_ns) = self.0.get(stretch).filter(|next_ns| **next_ns < end_ns) {
            visit(stretch, start_ns, next_ns);
            start_ns = next_ns;
            stretch += 1;
        }
        visit(stretch, start_ns, end_ns);
    }
}

/// Each thread's log holds the time that its ended calls cover in each stretch.
#[derive(Default)]
pub struct SelfByStretch(Logs);

impl SelfByStretch {
    /// Takes a batch's spans, and gives `found` each call with a stretch and its self time there.
    pub fn add(
        &mut self,
        spans: &[Span],
        stretches: &Stretches,
        mut found: impl FnMut(&Span, usize, i64),
    ) {
        self.0.each(spans, |span, log| {
            if span.kind == SpanKind::Marker {
                return;
            }
            let stretch = stretches.at(span.start_ns);
            if (stretches.0.get(stretch)).is_none_or(|next_ns| span.end_ns <= *next_ns) {
                log.take_latest();
                log.push(stretch as u64, span.duration_ns());
                return found(span, stretch, span.self_ns);
            }
            let mut callees_ns = FxHashMap::<u64, i64>::default();
            for entry in log.take_latest() {
                *callees_ns.entry(entry.key).or_default() += entry.time_ns;
            }
            // A pause is nobody's self time, so the parts could add up to more than the whole.
            let mut left_ns = span.self_ns.max(0);
            stretches.divide(span.start_ns, span.end_ns, |stretch, start_ns, end_ns| {
                let covered_ns = callees_ns.get(&(stretch as u64)).copied().unwrap_or(0);
                let self_ns = (end_ns - start_ns - covered_ns).clamp(0, left_ns);
                left_ns -= self_ns;
                log.push(stretch as u64, end_ns - start_ns);
                found(span, stretch, self_ns);
            });
        });
    }
}
