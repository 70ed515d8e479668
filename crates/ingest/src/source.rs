//! What every input gives to the store: its processes, and a way to read each of them once.

use lanescope_model::{Batch, ClockOffsets, HostClock, Loss, Process, Progress};

use crate::run::{Result, Run};

/// Where a trace's rows come from: a run, or another tool's file.
pub trait Source: Send + Sync + std::panic::RefUnwindSafe {
    fn scan(&self, process: &Process, progress: Progress) -> Result<Box<dyn Scan>>;

    fn as_run(&self) -> Option<&Run> {
        None
    }
}

/// One pass over one process.
///
/// A thread's calls come in the order in which they end, and a call starts strictly later than its caller
/// unless it is `misnested`.
pub trait Scan: Send {
    /// Fills `batch`, whose rows have been cleared. Returns false, having added nothing, at the end.
    fn fill(&mut self, batch: &mut Batch) -> Result<bool>;
}

/// What is known of a trace without a scan.
pub struct Contents {
    /// In order of their start, and numbered from 0 in that order.
    pub processes: Vec<Process>,
    pub losses: Vec<Loss>,
    pub size_bytes: u64,
    pub clock_offsets: ClockOffsets,
    /// Empty unless there are several. The first is the trace's.
    pub clocks: Vec<HostClock>,
    pub source: Box<dyn Source>,
}
