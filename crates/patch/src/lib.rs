//! Plans how to hook the entries of an x86-64 binary's functions, and writes binaries that carry
//! such a plan.
//!
//! A plan changes five bytes of a function at most, and moves only the instructions that those
//! bytes held. All other code stays where its unwind tables and debug info say that it is. The
//! agent carries plans out.

#![forbid(unsafe_code)]

mod clues;
mod code;
mod entry;
mod frames;
mod matcher;
mod obstacle;
mod plan;
mod planner;
pub mod rewrite;
mod survey;

pub use self::matcher::{BadPattern, Matcher};
pub use self::obstacle::{Obstacle, Refusal};
pub use self::plan::{JUMP_BYTES, PLAN_TAG, Patch, Plan, Reference, Springboard};
pub use self::planner::{ENTRY_HOOK, Verdict, is_c_runtime, judge};
