//! Counts how much of its input a command has read, for a progress bar.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How far the current pass over the input has come. Clones count together.
#[derive(Clone, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    read_bytes: AtomicU64,
    total_bytes: AtomicU64,
}

impl Progress {
    /// Starts again, for an input of this size.
    pub fn begin(&self, total_bytes: u64) {
        self.0.total_bytes.store(total_bytes, Relaxed);
        self.0.read_bytes.store(0, Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.0.read_bytes.fetch_add(bytes, Relaxed);
    }

    /// Returns the bytes read since [`Self::begin`], over all passes.
    pub fn bytes(&self) -> u64 {
        self.0.read_bytes.load(Relaxed)
    }

    /// Work that reads its input more than once goes from 0 to 100 each time.
    pub fn percent(&self) -> u64 {
        let total_bytes = self.0.total_bytes.load(Relaxed).max(1);
        (self.bytes() % total_bytes).saturating_mul(100) / total_bytes
    }
}
