//! Ticks that interrupt nothing: the kernel copies the thread's registers and the top of its stack
//! into a ring, for the tick thread to read. That spares the thread a signal and a walk, but serves
//! only shallow stacks.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use lanescope_format::time::Nanos;
use lanescope_sys::{address_space, perf};
use memmap2::{MmapOptions, MmapRaw};
use rustix::process::{Resource, getrlimit};

use crate::arch::{Registers, frames};
use crate::core::peek::PAGE_BYTES;
use crate::sources::shared::code::memory::CopiedMemory;

pub const COPIED_BYTES: usize = 8 << 10;
const DATA_BYTES: usize = 512 << 10;
/// A ring needs at least this period, or it would not last a few rounds.
const MIN_PERIOD: Duration = Duration::from_micros(800);
const MAX_RINGS: u64 = 256;

/// `HEAD` and `TAIL` are the offsets of the ring's two positions in `perf_event_mmap_page`.
const HEAD: usize = 1024;
const TAIL: usize = 1032;
/// `PERF_RECORD_SAMPLE`. Its words are a header, the time, the ABI, three registers, a size, the
/// stack, and how much of that there was.
const SAMPLE: u32 = 9;
const WORDS_BEFORE_STACK: usize = 7;
const SAMPLE_BYTES: usize = 8 * (WORDS_BEFORE_STACK + 1) + COPIED_BYTES;

static RINGS: AtomicUsize = AtomicUsize::new(0);

/// A thread's registers and the top of its stack at one tick.
pub struct StackCopy<'a> {
    pub time: Nanos,
    pub registers: Registers,
    pub memory: CopiedMemory<'a>,
}

/// The ring of one thread's perf event. The mapping keeps the event open.
pub struct Ring(MmapRaw);

pub fn is_in_use() -> bool {
    RINGS.load(Relaxed) > 0
}

impl Ring {
    /// Opens a ring, if the process can afford one. Rings are locked memory, and the program is
    /// left half of what it may lock. One that is short of address space gets none.
    pub fn open(tid: u32, period: Duration) -> Option<Self> {
        let most = getrlimit(Resource::Memlock)
            .current
            .map_or(MAX_RINGS, |limit| limit / 2 / DATA_BYTES as u64);
        (period >= MIN_PERIOD && (RINGS.load(Relaxed) as u64) < most.min(MAX_RINGS))
            .then_some(())?;
        (!address_space::is_tight()).then_some(())?;
        let event = perf::open_cpu_clock(tid, period, COPIED_BYTES as u32).ok()?;
        let ring = MmapOptions::new()
            .len(PAGE_BYTES + DATA_BYTES)
            .map_raw(&event)
            .ok()?;
        RINGS.fetch_add(1, Relaxed);
        Some(Self(ring))
    }

    /// Resets the count of rings, since a forked child has none of its parent's.
    pub fn forget_all() {
        RINGS.store(0, Relaxed);
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: this is a field of the first page, which the kernel too treats as an atomic.
        unsafe { &*self.0.as_ptr().add(offset).cast() }
    }

    fn read(&self, position: u64, into: &mut [u8]) {
        let start = position as usize % DATA_BYTES;
        let (first, wrapped) = into.split_at_mut(into.len().min(DATA_BYTES - start));
        for (part, start) in [(first, start), (wrapped, 0)] {
            // SAFETY: the bytes are within the ring, between its tail and its head, where the
            // kernel does not write.
            unsafe {
                part.as_mut_ptr()
                    .copy_from(self.0.as_ptr().add(PAGE_BYTES + start), part.len())
            };
        }
    }

    /// Visits and frees each copy in the ring. It returns false if the ring had filled up.
    pub fn drain(&self, mut visit: impl FnMut(StackCopy)) -> bool {
        let head = self.position(HEAD).load(Acquire);
        let mut tail = self.position(TAIL).load(Relaxed);
        let had_room = (head - tail) as usize + SAMPLE_BYTES < DATA_BYTES;
        let mut record = [0; SAMPLE_BYTES];
        while tail < head {
            self.read(tail, &mut record[..8]);
            let [a, b, c, d, _, _, low, high, ..] = record;
            let len = usize::from(u16::from_ne_bytes([low, high]));
            if u32::from_ne_bytes([a, b, c, d]) == SAMPLE && len == SAMPLE_BYTES {
                self.read(tail, &mut record);
                let word = |index: usize| usize::from_ne_bytes(record.as_chunks().0[index]);
                let stack = &record[8 * WORDS_BEFORE_STACK..]
                    [..word(SAMPLE_BYTES / 8 - 1).min(COPIED_BYTES)];
                let registers = frames::registers_in_sample([3, 4, 5].map(word));
                let memory = CopiedMemory::new(registers.stack, stack);
                visit(StackCopy {
                    time: Nanos(word(1) as i64),
                    registers,
                    memory,
                });
            }
            tail += len.max(8) as u64;
        }
        self.position(TAIL).store(head, Release);
        had_room
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        RINGS.fetch_sub(1, Relaxed);
    }
}
