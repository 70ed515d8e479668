//! What the readers of Chrome's and Perfetto's formats share. Both have slices that come as a begin
//! and an end.

use std::collections::BTreeMap;

use lanescope_model::LossCode;

use crate::collector::{Collector, What};

/// The most slices that may be open at once on one track. Further ones are counted as lost.
pub const MAX_OPEN: usize = 1 << 18;
pub const NO_TIME: Reason = Reason::new(
    LossCode::BadTimes,
    "events have no usable time, and were skipped",
);
pub const NOT_READ: Reason = Reason::new(
    LossCode::NotRead,
    "samples, objects and other such events are not read",
);

/// Why some events were skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reason {
    code: LossCode,
    text: &'static str,
}

impl Reason {
    pub const fn new(code: LossCode, text: &'static str) -> Self {
        Self { code, text }
    }
}

/// The numbers of events that one file's reader skipped, by reason.
#[derive(Default)]
pub struct Skipped(BTreeMap<Reason, u64>);

impl Skipped {
    pub fn add(&mut self, reason: Reason) {
        self.add_many(reason, 1);
    }

    pub fn add_many(&mut self, reason: Reason, count: u64) {
        *self.0.entry(reason).or_default() += count;
    }

    pub fn finish(self, file_name: &str, collector: &mut Collector) {
        self.0
            .into_iter()
            .for_each(|(Reason { code, text }, count)| {
                collector.lose(code, format!("{file_name}: {text}"), count, "")
            });
    }
}

/// Removes the open slice that an end belongs to: the latest of its name, or else the latest.
pub fn take_ended<T>(open: &mut Vec<T>, is_named: impl Fn(&T) -> bool) -> Option<T> {
    let later = open.iter().rev().position(is_named).unwrap_or(0);
    Some(open.remove(open.len().checked_sub(1 + later)?))
}

/// Marks a slice that never ended. Returns whether it gives a row: a span can say that it is
/// unfinished, and an op is counted as lost.
pub fn keep_unfinished(what: &mut What, skipped: &mut Skipped) -> bool {
    match what {
        What::Span(span) => span.unfinished = true,
        _ => skipped.add(Reason::new(
            LossCode::DeviceOpsMissing,
            "device ops have no end, and were skipped",
        )),
    }
    matches!(what, What::Span(_))
}
