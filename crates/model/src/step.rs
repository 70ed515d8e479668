//! The steps of a program's main loop. They are derived from the other rows, and never recorded.

use serde::{Deserialize, Serialize};

use crate::ProcessId;

/// One turn of a process's main loop, or one request to a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub process: ProcessId,
    /// The step's number within its process, from 0.
    pub step: u64,
    pub start_ns: i64,
    pub end_ns: i64,
    /// Whether the step comes after the warm-up, and so counts toward the usual step time.
    pub steady: bool,
    /// How long a device worked during the step. It is `None` for a process with no device.
    pub device_busy_ns: Option<i64>,
}

impl Step {
    pub fn duration_ns(&self) -> i64 {
        self.end_ns - self.start_ns
    }
}
