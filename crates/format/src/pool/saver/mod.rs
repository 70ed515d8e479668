//! Moves events from a pool to its lane file: for the agent while the process lives, and for the
//! salvager afterwards. One saver works on a pool at a time, and it may be killed at any point.

mod compression;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lanescope_sys::file::write_all_at;
use rustix::io::Errno;

pub use self::compression::CompressionQueue;
use crate::block::Segment;
use crate::pool::{Pool, Published};
use crate::run::lane::Backlog;
use crate::time::ClockPair;
use crate::word::{self, Word};

/// The destination of a lane's blocks.
pub trait Store {
    /// Writes a block at `offset`, which counts from the start of the lane.
    fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno>;

    /// Tells the store that a block is about to be written, so that it can commit blocks of its own
    /// first.
    fn prepare(&mut self, _: ClockPair) {}

    /// Shows the store each event once, after it has been committed. The iterator is lazy, since
    /// finding a segment takes time and most stores do not look.
    fn note_saved<'a>(&mut self, _: impl Iterator<Item = (Segment, &'a [Word])>) {}
}

/// A file that holds a lane from `start` on: the lane file itself, or its last
/// [part](crate::run::parts).
#[derive(Clone, Copy)]
pub struct Tail<'a> {
    pub file: BorrowedFd<'a>,
    pub start: u64,
}

impl<'a> Tail<'a> {
    /// The tail of a lane that has no parts.
    pub fn whole(file: BorrowedFd<'a>) -> Self {
        Self { file, start: 0 }
    }
}

impl Store for Tail<'_> {
    fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno> {
        write_all_at(self.file, block, offset - self.start)
    }
}

pub struct Saver {
    pub compression: Arc<CompressionQueue>,
}

impl Saver {
    pub fn new() -> Result<Self, Errno> {
        Ok(Self {
            compression: Arc::new(CompressionQueue::new()?),
        })
    }

    /// Saves all that is published. On failure the rest stays in the pool, for another try.
    pub fn save(
        &mut self,
        pool: &Pool,
        store: &mut impl Store,
        now: impl Fn() -> ClockPair,
    ) -> Result<(), Errno> {
        let chunks = self.compression.gather(pool);
        let clock = now();
        pool.last_seen.fetch_max(clock.nanos.0, Relaxed);
        self.write_blocks(&chunks, pool, store, clock)
            .inspect_err(|error| pool.set_error(*error))
    }

    /// Saves what a dead process left, and closes its lane. What does not fit the disk is counted
    /// as dropped.
    pub fn salvage(&mut self, pool: &Pool, lane: BorrowedFd, mut tail: Tail) -> Result<(), Errno> {
        let clock = pool.newest_clock_pair();
        self.compression
            .gather(pool)
            .iter()
            .for_each(|chunk| pool.settle(chunk));
        for (segment, words) in self
            .compression
            .gather(pool)
            .iter()
            .filter_map(|chunk| pool.unsaved(chunk))
        {
            pool.last_salvaged
                .fetch_max(word::time_after(segment.base, words).0, Relaxed);
        }
        let mut lost = 0;
        if self.save(pool, &mut tail, || clock).is_err() {
            let chunks = self.compression.gather(pool);
            let unsaved = chunks.iter().filter_map(|chunk| pool.unsaved(chunk));
            lost = unsaved
                .map(|(_, words)| word::events(words).count() as u64)
                .sum();
        }
        let mut status = pool.status(Backlog::None);
        status.dropped += lost;
        // Half a block may follow, but a file that someone cut must not be padded.
        if rustix::fs::fstat(tail.file)?.st_size as u64 > status.length - tail.start {
            rustix::fs::ftruncate(tail.file, status.length - tail.start)?;
        }
        status.write_to(lane)
    }

    fn write_blocks(
        &self,
        chunks: &[Published],
        pool: &Pool,
        store: &mut impl Store,
        clock: ClockPair,
    ) -> Result<(), Errno> {
        let mut next = 0;
        let mut outcome = Ok(());
        while next < chunks.len() && outcome.is_ok() {
            let used = self.compression.plan(chunks, &mut next, pool, clock);
            // Even after a failure each block is taken, so that no helper goes on reading the pool.
            for mut job in
                (0..used).filter_map(|index| self.compression.finish(index, chunks, pool))
            {
                let own = &chunks[job.chunks.clone()];
                let block = outcome.and(job.take_block());
                outcome = block.and_then(|block| append(block, own, clock, pool, store));
            }
        }
        outcome
    }
}

/// Writes one block, if its chunks gave one, and frees those that are done. A kill at any point
/// leaves the chunks saved either wholly or not at all.
fn append(
    block: Option<&[u8]>,
    chunks: &[Published],
    clock: ClockPair,
    pool: &Pool,
    store: &mut impl Store,
) -> Result<(), Errno> {
    let written = block.map_or(Ok(()), |block| {
        store.prepare(clock);
        chunks
            .iter()
            .filter(|chunk| pool.unsaved_words(chunk) > 0)
            .for_each(|chunk| pool.stage(chunk));
        store
            .write(block, pool.lane_length())
            .map(|()| pool.commit(block.len() as u64))
    });
    if written.is_ok() {
        store.note_saved(chunks.iter().filter_map(|chunk| pool.unsaved(chunk)));
    }
    chunks.iter().for_each(|chunk| pool.settle(chunk));
    written
}
