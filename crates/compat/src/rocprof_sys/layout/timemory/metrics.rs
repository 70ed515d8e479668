//! timemory's components that a trace can fill, and a node's numbers under each.

use lanescope_export::profile::measure::Times;
use serde::Serialize;

use super::{Options, Visit};

/// The name of each unit of time, with its length in nanoseconds.
pub const TIME_UNITS: [(&str, u64); 5] = [
    ("sec", 1_000_000_000),
    ("msec", 1_000_000),
    ("usec", 1_000),
    ("nsec", 1),
    ("min", 60_000_000_000),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Calls,
    Samples,
    /// Only the samples that were taken while the thread ran on a CPU.
    CpuSamples,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Quantity {
    Time,
    Visits,
    /// The node's share of its thread's time.
    Percent,
}

pub struct Metric {
    pub name: &'static str,
    pub description: &'static str,
    /// The metric's number among timemory's own components, and its other names there.
    pub builtin: Option<(i32, &'static [&'static str])>,
    pub source: Source,
    quantity: Quantity,
}

pub const METRICS: [Metric; 5] = [
    Metric {
        name: "wall_clock",
        description: "Real-clock timer (i.e. wall-clock timer)",
        builtin: Some((78, &["real_clock", "virtual_clock"])),
        source: Source::Calls,
        quantity: Quantity::Time,
    },
    Metric {
        name: "trip_count",
        description: "Counts number of invocations",
        builtin: Some((61, &[])),
        source: Source::Calls,
        quantity: Quantity::Visits,
    },
    Metric {
        name: "sampling_wall_clock",
        description: "Wall clock time (via sampling)",
        builtin: None,
        source: Source::Samples,
        quantity: Quantity::Time,
    },
    Metric {
        name: "sampling_cpu_clock",
        description: "CPU clock time (via sampling)",
        builtin: None,
        source: Source::CpuSamples,
        quantity: Quantity::Time,
    },
    Metric {
        name: "sampling_percent",
        description: "Percentage of samples",
        builtin: None,
        source: Source::Samples,
        quantity: Quantity::Percent,
    },
];

#[derive(Default, Serialize)]
pub struct Entry {
    pub laps: u64,
    value: serde_json::Value,
    accum: serde_json::Value,
    repr_data: f64,
    repr_display: f64,
}

/// The statistics of a node's visits as timemory lays them out, in the unit that is shown.
#[derive(Default, Serialize)]
pub struct Stats {
    pub sum: f64,
    count: u64,
    pub min: f64,
    pub max: f64,
    sqr: f64,
    pub mean: f64,
    pub stddev: f64,
}

#[derive(Serialize)]
pub struct Numbers {
    pub entry: Entry,
    pub stats: Stats,
}

impl Numbers {
    pub fn zero() -> Self {
        Self {
            entry: Entry {
                value: 0.into(),
                accum: 0.into(),
                ..Entry::default()
            },
            stats: Stats::default(),
        }
    }
}

impl Metric {
    pub fn is_sampled(&self) -> bool {
        self.source != Source::Calls
    }

    /// Gives the unit's name, and how many raw units make one.
    pub fn unit(&self, options: &Options) -> (&'static str, u64) {
        match self.quantity {
            Quantity::Time => options.time_unit,
            Quantity::Visits => ("", 1),
            Quantity::Percent => ("%", 1),
        }
    }

    /// Computes a node's numbers from its inclusive or its exclusive `times`.
    pub(super) fn numbers(&self, visit: &Visit, times: Times, options: &Options) -> Numbers {
        let laps = visit.cell.visits();
        let size = match self.quantity {
            Quantity::Time => options.time_unit.1 as f64,
            Quantity::Visits => 1.0,
            Quantity::Percent => visit.total_ns.max(1) as f64 / 100.0,
        };
        let visits = &times.visits;
        let raw_sum = if self.quantity == Quantity::Visits {
            laps
        } else {
            times.sum_ns
        };
        let sum = raw_sum as f64 / size;
        let [min, max, sqr, stddev] = match self.quantity {
            // Each visit counts as 1.
            Quantity::Visits => [1.0, 1.0, laps as f64, 0.0],
            _ => [
                visits.min() as f64 / size,
                visits.max() as f64 / size,
                visits.sum_of_squares() / size / size,
                visits.std_dev() / size,
            ],
        };
        let value: serde_json::Value = if self.quantity == Quantity::Percent {
            sum.into()
        } else {
            raw_sum.into()
        };
        Numbers {
            entry: Entry {
                laps,
                accum: value.clone(),
                value,
                repr_data: sum,
                repr_display: sum,
            },
            stats: Stats {
                sum,
                count: laps,
                min,
                max,
                sqr,
                mean: sum / laps.max(1) as f64,
                stddev,
            },
        }
    }
}
