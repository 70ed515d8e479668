//! The rows for a job of many ranks: its collectives, its hosts' clocks, and where it stood at its
//! end.

use std::sync::Arc;

pub use lanescope_format::record::collective::Library;
use serde::{Deserialize, Serialize};

use crate::{DeviceOp, Operation, Process, ProcessId, SiteRef};

/// What a process is to its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// It starts processes of other ranks. Any rank of its own is from an outer launcher, such as
    /// `sbatch`.
    Launcher,
    /// It is the first process of its rank, or of a trace that has no ranks.
    Main,
    Helper,
}

/// Returns the part of each process. A process whose parent is not among them is taken to have none.
pub fn parts(processes: &[Process]) -> Vec<Part> {
    let mut parts = vec![Part::Helper; processes.len()];
    let parent_of = |process: &Process| process.parent?.position_in(processes);
    for (own, process) in processes.iter().enumerate().rev() {
        if let Some(parent) = parent_of(process)
            && (parts[own] == Part::Launcher
                || process.rank.is_some() && process.rank != processes[parent].rank)
        {
            parts[parent] = Part::Launcher;
        }
    }
    for (own, process) in processes.iter().enumerate() {
        let is_first = parent_of(process)
            .is_none_or(|parent| parts[parent] == Part::Launcher && process.rank.is_some());
        if is_first && parts[own] == Part::Helper {
            parts[own] = Part::Main;
        }
    }
    parts
}

/// One rank's part in a collective, or in a message of NCCL's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    pub tid: u32,
    pub library: Library,
    pub operation: Operation,
    pub communicator: Arc<str>,
    /// The collective's number, which is the same on all ranks. Number 0 makes the communicator.
    pub sequence: Option<u64>,
    /// The process's rank in the communicator, and the communicator's size.
    pub member: Option<(u32, u32)>,
    /// The root or the other end, by its rank in the communicator.
    pub peer: Option<u32>,
    pub bytes: Option<u64>,
    pub location: SiteRef,
    /// The start and end of the call, which for NCCL only queues the work.
    pub start_ns: i64,
    pub end_ns: i64,
    /// The call returned only once its part was done.
    pub blocking: bool,
    /// The device, start and end of the op that did the work.
    pub on_device: Option<(Arc<str>, i64, i64)>,
    /// It failed, or its call or its op never ended.
    pub unfinished: bool,
}

impl Collective {
    /// Returns the time from this rank's arrival until its part was done, where both are known.
    pub fn active_ns(&self) -> Option<(i64, i64)> {
        let on_device = self
            .on_device
            .as_ref()
            .map(|(_, start_ns, end_ns)| (*start_ns, *end_ns));
        on_device
            .or(self.blocking.then_some((self.start_ns, self.end_ns)))
            .filter(|_| !self.unfinished)
    }
}

/// A monotonic clock that some processes share, and how it was brought onto the trace's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostClock {
    pub host: String,
    #[serde(flatten)]
    pub fit: Fit,
    #[serde(skip)]
    pub processes: Vec<ProcessId>,
}

/// What is added to the times that a host's own wall clock gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fit {
    /// The offset at the start of the host's first process.
    pub offset_ns: i64,
    pub drift_ppm: f64,
    /// The most by which it may differ from the first host's, from its first tie to its last.
    /// `None` if they do not bound that.
    pub error_ns: Option<i64>,
    /// The collectives and messages that it was fitted to, and those that still end before they
    /// begin elsewhere.
    pub ties: u64,
    pub violations: u64,
}

/// A thread that was not moving at the process's end, with its Python frames.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockedThread {
    pub tid: u32,
    /// The time at which it was first seen there.
    pub time_ns: i64,
    /// The innermost frame and then the user's own, each with the line that it had reached.
    pub frames: Vec<SiteRef>,
}

/// The device work that had not finished at the process's end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backlog {
    /// The first unfinished op of each stream, where the runtime tells. They have no times.
    pub ops: Vec<DeviceOp>,
    pub launches: u64,
    /// The time and the line of the oldest launch.
    pub oldest: Option<(i64, SiteRef)>,
}

/// What to add to a time of the trace, to have it on each clock.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ClockOffsets {
    pub monotonic_ns: i64,
    pub wall_ns: i64,
}
