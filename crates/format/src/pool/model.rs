//! Checks the pool and the saver with loom, which tries each order of their steps that the memory
//! model allows. Each access to an atomic is a step, and the process may be killed before any of
//! them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use rustix::io::Errno;

use super::*;
use crate::block::{BlockHeader, BlockReader};
use crate::pool::saver::{Saver, Store, Tail};
use crate::record::SiteId;
use crate::run::lane::PREAMBLE_LEN;
use crate::word::Head;

// loom runs all of a model's threads on one of the system's.
thread_local! {
    static STEPS_LEFT: Cell<usize> = const { Cell::new(usize::MAX) };
    static WAS_KILLED: Cell<bool> = const { Cell::new(false) };
    static SAVER: Cell<Option<Saver>> = const { Cell::new(None) };
    static LANE: Rc<File> = Rc::new(tempfile::tempfile().unwrap());
}

struct Killed;

/// Runs `work` with a saver. One saver serves many models, since it is slow to make, but a kill
/// destroys it.
fn with_saver(work: impl FnOnce(&mut Saver) -> Result<(), Errno>) {
    let mut saver = SAVER.take().unwrap_or_else(|| Saver::new().unwrap());
    work(&mut saver).unwrap();
    SAVER.set(Some(saver));
}

/// Kills the modelled process if its time has come. Only a store can leave a state that the
/// salvager has not met already.
fn before_store() {
    match STEPS_LEFT.get().checked_sub(1) {
        Some(left) => STEPS_LEFT.set(left),
        None => resume_unwind(Box::new(Killed)),
    }
}

macro_rules! atomics {
    ($($name:ident $type:ty,)*) => {$(
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        #[allow(dead_code)]
        impl $name {
            pub fn load(&self, order: Ordering) -> $type {
                self.0.load(order)
            }

            pub fn store(&self, value: $type, order: Ordering) {
                before_store();
                self.0.store(value, order)
            }

            pub fn compare_exchange(&self, old: $type, new: $type, success: Ordering, failure: Ordering) -> Result<$type, $type> {
                before_store();
                self.0.compare_exchange(old, new, success, failure)
            }

            atomics!(@updates $type: fetch_add fetch_sub fetch_max);
        }
    )*};
    (@updates $type:ty: $($update:ident)*) => {$(
        pub fn $update(&self, value: $type, order: Ordering) -> $type {
            before_store();
            self.0.$update(value, order)
        }
    )*};
}

atomics!(AtomicU8 u8, AtomicI32 i32, AtomicU32 u32, AtomicI64 i64, AtomicU64 u64,);

struct World {
    pool: Pool,
    /// These stand for the first words of each chunk, so that loom sees a race on them.
    shadows: [[loom::cell::UnsafeCell<()>; 2]; CHUNKS],
    /// How many events each stream's writer has finished writing.
    acknowledged: RefCell<BTreeMap<u32, u32>>,
}

impl World {
    fn new() -> Self {
        let pool = Pool {
            home: Default::default(),
            lane_length: Default::default(),
            last_part: Default::default(),
            last_seen: Default::default(),
            last_salvaged: Default::default(),
            error: Default::default(),
            dropped: Default::default(),
            unreported: Default::default(),
            exit: Default::default(),
            next_ticket: Default::default(),
            present: Default::default(),
            owned: Default::default(),
            full: Default::default(),
            states: Default::default(),
            slots: Default::default(),
            chunks: Chunks {
                small: std::array::from_fn(|_| {
                    [Word {
                        head: Head(0),
                        delta: 0,
                    }; _]
                        .into()
                }),
                large: [],
            },
        };
        pool.commit(PREAMBLE_LEN as u64);
        Self {
            pool,
            shadows: Default::default(),
            acknowledged: RefCell::default(),
        }
    }

    fn shadow(&self, word: *const Word) -> &loom::cell::UnsafeCell<()> {
        let index = (word.addr() - self.pool.words_of(0).addr()) / size_of::<Word>();
        &self.shadows[index / SMALL_WORDS][index % SMALL_WORDS]
    }

    /// Fills a chunk for each count, and stops if the pool is full. Each event's site is its number
    /// in the stream.
    fn write(&'static self, stream: u32, events_by_chunk: &[u32]) {
        let mut count = 0;
        for events in events_by_chunk {
            let position = count.into();
            let clock = ClockPair::default();
            let claim = Claim {
                class: Class::Thread,
                stream: StreamId(stream),
                tid: 1,
                position,
                clock,
            };
            let Some(mut chunk) = self.pool.claim(Size::Small, claim) else {
                return;
            };
            for _ in 0..*events {
                self.shadow(chunk.next_word()).with_mut(|_| ());
                assert!(chunk.write_head(Head::enter(SiteId(count)), Ticks(0)));
                count += 1;
                self.acknowledged.borrow_mut().insert(stream, count);
            }
            chunk.release();
        }
    }

    fn save(&self) {
        let lane = LANE.with(Rc::clone);
        with_saver(|saver| saver.save(&self.pool, &mut Watched(self, &lane), ClockPair::default));
    }

    /// Shrinks the pool. Freed pages read as zeros, so an event that was in them would come out
    /// wrong.
    fn shrink(&self) {
        self.pool.shrink_with(|start, bytes| {
            self.shadows
                .iter()
                .flatten()
                .for_each(|word| word.with_mut(|_| ()));
            // SAFETY: the pool has claimed these chunks for this.
            unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        });
    }

