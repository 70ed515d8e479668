//! What several sources use.

pub mod api;
pub mod code;
pub mod collector;
pub mod correlations;
pub mod metrics;
pub mod origin;
pub mod runtime_names;
pub mod ticks;
