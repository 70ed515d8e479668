//! Hardware metrics and device faults: what a recording asks for, and the records that answer it.

use serde::{Deserialize, Serialize};

use crate::record::{Correlation, SiteId, Text};
use crate::time::Nanos;

/// The launcher leaves the [`Request`] in the run, where each agent reads it.
pub const FILE_NAME: &str = "run.metrics";
/// An empty file, made by the first agent that meets a device which could answer it.
pub const HEARD_FILE_NAME: &str = "run.heard";
pub const DEFAULT_HZ: u32 = 1000;
const MAX_NEAR_MATCHES: usize = 5;

/// Names are those of groups, presets or single metrics, as `lanescope devices` lists them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// To be sampled in time, `hz` times a second.
    pub sampled: Vec<String>,
    pub hz: u32,
    /// To be counted exactly, for each kernel that `kernels` takes.
    pub per_kernel: Vec<String>,
    pub kernels: KernelChoice,
    pub faults: bool,
}

/// The default takes every dispatch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelChoice {
    pub names: KernelNames,
    /// Regular expressions for the name in that form.
    pub include: Option<String>,
    pub exclude: Option<String>,
    /// Of each kernel's dispatches, from 1; both ends are included.
    pub iterations: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KernelNames {
    #[default]
    Demangled,
    Mangled,
    Truncated,
}

impl Request {
    pub fn is_empty(&self) -> bool {
        self.sampled.is_empty() && self.per_kernel.is_empty() && !self.faults
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// Numbers a [`Metric`] within one process image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MetricId(pub u32);

/// How the values of several stretches of time make one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Summing {
    /// A count, such as bytes.
    Sum,
    /// A rate or a share, weighted by time.
    Mean,
    /// A reading too slow or too coarse to belong to any one kernel, such as power.
    Never,
}

/// What a metric says of a kernel's limit, whoever made the device. All but the bytes are in percent of the peak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    Other,
    /// The cores that have any work.
    Activity,
    /// The places for threads that are taken.
    Occupancy,
    /// The use of one kind of arithmetic unit. Of several, the busiest counts.
    Compute,
    /// The use of the bandwidth of memory or of a cache. Of several, the busiest counts.
    Bandwidth,
    /// Read from or written to the device's memory. Several add up.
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

/// In each record, `device` is the number that its ops have, and `values` is a [packed](crate::code::pack) list of
/// `(MetricId, f64)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MetricSample<'a> {
    pub device: u32,
    /// On the monotonic clock. A reading of one moment has no length.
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
    /// The one that its op has. The dispatches of one launch come in their order.
    pub correlation: Option<Correlation>,
    #[serde(borrow)]
    pub values: Text<'a>,
}

/// How often a kernel's threads were found at one instruction, for each reason. The same place may come again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stalls<'a> {
    pub device: u32,
    pub kernel: Option<SiteId>,
    /// From the kernel's start, if the kernel is known.
    pub address: u64,
    /// A site with the file and line.
    pub line: Option<SiteId>,
    #[serde(borrow)]
    pub values: Text<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceFault<'a> {
    pub device: u32,
    pub time: Nanos,
    /// Such as `page fault: invalid access`.
    #[serde(borrow)]
    pub reason: Text<'a>,
    pub kernel: Option<SiteId>,
    pub line: Option<SiteId>,
    /// The memory that was touched, and the instruction that was running.
    pub address: Option<u64>,
    pub instruction: Option<u64>,
    /// Such as `slice 0, subslice 1, EU 3, thread 2`.
    pub thread: Text<'a>,
    /// A line for each, as `name: hex digits`.
    pub registers: Text<'a>,
}

/// The candidates that are most like `name`, the nearest first.
pub fn near_matches<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let name = name.to_lowercase();
    let likeness = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        strsim::normalized_damerau_levenshtein(&name, &candidate)
            + f64::from(candidate.contains(&name)) / 2.0
    };
    let mut near: Vec<_> = candidates
        .into_iter()
        .map(|it| (likeness(it), it))
        .filter(|it| it.0 >= 0.5)
        .collect();
    near.sort_by(|one, other| other.0.total_cmp(&one.0).then(one.1.cmp(other.1)));
    near.dedup();
    near.into_iter()
        .take(MAX_NEAR_MATCHES)
        .map(|(_, candidate)| candidate)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn near_matches_forgive_case_slips_and_missing_parts() {
        let groups = ["ComputeBasic", "ComputeExtended", "EuStallSampling", "dram"];
        assert_eq!(
            super::near_matches("computebasci", groups)[0],
            "ComputeBasic"
        );
        assert_eq!(super::near_matches("stall", groups), ["EuStallSampling"]);
        assert!(super::near_matches("zzz", groups).is_empty());
    }
}
