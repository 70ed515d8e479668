//! Where blocks are built. That takes most of a save's time, and only reads the pool. So when the saver falls
//! behind, the threads that outrun it each build one, while the saver alone writes and commits them, in order.
//!
//! A helper never waits for a lock, and once the workshop is made nobody calls an allocator.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, RwLock, RwLockReadGuard};

use rustix::io::Errno;
use rustix::thread::futex;

use crate::address_space;
use crate::block::{BlockBuilder, TARGET_WORDS};
use crate::pool::{CHUNKS, Class, Pool, Published};
use crate::record::StreamId;
use crate::time::ClockPair;

const MAX_BENCHES: usize = 16;
/// Smaller blocks compress worse.
const MIN_SHARE_WORDS: usize = TARGET_WORDS / 2;

pub struct Workshop {
    /// Those of the save at hand, in the order in which they are saved.
    chunks: RwLock<Vec<Published>>,
    benches: Box<[OnceLock<Mutex<Bench>>]>,
    /// Blocks that are planned for helpers, and that nobody has begun.
    offers: AtomicUsize,
    /// A futex that changes when there are new offers.
    pub bell: AtomicU32,
}

/// The place of one block.
pub(super) struct Bench {
    builder: BlockBuilder,
    pub chunks: Range<usize>,
    state: State,
}

enum State {
    /// Its chunks, if it has any, hold nothing new.
    Empty,
    /// The first block of a plan is the saver's own, and the others are offered.
    Planned {
        clock: ClockPair,
        is_offered: bool,
    },
    Built(Result<(), Errno>),
}

impl Workshop {
    pub(super) fn new() -> Result<Self, Errno> {
        let workshop = Self {
            chunks: RwLock::new(Vec::with_capacity(CHUNKS)),
            benches: (0..MAX_BENCHES).map(|_| OnceLock::new()).collect(),
            offers: AtomicUsize::new(0),
            bell: AtomicU32::new(0),
        };
        // Now, since a program may later have no memory to spare.
        workshop.bench(0).map(drop).ok_or(Errno::NOMEM)?;
        Ok(workshop)
    }

    pub fn wants_help(&self) -> bool {
        self.offers.load(Relaxed) > 0
    }

    /// Builds one block, if any is to be had. The saver waits for a block that has been begun, so nothing may hold the
    /// thread up: it must take no signals.
    pub fn help(&self, pool: &Pool) -> bool {
        let free = self
            .benches
            .iter()
            .map_while(OnceLock::get)
            .filter_map(|bench| bench.try_lock().ok());
        for mut bench in free {
            if let State::Planned {
                is_offered: true, ..
            } = bench.state
                && let Ok(chunks) = self.chunks.try_read()
            {
                self.build(&mut bench, &chunks, pool);
                return true;
            }
        }
        false
    }

