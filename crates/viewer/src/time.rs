//! Times as the page has them: nanoseconds from the trace's start.

use std::ops::RangeInclusive;

use lanescope_store::Trace;

/// The largest time that a JavaScript number holds exactly. Sums of a few still fit an `i64`.
pub const MAX_TIME_NS: i64 = 1 << 53;

/// A stretch of the page's time. Both ends belong to it.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Window {
    pub from_ns: i64,
    pub to_ns: i64,
}

impl Window {
    pub const ALL: Self = Self {
        from_ns: -MAX_TIME_NS,
        to_ns: MAX_TIME_NS,
    };

    pub fn at(time_ns: i64) -> Self {
        Self {
            from_ns: time_ns,
            to_ns: time_ns,
        }
    }

    #[inline]
    pub fn touches(self, start_ns: i64, end_ns: i64) -> bool {
        start_ns <= self.to_ns && end_ns >= self.from_ns
    }

    /// How much of an interval lies within the window, if the two touch.
    pub fn overlap_ns(self, start_ns: i64, end_ns: i64) -> Option<i64> {
        Some(end_ns.min(self.to_ns) - start_ns.max(self.from_ns))
            .filter(|length_ns| *length_ns >= 0)
    }
}

/// Converts between the trace's times and the page's.
#[derive(Clone, Copy)]
pub struct Origin(i64);

impl Origin {
    pub fn of(trace: &Trace) -> Self {
        Self(trace.start_ns())
    }

    #[inline]
    pub fn to_page(self, time_ns: i64) -> i64 {
        time_ns
            .saturating_sub(self.0)
            .clamp(-MAX_TIME_NS, MAX_TIME_NS)
    }

    pub fn to_trace(self, window: Window) -> RangeInclusive<i64> {
        self.0.saturating_add(window.from_ns)..=self.0.saturating_add(window.to_ns)
    }
}
