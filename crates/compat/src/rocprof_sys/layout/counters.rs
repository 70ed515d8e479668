//! A process's counters, under rocprof-sys's names where it has them.

use anyhow::Result;
use lanescope_export::Pass;
use lanescope_model::{CPU_COUNTER, Counter, RESIDENT_COUNTER, TableSet, VIRTUAL_COUNTER};

use super::{Choice, category};
use crate::rocprofv3::layout::ProcessData;

/// Past this many names, a writer's table starts afresh, and a name that comes again gets a second
/// track.
pub const MAX_NAMES: usize = 100_000;

/// For each counter that AMD has too: our name, the track's name, the track's unit, and how many of
/// our units make one of those.
const KNOWN: [(&str, &str, &str, f64); 3] = [
    (RESIDENT_COUNTER, "Memory Usage", "MB", 1e6),
    (VIRTUAL_COUNTER, "Virtual Memory Usage", "MB", 1e6),
    (CPU_COUNTER, "Utilization", "%", 1.0),
];

pub struct Reading {
    pub name: String,
    pub unit: String,
    pub time_ns: i64,
    pub value: f64,
}

fn reading(
    Counter {
        device,
        name,
        time_ns,
        value,
        unit,
        ..
    }: &Counter,
) -> Reading {
    let time_ns = *time_ns;
    let value = *value;
    match KNOWN
        .iter()
        .find(|(ours, ..)| ours == name && device.is_none())
    {
        Some(&(_, track, unit, size)) => Reading {
            name: format!("CPU {track} (S)"),
            unit: unit.into(),
            time_ns,
            value: value / size,
        },
        None => Reading {
            name: device
                .as_ref()
                .map_or(name.clone(), |device| format!("GPU [{device}] {name}")),
            unit: unit.clone().unwrap_or_default(),
            time_ns,
            value,
        },
    }
}

pub fn each(
    data: &ProcessData,
    choice: &Choice,
    mut visit: impl FnMut(Reading) -> Result<()>,
) -> Result<()> {
    if !choice.has(category::PROCESS_SAMPLING) {
        return Ok(());
    }
    Pass::over_process(data.trace, data.process.id, &choice.selection.window)
        .needing(TableSet::of(&["counters"]))
        .each_batch(|batch| batch.counters.iter().map(reading).try_for_each(&mut visit))
}
