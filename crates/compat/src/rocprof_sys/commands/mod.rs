//! The commands, each with its options.

pub mod avail;
pub mod causal;
pub mod instrument;
pub mod launchers;
pub mod python;
