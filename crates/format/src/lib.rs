//! All that the recording side and the reading side share: records, the pool that holds them, the files
//! that they are saved to, and the agent's settings. `docs/format.md` describes the bytes.
//!
//! Much of this runs inside other people's programs, at times in a signal handler or a `vfork` child. So
//! system calls are made directly, which leaves `errno` alone and is no cancellation point.

pub mod address_space;
pub mod arguments;
pub mod block;
pub mod causal;
pub mod code;
pub mod collective;
pub mod control;
pub mod disk;
pub mod environment;
pub mod executable;
pub mod files;
pub mod filter;
pub mod folder;
pub mod landmarks;
pub mod lane;
pub mod loss;
pub mod manifest;
pub mod metrics;
pub mod mpi;
pub mod note;
pub mod parts;
pub mod perf;
pub mod pool;
pub mod processes;
pub mod ranks;
pub mod record;
pub mod roster;
pub mod sampling;
pub mod saver;
pub mod selection;
pub mod settings;
pub mod stack_text;
pub mod time;
pub mod trim;
pub mod varint;
pub mod word;

/// The version of the run format. A reader opens every version up to its own.
pub const FORMAT_VERSION: u32 = 2;

/// The file in which readers keep how the hosts' clocks fit together.
pub const CLOCKS_FILE: &str = "run.clocks";

/// The same in every process of one build.
pub fn shared_hash(value: impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(
        &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::new(),
        value,
    )
}

/// Reads the little-endian bytes of an integer at `offset`, which the caller knows to be in range.
fn bytes_at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&bytes[offset..offset + N]);
    field
}
