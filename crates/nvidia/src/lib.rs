//! NVIDIA's hardware metrics, for the agent and for `lanescope devices`: counters through CUPTI's
//! profiler, and sensors through NVML. The caller opens the libraries.

pub mod catalogue;
pub mod driver;
pub mod nvml;
mod parameters;
pub mod plan;
pub mod presets;
pub mod profiler;
pub mod ranges;
pub mod sampler;
pub mod search;

use std::ffi::{CStr, c_char, c_void};

use lanescope_format::record::Text;
use lanescope_format::record::metrics::{self, Role, Summing};

/// Why something cannot be measured, and what the user can do about it.
#[derive(Clone, Debug)]
pub struct Problem {
    pub cause: String,
    pub fix: String,
}

impl Problem {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Metric {
    pub name: String,
    pub unit: String,
    pub description: String,
    pub summing: Summing,
    pub role: Role,
}

impl Metric {
    pub fn definition(&self) -> metrics::Metric<'_> {
        let name = Text(self.name.as_bytes());
        let unit = Text(self.unit.as_bytes());
        metrics::Metric {
            name,
            unit,
            summing: self.summing,
            role: self.role,
        }
    }
}

/// A way to find the address of a library's function by its name.
pub type Lookup<'a> = &'a dyn Fn(&CStr) -> Option<*mut c_void>;

/// # Safety
/// `T` must be the type of a pointer to the function.
unsafe fn function<T: Copy>(lookup: Lookup, name: &CStr) -> Option<T> {
    const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
    // SAFETY: `T` is a pointer to this function, and has the size of an address.
    lookup(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// # Safety
/// `start` must be null or a C string.
unsafe fn text(start: *const c_char) -> String {
    // SAFETY: `as_ref` rules out null, and any other `start` is a C string.
    unsafe {
        start
            .as_ref()
            .map(|start| CStr::from_ptr(start).to_string_lossy().into())
            .unwrap_or_default()
    }
}