    pub fn ring(&self) {
        self.bell.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.bell, futex::Flags::PRIVATE, i32::MAX as u32);
    }

    /// Takes a new look at the pool. No block may be planned.
    pub(super) fn gather(&self, pool: &Pool) -> RwLockReadGuard<'_, Vec<Published>> {
        let mut chunks = self.chunks.write().unwrap_or_else(PoisonError::into_inner);
        chunks.clear();
        // Last class first: whatever an event refers to was published before it, so a later look finds it.
        for class in [Class::Device, Class::Thread, Class::Definitions] {
            chunks.extend(pool.published(class));
        }
        chunks.sort_unstable_by_key(|chunk| (chunk.class, chunk.ticket));
        std::sync::RwLockWriteGuard::downgrade(chunks)
    }

    /// For the saver. It is made if need be, unless there is no memory for it, or only a helper needs it and the program is short of address space.
    fn bench(&self, index: usize) -> Option<MutexGuard<'_, Bench>> {
        let place = self.benches.get(index)?;
        let bench = place.get().or_else(|| {
            (index == 0 || !address_space::is_tight()).then_some(())?;
            let bench = Bench {
                builder: BlockBuilder::new().ok()?,
                chunks: 0..0,
                state: State::Empty,
            };
            Some(place.get_or_init(|| Mutex::new(bench)))
        });
        Some(bench?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Plans the next blocks, from the chunk `next` on: one, and if the saver is behind, one more for each stream that
    /// waits to be saved. Returns how many benches it has used. The saver must then [finish](Self::finish) each one, and take its block.
    pub(super) fn plan(
        &self,
        chunks: &[Published],
        next: &mut usize,
        pool: &Pool,
        clock: ClockPair,
    ) -> usize {
        let rest = &chunks[*next..];
        let blocks = if pool.is_behind() {
            1 + count_helpers(rest, pool)
        } else {
            1
        };
        let words: usize = rest.iter().map(|chunk| pool.unsaved_words(chunk)).sum();
        let (share, mut used) = ((words / blocks).clamp(MIN_SHARE_WORDS, TARGET_WORDS), 0);
        while used < blocks
            && *next < chunks.len()
            && let Some(mut bench) = self.bench(used)
        {
            let is_offered = used > 0;
            if bench.choose_chunks(chunks, *next, share, pool) > 0 {
                bench.state = State::Planned { clock, is_offered };
                self.offers.fetch_add(is_offered.into(), Relaxed);
            }
            (*next, used) = (bench.chunks.end, used + 1);
        }
        if used > 1 {
            self.ring();
        }
        used
    }

    /// A planned bench with its block built, by the saver if nobody else has begun.
    pub(super) fn finish(
        &self,
        index: usize,
        chunks: &[Published],
        pool: &Pool,
    ) -> Option<MutexGuard<'_, Bench>> {
        let mut bench = self.bench(index)?;
        self.build(&mut bench, chunks, pool);
        Some(bench)
    }

    fn build(&self, bench: &mut Bench, chunks: &[Published], pool: &Pool) {
        if let State::Planned {
            clock,
            ref mut is_offered,
        } = bench.state
        {
            self.offers
                .fetch_sub(std::mem::take(is_offered).into(), Relaxed);
            let chunks = &chunks[bench.chunks.clone()];
            for (segment, words) in chunks.iter().filter_map(|chunk| pool.unsaved(chunk)) {
                bench.builder.add(segment, words);
            }
            let built = bench.builder.finish(defines(&chunks[0]), clock);
            bench.state = State::Built(built.map(drop).map_err(|_| Errno::NOMEM));
        }
    }
}

/// The streams that have something to save, as far as there are benches for them.
fn count_helpers(chunks: &[Published], pool: &Pool) -> usize {
    let (mut streams, mut count) = ([StreamId(0); MAX_BENCHES - 1], 0);
    for chunk in chunks.iter().filter(|chunk| pool.unsaved_words(chunk) > 0) {
        let stream = pool.stream_of(chunk);
        if count < streams.len() && !streams[..count].contains(&stream) {
            (streams[count], count) = (stream, count + 1);
        }
    }
    count
}

fn defines(chunk: &Published) -> bool {
    chunk.class == Class::Definitions
}

impl Bench {
    /// Returns how many words they hold.
    fn choose_chunks(
        &mut self,
        chunks: &[Published],
        first: usize,
        share: usize,
        pool: &Pool,
    ) -> usize {
        let (mut words, mut end) = (0, first);
        while words < share
            && chunks
                .get(end)
                .is_some_and(|chunk| defines(chunk) == defines(&chunks[first]))
        {
            (words, end) = (words + pool.unsaved_words(&chunks[end]), end + 1);
        }
        self.chunks = first..end;
        words
    }

    /// `None` if it would be empty.
    pub fn take_block(&mut self) -> Result<Option<&[u8]>, Errno> {
        match std::mem::replace(&mut self.state, State::Empty) {
            State::Built(outcome) => outcome.map(|()| Some(self.builder.last_block())),
            _ => Ok(None),
        }
    }
}
