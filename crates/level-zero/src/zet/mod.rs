//! A safe interface to the Level Zero Tools API: metrics, tracers, debug info and debug sessions.
//!
//! Start from [`Api::open`], or wrap the handles that a program already has with the `from_raw` functions. Every
//! object keeps alive what it depends on, so objects may be dropped in any order and on any thread.
//!
//! ```no_run
//! use std::time::Duration;
//! use lanescope_level_zero::zet::{Api, Calculation, Sampling};
//!
//! let driver = Api::open()?.drivers()?.remove(0);
//! let device = driver.devices()?.remove(0);
//! device.enable_metrics()?;
//! let group = device.metric_group("ComputeBasic", Sampling::Time)?.expect("the device has this group");
//! let activation = driver.context()?.activate(&device, &[group.clone()])?;
//! let mut streamer = activation.streamer(&group, Duration::from_millis(1), 4096, None)?;
//! std::thread::sleep(Duration::from_millis(10));
//! for values in streamer.read(u32::MAX)?.calculate_sets(Calculation::Values)?.sets {
//!     println!("{values:?}");
//! }
//! # Ok::<(), lanescope_level_zero::zet::Error>(())
//! ```

#![warn(missing_docs)]

mod api;
mod api_tracer;
mod collection;
mod core;
mod debug;
mod error;
mod groups;
mod handle;
mod metric_tracer;
mod modules;
mod obstacles;
mod programmable;
mod reports;

pub use self::api::{Api, Functions};
pub use self::api_tracer::{ApiTracer, Call};
pub use self::collection::{Activation, Query, QueryKind, QueryPool, Streamer};
pub use self::core::{CommandList, Context, Device, Driver, Event};
pub use self::debug::{DebugEvent, DebugSession, Happening, MemorySpace, RegisterSet, Thread};
pub use self::error::{Error, Result, result_name};
pub use self::groups::{
    GroupProperties, Metric, MetricClock, MetricGroup, MetricProperties, Sampling,
};
pub use self::metric_tracer::{Decoded, Decoder, Entry, MetricTracer, TraceData};
pub use self::modules::{Kernel, Module, ProfileInfo};
pub use self::obstacles::Obstacle;
pub use self::programmable::{
    Choice, GroupBuilder, Parameter, Programmable, ProgrammableProperties,
};
pub use self::reports::{Calculated, Calculation, ExportData, Reports, Value};
