//! The sources of events.

pub mod causal;
pub mod collectives;
pub mod cuda;
pub mod files;
pub mod hip;
pub mod level_zero;
pub mod markers;
pub mod mpi;
#[cfg_attr(not(target_arch = "x86_64"), path = "native/absent.rs")]
pub mod native;
pub mod opencl;
pub mod python;
pub mod sampling;
pub mod shared;
