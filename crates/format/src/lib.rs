//! What the agent, the launcher and the reader must agree on. `docs/format.md` describes the bytes.
//!
//! An event starts as a [`word`], perhaps followed by a [`record`], in a process's [`pool`] of
//! shared memory. The pool's saver compresses events into [`block`]s, and appends those to the
//! files of a [`run`]. The launcher tells the agent what to record through [`settings`].
//!
//! Much of this runs inside other people's programs, at times in a signal handler or a `vfork`
//! child. So system calls are made directly, which leaves `errno` alone and is no cancellation
//! point.

pub mod block;
pub mod causal;
pub mod loss;
pub mod pool;
pub mod record;
pub mod run;
pub mod settings;
pub mod time;
pub mod wakes;
pub mod word;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// The version of the run format. A reader opens every version up to its own.
pub const FORMAT_VERSION: u32 = 2;

/// A hash on which all processes of one build of lanescope agree.
pub fn shared_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
