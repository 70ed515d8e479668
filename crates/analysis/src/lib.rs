//! Answers from a trace: summaries and SQL. Each takes one pass over it, in bounded memory.

mod busy;
pub mod durations;
pub mod sql;
pub mod summary;
mod tally;
