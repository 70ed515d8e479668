//! Which hardware metrics a recording collects.

use serde::{Deserialize, Serialize};

/// The launcher leaves the [`Request`] in the run, where each agent reads it.
pub const FILE_NAME: &str = "run.metrics";
/// An empty file, made by the first agent that meets a device which could answer it.
pub const HEARD_FILE_NAME: &str = "run.heard";
pub const DEFAULT_HZ: u32 = 1000;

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
