//! The only way to read a trace, whether it is a run or another tool's file.
//!
//! [`open`] gives a [`Trace`]. Its rows are cut into [`Block`]s, which are kept as compressed
//! columns in a `file` with an index, so that a [`Filter`] goes straight to a table, a process, a
//! time, a name or a correlation, and several cores can decode one process. That file is built on
//! first need and kept in a private `cache`. A pass over all of a fresh run does not wait for it,
//! and decodes the run itself.

#![forbid(unsafe_code)]

mod batches;
mod cache;
pub mod clocks;
mod codec;
mod error;
mod file;
mod filter;
mod open;
mod parallel;
mod parents;
mod steps;
mod trace;
mod window;

pub use self::batches::Batches;
pub use self::cache::forget;
pub use self::error::{Error, Result};
pub use self::file::Block;
pub use self::filter::{Filter, Key};
pub use self::open::{on_disk, open, open_without_fitting_clocks};
pub use self::parallel::{InOrder, cores};
pub use self::steps::FindSteps;
pub use self::trace::Trace;
