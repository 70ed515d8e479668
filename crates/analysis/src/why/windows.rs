//! A set of times that need not fit in memory, and that tells how much of an interval lies within
//! it.

use std::io;

use lanescope_spill::{Cursor, List};
use serde::{Deserialize, Serialize};

use crate::intervals::{Interval, Union};

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Window {
    time: Interval,
    /// The length of all the windows before it.
    before_ns: i64,
}

/// Disjoint intervals in order of time.
#[derive(Default)]
pub struct Windows {
    list: List<Window>,
    union: Union,
    cursor: Cursor<Window>,
    /// The number of windows that had started by the time last asked about. Questions come nearly
    /// in order of time, so each search begins here.
    started: usize,
}

impl Windows {
    /// Adds an interval. Intervals must come in order of their start, and may overlap.
    pub fn add(&mut self, Interval { start_ns, end_ns }: Interval) -> io::Result<()> {
        let before_ns = self.union.total_ns;
        match self.union.add(start_ns, end_ns) {
            0 => Ok(()),
            new_ns => self.list.push(Window {
                time: Interval {
                    start_ns: end_ns - new_ns,
                    end_ns,
                },
                before_ns,
            }),
        }
    }

    pub fn total_ns(&self) -> i64 {
        self.union.total_ns
    }

    fn window(&mut self, index: usize) -> io::Result<Window> {
        self.cursor.get(&self.list, index).copied()
    }

    /// Returns how much of the set lies before `time_ns`.
    fn total_before(&mut self, time_ns: i64) -> io::Result<i64> {
        while self.started < self.list.len() && self.window(self.started)?.time.start_ns < time_ns {
            self.started += 1;
        }
        while self.started > 0 {
            let Window { time, before_ns } = self.window(self.started - 1)?;
            if time.start_ns < time_ns {
                return Ok(before_ns + (time_ns.min(time.end_ns) - time.start_ns));
            }
            self.started -= 1;
        }
        Ok(0)
    }

    pub fn overlap_ns(&mut self, start_ns: i64, end_ns: i64) -> io::Result<i64> {
        if start_ns >= end_ns {
            return Ok(0);
        }
        let before_start_ns = self.total_before(start_ns)?;
        Ok(self.total_before(end_ns)? - before_start_ns)
    }
}
