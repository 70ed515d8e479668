//! Gives out correlations, the ids that join a launch to its ops. They are unique in a process that
//! uses several GPU runtimes, and small in one that does not.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use lanescope_format::record::Correlation;

const RANGE_BITS: u32 = 39;

/// The ids of one source, which gets the next free range when it first needs one.
pub struct Range(OnceLock<u64>);

impl Range {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn at(&self, id: u64) -> Correlation {
        static TAKEN: AtomicU64 = AtomicU64::new(0);
        Correlation(
            id + self
                .0
                .get_or_init(|| TAKEN.fetch_add(1, Relaxed) << RANGE_BITS),
        )
    }
}

/// Returns a new correlation for a call that the agent numbers by itself.
pub fn next() -> Correlation {
    static RANGE: Range = Range::new();
    static NEXT: AtomicU64 = AtomicU64::new(1);
    RANGE.at(NEXT.fetch_add(1, Relaxed))
}
