//! The records of hardware metrics and device faults.

use serde::{Deserialize, Serialize};

use crate::record::{Correlation, SiteId, Text};
use crate::time::Nanos;

/// Numbers a [`Metric`] within one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MetricId(pub u32);

/// How a metric's values for several stretches of time combine into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Summing {
    /// A count, such as bytes.
    Sum,
    /// A rate or a share, weighted by time.
    Mean,
    /// A reading too slow or too coarse to belong to any one kernel, such as power.
    Never,
}

/// What a metric says of a kernel's limit, whoever made the device. All but the bytes are in
/// percent of the peak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    Other,
    /// The share of cores that have any work.
    Activity,
    /// The share of the slots for threads that are taken.
    Occupancy,
    /// The use of one kind of arithmetic unit. Of several, the busiest counts.
    Compute,
    /// The use of the bandwidth of memory or of a cache. Of several, the busiest counts.
    Bandwidth,
    /// The bytes read from or written to the device's memory. Several such metrics add up.
    MemoryBytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Metric<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub unit: Text<'a>,
    pub summing: Summing,
    pub role: Role,
}

/// The values of some metrics over a stretch of time.
///
/// In this record and the next two, `device` is the number that the device's ops have, and `values`
/// is a [packed](super::code::pack) list of `(MetricId, f64)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetricSample<'a> {
    pub device: u32,
    /// A reading of a single moment has the same start and end.
    pub start: Nanos,
    pub end: Nanos,
    #[serde(borrow)]
    pub values: Text<'a>,
}

/// The exact counts of one dispatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelCounts<'a> {
    pub device: u32,
    pub kernel: SiteId,
    /// The correlation of the dispatch's op. The dispatches of one launch come in their order.
    pub correlation: Option<Correlation>,
    #[serde(borrow)]
    pub values: Text<'a>,
}

/// How often a kernel's threads were found at one instruction, for each reason. The same place may
/// come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stalls<'a> {
    pub device: u32,
    pub kernel: Option<SiteId>,
    /// The instruction's address. It counts from the kernel's start, if the kernel is known.
    pub address: u64,
    /// A site with the instruction's file and line.
    pub line: Option<SiteId>,
    #[serde(borrow)]
    pub values: Text<'a>,
}

/// A kernel's thread has been stopped by a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFault<'a> {
    pub device: u32,
    pub time: Nanos,
    /// Says what happened, as in `page fault: invalid access`.
    #[serde(borrow)]
    pub reason: Text<'a>,
    pub kernel: Option<SiteId>,
    pub line: Option<SiteId>,
    /// The address of the memory that was touched.
    pub address: Option<u64>,
    /// The address of the instruction that was running.
    pub instruction: Option<u64>,
    /// Says where the thread ran, as in `slice 0, subslice 1, EU 3, thread 2`.
    pub thread: Text<'a>,
    /// The thread's registers, each on a line of the form `name: hex digits`.
    pub registers: Text<'a>,
}
