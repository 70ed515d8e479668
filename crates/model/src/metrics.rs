//! The rows that come from a device's counters and its debugger.

use std::sync::Arc;

pub use lanescope_format::record::metrics::{Role, Summing};
use serde::{Deserialize, Serialize};

use crate::SiteRef;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    pub unit: Option<String>,
    pub summing: Summing,
    pub role: Role,
}

/// What makes a [`Counter`](crate::Counter) a sample of a device's metric.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampled {
    pub metric: Arc<Metric>,
    /// The value is that of this stretch, from the counter's time on.
    pub duration_ns: i64,
}

/// One metric's exact value for one dispatch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelMetric {
    pub device: Arc<str>,
    /// Numbers the process's counted dispatches, from 1.
    pub dispatch: u64,
    pub kernel: SiteRef,
    pub correlation: Option<u64>,
    pub metric: Arc<Metric>,
    #[serde(default = "not_a_number")]
    pub value: f64,
}

/// JSON has no number for a value that is not finite, so a carried row leaves it out.
pub(crate) fn not_a_number() -> f64 {
    f64::NAN
}

/// Samples that found a kernel's threads at one instruction, for one reason.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub device: Arc<str>,
    pub kernel: Option<SiteRef>,
    pub address: u64,
    pub location: SiteRef,
    pub reason: Arc<Metric>,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceFault {
    pub device: Arc<str>,
    pub time_ns: i64,
    pub reason: String,
    pub kernel: Option<SiteRef>,
    pub location: SiteRef,
    pub address: Option<u64>,
    pub instruction: Option<u64>,
    pub thread: Option<String>,
    pub registers: Option<String>,
}