    /// Salvages the pool, and checks that the lane holds each acknowledged event once and in order.
    fn salvage_and_check(&self) {
        let lane = LANE.with(Rc::clone);
        let mut counts = BTreeMap::new();
        let salvage = || {
            with_saver(|saver| saver.salvage(&self.pool, lane.as_fd(), Tail::whole(lane.as_fd())))
        };
        until_killed(salvage);
        STEPS_LEFT.set(usize::MAX);
        salvage();
        let mut bytes = vec![0; self.pool.lane_length() as usize];
        lane.read_exact_at(&mut bytes, 0).unwrap();
        let mut rest = &bytes[PREAMBLE_LEN..];
        let mut reader = BlockReader::default();
        while let Some((bytes, after)) = rest.split_first_chunk() {
            let header = BlockHeader::decode(bytes).unwrap();
            let payload;
            (payload, rest) = after.split_at(header.payload_len as usize);
            let mut events = reader.open(&header, payload).unwrap();
            while let Some(segment) = events.next_segment().unwrap() {
                let count: &mut u32 = counts.entry(segment.stream.0).or_default();
                assert_eq!(segment.position, u64::from(*count));
                while let Some(event) = events.next_event().unwrap() {
                    assert_eq!(event.head, Head::enter(SiteId(*count)));
                    *count += 1;
                }
            }
        }
        assert_eq!(counts, *self.acknowledged.borrow());
    }
}

struct Watched<'a>(&'a World, &'a File);

impl Store for Watched<'_> {
    fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno> {
        Tail::whole(self.1.as_fd()).write(block, offset)
    }

    fn note_saved<'a>(&mut self, saved: impl Iterator<Item = (Segment, &'a [Word])>) {
        saved
            .flat_map(|(_, words)| words)
            .for_each(|word| self.0.shadow(word).with(|_| ()));
    }
}

fn until_killed(work: impl FnOnce()) {
    match catch_unwind(AssertUnwindSafe(work)) {
        Err(cause) if cause.is::<Killed>() => WAS_KILLED.set(true),
        outcome => outcome.unwrap_or_else(|cause| resume_unwind(cause)),
    }
}

fn spawn(work: impl FnOnce() + 'static) -> loom::thread::JoinHandle<()> {
    struct OnThisThread<T>(T);
    // SAFETY: loom's threads are coroutines of the one that runs the model.
    unsafe impl<T> Send for OnThisThread<T> {}
    let work = OnThisThread(work);
    loom::thread::Builder::new()
        .stack_size(1 << 17)
        .spawn(move || { work }.0())
        .unwrap()
}

/// Runs `model` in every order with at most so many preemptions. Set `LOOM_MAX_PREEMPTIONS` to
/// search further.
fn check(preemptions: usize, model: impl Fn(&'static World) + Copy + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(preemptions));
    builder.max_branches = 10_000;
    builder.check(move || {
        let run = move || {
            STEPS_LEFT.set(usize::MAX);
            let world = Box::into_raw(Box::new(World::new()));
            // SAFETY: a model joins its threads, so nothing refers to the world afterwards.
            unsafe {
                model(&*world);
                drop(Box::from_raw(world));
            }
        };
        spawn(run).join().unwrap()
    });
}

/// Runs a writer for each list of chunks beside one save, and checks the result.
fn race(world: &'static World, writers: &[&'static [u32]]) {
    let start = |(stream, chunks): (u32, &&'static [u32])| {
        let chunks = *chunks;
        spawn(move || until_killed(|| world.write(stream, chunks)))
    };
    let writers: Vec<_> = (1..).zip(writers).map(start).collect();
    until_killed(|| world.save());
    writers
        .into_iter()
        .for_each(|writer| writer.join().unwrap());
    world.salvage_and_check();
}

#[test]
fn a_chunk_is_saved_as_it_fills() {
    check(2, |world| race(world, &[&[2]]));
}

#[test]
fn a_stream_has_no_hole_when_its_chunks_are_saved_as_they_are_claimed() {
    check(1, |world| race(world, &[&[1, 1]]));
}

#[test]
fn two_writers_race_for_the_chunks_that_the_saver_frees() {
    check(1, |world| {
        world.write(9, &[1, 1]);
        race(world, &[&[1], &[1]]);
    });
}

#[test]
fn a_writer_races_the_saver_that_gives_free_chunks_back() {
    check(2, |world| {
        world.write(9, &[1, 1]);
        world.save();
        let writer = spawn(move || world.write(1, &[2]));
        world.shrink();
        writer.join().unwrap();
        world.salvage_and_check();
    });
}

#[test]
fn a_kill_of_the_process_or_of_its_salvager_before_any_store_loses_and_repeats_nothing() {
    let survives = |&steps: &usize| {
        WAS_KILLED.set(false);
        check(0, move |world| {
            STEPS_LEFT.set(steps);
            until_killed(|| {
                world.write(8, &[2, 1]);
                world.save();
                world.shrink();
            });
            race(world, &[&[2, 1]]);
        });
        !WAS_KILLED.get()
    };
    assert!((0..).find(survives) > Some(60));
}
