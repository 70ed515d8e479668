//! The part of each call's self time that lies within a window.
//!
//! A call such as `main` spans both start-up and the steady steps. Its self time over the steps is
//! its time in the window less its callees' time in the window, which can be far less than its
//! whole self time.

use lanescope_model::{Span, SpanKind};
use rustc_hash::FxHashMap;

/// Calls of one depth that have ended, and whose caller has not.
struct Callees {
    depth: u32,
    first_start_ns: i64,
    within_ns: i64,
}

#[derive(Default)]
pub struct SelfTimes {
    /// For each thread, from the outermost depth to the innermost.
    threads: FxHashMap<u32, Vec<Callees>>,
}

impl SelfTimes {
    /// Returns a span's self time within the window, given its whole time there. Every span that
    /// touches the window must be added, in order of their ends.
    pub fn add(&mut self, span: &Span, within_ns: i64) -> i64 {
        if span.kind == SpanKind::Marker || span.detached {
            return span.self_ns.min(within_ns);
        }
        let ended = self.threads.entry(span.tid).or_default();
        let mut callees_ns = 0;
        while let Some(callees) =
            ended.pop_if(|last| last.depth > span.depth && last.first_start_ns >= span.start_ns)
        {
            callees_ns += callees.within_ns;
        }
        match ended.last_mut() {
            Some(siblings) if siblings.depth == span.depth => siblings.within_ns += within_ns,
            // Markers count in the depth, so the callees of one call need not all have the same.
            Some(siblings) if siblings.depth > span.depth => {
                siblings.depth = span.depth;
                siblings.within_ns += within_ns;
            }
            _ => ended.push(Callees {
                depth: span.depth,
                first_start_ns: span.start_ns,
                within_ns,
            }),
        }
        if within_ns == span.duration_ns() {
            span.self_ns
        } else {
            span.self_ns.min(within_ns - callees_ns).max(0)
        }
    }
}
