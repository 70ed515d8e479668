//! Lists the GPUs of this machine, with the metrics that each can record.
//!
//! Each runtime has a module, which opens the vendor's library at run time if it is installed.

mod cuda;
mod hip;
mod level_zero;
pub mod level_zero_switches;
mod opencl;

use serde::Serialize;

#[derive(Serialize)]
pub struct Device {
    /// The runtime: `cuda`, `hip`, `level-zero` or `opencl`.
    pub backend: &'static str,
    /// The label that the device has in a run's tables, as far as that can be known beforehand.
    pub device: String,
    pub name: String,
    pub memory_bytes: Option<u64>,
    pub groups: Vec<Group>,
    /// Why the device has no metric groups, or lacks some.
    pub problem: Option<Problem>,
}

/// A set of metrics that are recorded together.
#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub description: String,
    /// Two groups of the same domain cannot be recorded together.
    pub domain: Option<u32>,
    /// Whether the group can be sampled in time, with `--metrics`.
    pub sampled: bool,
    /// Whether the group can be counted for each kernel, with `--metrics-per-kernel`.
    pub per_kernel: bool,
    pub metrics: Vec<Metric>,
}

#[derive(Serialize)]
pub struct Metric {
    pub name: String,
    pub unit: Option<String>,
    pub description: String,
}

#[derive(Serialize)]
pub struct Problem {
    pub cause: String,
    pub fix: String,
}

/// Lists one runtime's devices. The list is empty if the runtime is not installed, and an error
/// means that it is installed and does not work.
type Probe = fn() -> Result<Vec<Device>, Problem>;

/// Level Zero comes first, since it may set an environment variable, and the other runtimes start
/// threads.
const PROBES: [(&str, Probe); 4] = [
    ("Level Zero", level_zero::devices),
    ("CUDA", cuda::devices),
    ("HIP", hip::devices),
    ("OpenCL", opencl::devices),
];

/// Lists the devices of every runtime. `warn` gets a message and a fix for each runtime that is
/// installed and does not work.
///
/// The calling process must have one thread.
pub fn all(mut warn: impl FnMut(&str, &str)) -> Vec<Device> {
    let mut devices = Vec::new();
    for (runtime, probe) in PROBES {
        match probe() {
            Ok(found) => devices.extend(found),
            Err(Problem { cause, fix }) => {
                warn(&format!("{runtime} is installed, but {cause}"), &fix)
            }
        }
    }
    devices
}
