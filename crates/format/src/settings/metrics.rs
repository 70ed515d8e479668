//! Which hardware metrics a recording collects.

use serde::{Deserialize, Serialize};

/// The file of the run in which the launcher leaves the [`Request`] for the agents.
pub const FILE_NAME: &str = "run.metrics";
/// This empty file is made by the first agent that meets a device which could answer the request.
pub const HEARD_FILE_NAME: &str = "run.heard";
pub const DEFAULT_HZ: u32 = 1000;

/// The metrics to collect. Names are those of groups, presets or single metrics, as `lanescope
/// devices` lists them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The metrics to sample `hz` times a second.
    pub sampled: Vec<String>,
    pub hz: u32,
    /// The metrics to count exactly, for each kernel that `kernels` chooses.
    pub per_kernel: Vec<String>,
    pub kernels: KernelChoice,
    /// Device faults are to be caught and described.
    pub faults: bool,
}

/// Chooses dispatches of kernels. The default chooses all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KernelChoice {
    /// The form of the name that `include` and `exclude` are matched against.
    pub names: KernelNames,
    /// If this regular expression is given, a kernel must match it.
    pub include: Option<String>,
    /// A kernel must not match this regular expression.
    pub exclude: Option<String>,
    /// Ranges of each kernel's dispatches, counted from 1, with both ends included.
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
