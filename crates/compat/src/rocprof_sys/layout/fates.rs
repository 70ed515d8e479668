//! What rocprof-sys's files do with each table.

use lanescope_export::fates::Fate::{Carried, Native, NoPlace, Summed};
use lanescope_export::fates::Fates;
use lanescope_model::table::PerTable;

/// rocprof-sys's Perfetto trace and database.
pub const ROCPROF_SYS: Fates = PerTable {
    processes: Carried,
    threads: Carried,
    spans: Native,
    devices: Native,
    device_ops: Native,
    samples: Native,
    counters: Native,
    pauses: Carried,
    losses: Carried,
    allocations: Native,
    parameters: Native,
    rewinds: NoPlace,
    communicators: NoPlace,
    messages: NoPlace,
    file_ops: NoPlace,
    kernel_metrics: NoPlace,
    stalls: NoPlace,
    line_samples: NoPlace,
    tasks: NoPlace,
    suspensions: NoPlace,
    exceptions: NoPlace,
    device_faults: NoPlace,
    edges: NoPlace,
    collectives: NoPlace,
    clocks: Carried,
    waits: NoPlace,
};

pub const TIMEMORY: Fates = PerTable {
    processes: Native,
    threads: Native,
    spans: Summed,
    devices: Summed,
    device_ops: Summed,
    samples: Summed,
    counters: NoPlace,
    pauses: Summed,
    losses: Native,
    allocations: NoPlace,
    parameters: NoPlace,
    rewinds: NoPlace,
    communicators: NoPlace,
    messages: NoPlace,
    file_ops: NoPlace,
    kernel_metrics: NoPlace,
    stalls: NoPlace,
    line_samples: NoPlace,
    tasks: NoPlace,
    suspensions: NoPlace,
    exceptions: NoPlace,
    device_faults: NoPlace,
    edges: NoPlace,
    collectives: NoPlace,
    clocks: NoPlace,
    waits: NoPlace,
};
