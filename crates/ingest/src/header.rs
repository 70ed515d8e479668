//! What is known of a trace apart from the rows of its processes.

use std::path::PathBuf;

use lanescope_model::{ClockOffsets, HostClock, Loss, Process};

#[derive(Clone, Default)]
pub struct Header {
    /// The processes are in order of their start, and numbered from 0 in that order.
    pub processes: Vec<Process>,
    pub losses: Vec<Loss>,
    /// The size of the trace's files.
    pub size_bytes: u64,
    pub clock_offsets: ClockOffsets,
    /// The hosts' clocks, if there are several. The first is the trace's own.
    pub clocks: Vec<HostClock>,
    /// Whether the trace is a run, rather than an export of one or another tool's trace.
    pub is_run: bool,
    /// The binaries that would give names to a run's code, and are gone or have changed.
    pub missing_binaries: Vec<PathBuf>,
}
