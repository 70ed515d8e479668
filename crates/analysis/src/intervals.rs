//! Intervals of time, and the length of their union.

use lanescope_spill::Keyed;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub start_ns: i64,
    pub end_ns: i64,
}

impl Keyed for Interval {
    type Key = i64;

    fn key(&self) -> i64 {
        self.start_ns
    }
}

/// The length of a union of intervals that come in order of their start.
#[derive(Clone, Copy)]
pub struct Union {
    end_ns: i64,
    pub total_ns: i64,
}

impl Default for Union {
    fn default() -> Self {
        Self {
            end_ns: i64::MIN,
            total_ns: 0,
        }
    }
}

impl Union {
    /// Adds an interval, and returns how much of it no earlier one covered. That part lies at its
    /// end.
    pub fn add(&mut self, start_ns: i64, end_ns: i64) -> i64 {
        let new_ns = end_ns.saturating_sub(start_ns.max(self.end_ns)).max(0);
        self.total_ns = self.total_ns.saturating_add(new_ns);
        self.end_ns = self.end_ns.max(end_ns);
        new_ns
    }
}
