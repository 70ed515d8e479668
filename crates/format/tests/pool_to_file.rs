//! Whatever writers publish reaches the lane file once and in order, however saves fall and fail.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lanescope_format::block::{BlockHeader, BlockReader};
use lanescope_format::pool::saver::{Saver, Store, Tail};
use lanescope_format::pool::{ChunkWriter, Claim, Class, Mapping, Pool, Size};
use lanescope_format::record::{
    MAX_LABEL_BYTES, MAX_NAME_BYTES, Marker, Number, Record, Scope, SiteId, StreamId, Text,
};
use lanescope_format::run::lane::PREAMBLE_LEN;
use lanescope_format::time::{ClockPair, Ticks};
use lanescope_format::word::{self, Head, Tag, Word};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::io::Errno;

/// An event's time, head and record.
type Event = (u64, u32, Vec<u8>);

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    /// # Safety
    /// The caller must keep the contract of [`GlobalAlloc::alloc`].
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the system's allocator has the same contract as this function.
        unsafe { System.alloc(layout) }
    }

    /// # Safety
    /// The caller must keep the contract of [`GlobalAlloc::dealloc`].
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator has the same contract as this function.
        unsafe { System.dealloc(block, layout) }
    }
}

fn new_pool() -> &'static Pool {
    Mapping::anonymous()
        .unwrap()
        .start(c"lane", 0, PREAMBLE_LEN as u64)
}

struct Writer {
    pool: &'static Pool,
    stream: u32,
    chunk: ChunkWriter,
    position: u64,
    now: u64,
    written: Vec<Event>,
}

impl Writer {
    fn new(pool: &'static Pool, stream: u32) -> Self {
        Self {
            pool,
            stream,
            chunk: ChunkWriter::NONE,
            position: 0,
            now: 0,
            written: Vec::new(),
        }
    }

    fn put(&mut self, size: Size, write: impl Fn(&mut ChunkWriter, Ticks) -> bool) {
        while !write(&mut self.chunk, Ticks(self.now)) {
            self.position += self.chunk.release();
            let clock = ClockPair {
                ticks: Ticks(self.now),
                ..ClockPair::default()
            };
            let claim = Claim {
                class: Class::Thread,
                stream: StreamId(self.stream),
                tid: 1,
                position: self.position,
                clock,
            };
            self.chunk = self.pool.claim(size, claim).unwrap_or(ChunkWriter::NONE);
        }
    }

    fn call(&mut self, delay: u64, site: u32) {
        self.now += delay;
        self.put(Size::Small, |chunk, now| {
            chunk.write_head(Head::enter(SiteId(site)), now)
        });
        self.written
            .push((self.now, Head::enter(SiteId(site)).0, Vec::new()));
    }

    fn record(&mut self, record: &Record) {
        let mut bytes = vec![0; record.encoded_len()];
        record.encode(&mut bytes).unwrap();
        self.put(
            if bytes.len() < 1000 {
                Size::Small
            } else {
                Size::Large
            },
            |chunk, now| chunk.write_record(record, now),
        );
        self.written.push((
            self.now,
            Head::new(Tag::Record, bytes.len() as u32).0,
            bytes,
        ));
    }
}

/// Each stream's events. Checks that its segments follow each other with no gap and no overlap.
fn read(lane: &File) -> BTreeMap<u32, Vec<Event>> {
    let mut streams = BTreeMap::<_, Vec<_>>::new();
    let mut positions = BTreeMap::new();
    let mut offset = PREAMBLE_LEN as u64;
    let mut header = [0; BlockHeader::LEN];
    let mut reader = BlockReader::default();
    while lane.read_exact_at(&mut header, offset).is_ok() {
        let header = BlockHeader::decode(&header).unwrap();
        let mut payload = vec![0; header.payload_len as usize];
        lane.read_exact_at(&mut payload, offset + BlockHeader::LEN as u64)
            .unwrap();
        offset += (BlockHeader::LEN + payload.len()) as u64;
        let mut events = reader.open(&header, &payload).unwrap();
        while let Some(segment) = events.next_segment().unwrap() {
            let position = positions.entry(segment.stream.0).or_insert(0);
            assert_eq!(segment.position, *position);
            while let Some(event) = events.next_event().unwrap() {
                *position += event.head.words() as u64;
                if event.head.tag() != Tag::Wait {
                    streams.entry(segment.stream.0).or_default().push((
                        event.ticks.0,
                        event.head.0,
                        event.record.to_vec(),
                    ));
                }
            }
        }
    }
    streams
}

fn expected(writers: impl IntoIterator<Item = Writer>) -> BTreeMap<u32, Vec<Event>> {
    writers
        .into_iter()
        .filter(|writer| !writer.written.is_empty())
        .map(|writer| (writer.stream, writer.written))
        .collect()
}

#[derive(Clone, Debug)]
enum Step {
    Calls {
        writer: usize,
        count: u32,
        delay: u64,
        site: u32,
    },
    Mark {
        writer: usize,
        len: usize,
    },
    Save,
    FailedSave,
}

fn step() -> impl Strategy<Value = Step> {
    let delay = prop_oneof![
        0..300_u64,
        0..70_000_u64,
        (1_u64 << 32) - 2..(1 << 32) + 2,
        0..1_u64 << 44
    ];
    prop_oneof![
        (
            0..3_usize,
            1..400_u32,
            delay,
            (0..30_u32, any::<u32>()).prop_map(|(bits, site)| site >> 2 >> bits)
        )
            .prop_map(|(writer, count, delay, site)| Step::Calls {
                writer,
                count,
                delay,
                site
            }),
        (0..3_usize, prop_oneof![0..40_usize, 0..MAX_NAME_BYTES])
            .prop_map(|(writer, len)| Step::Mark { writer, len }),
        Just(Step::Save),
        Just(Step::FailedSave),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_time_after_words_is_the_sum_of_their_events(runs in prop::collection::vec((0..100_u32, any::<u32>(), 0..300_usize), 0..8)) {
let mut words = Vec::new();
let mut sum = 0;
        for (calls, delta, len) in runs {
            words.extend((0..calls).map(|site| Word { head: Head::exit(SiteId(site)), delta }));
            // A record's own words may look like calls.
            words.extend(word::of_record(&vec![4; len], delta));
            words.push(Word { head: Head::new(Tag::Wait, 3), delta });
            sum += u64::from(calls + 2) * u64::from(delta) + (3 << 32);
        }
        prop_assert_eq!(word::time_after(Ticks(5), &words), Ticks(5 + sum));
    }

    #[test]
    fn saves_and_salvages_write_each_event_once(steps in prop::collection::vec(step(), 0..40)) {
let pool = new_pool();
let lane = tempfile::tempfile().unwrap();
let full_disk = File::create("/dev/full").unwrap();
let mut writers = [1, 2, 3].map(|stream| Writer::new(pool, stream));
let mut saver = Saver::new().unwrap();
        for step in steps {
            match step {
                Step::Calls { writer, count, delay, site } => (0..count).for_each(|_| writers[writer].call(delay, site)),
                Step::Mark { writer, len } => writers[writer].record(&Record::Mark(Marker { name: Text(&vec![7; len]), ..Marker::default() })),
                Step::Save => saver.save(pool, &mut Tail::whole(lane.as_fd()), ClockPair::default).unwrap(),
                Step::FailedSave => _ = saver.save(pool, &mut Tail::whole(full_disk.as_fd()), ClockPair::default),
            }
        }
        for _ in 0..2 {
            Saver::new().unwrap().salvage(pool, lane.as_fd(), Tail::whole(lane.as_fd())).unwrap();
        }
        prop_assert!(read(&lane) == expected(writers));
    }
}

#[test]
fn writers_race_the_saver_through_many_turns_of_the_pool() {
    let pool = new_pool();
    let lane = tempfile::tempfile().unwrap();
    let mut saver = Saver::new().unwrap();
    let threads = [1, 2, 3].map(|stream| {
        std::thread::spawn(move || {
            let mut writer = Writer::new(pool, stream);
            (0..300_000).for_each(|site| writer.call(1, site));
            writer
        })
    });
    while !threads.iter().all(|thread| thread.is_finished()) {
        saver
            .save(pool, &mut Tail::whole(lane.as_fd()), ClockPair::default)
            .unwrap();
    }
    saver
        .salvage(pool, lane.as_fd(), Tail::whole(lane.as_fd()))
        .unwrap();
    assert!(read(&lane) == expected(threads.map(|thread| thread.join().unwrap())));
}

#[test]
fn a_save_with_helpers_allocates_nothing_and_keeps_each_stream_whole_while_the_disk_comes_and_goes()
{
    /// Fails its third write, by when there are blocks in further jobs.
    struct Flaky<'a>(Tail<'a>, usize);
    impl Store for Flaky<'_> {
        fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno> {
            self.1 += 1;
            if self.1 == 3 {
                Err(Errno::NOSPC)
            } else {
                self.0.write(block, offset)
            }
        }
    }

    let pool = new_pool();
    let lane = tempfile::tempfile().unwrap();
    let mut saver = Saver::new().unwrap();
    let mut writers = [1, 2, 3, 4, 5].map(|stream| Writer::new(pool, stream));
    let queue = saver.compression.clone();
    let is_over = AtomicBool::new(false);
    let help = || {
        while !is_over.load(Relaxed) {
            queue.help(pool);
            std::thread::yield_now();
        }
        ALLOCATIONS.get()
    };
    let mut noise =
        (1_u64..).map(|index| index.wrapping_pow(7).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32);
    let (outcomes, allocations) = std::thread::scope(|scope| {
        let threads = [(); 7].map(|()| scope.spawn(|| (ALLOCATIONS.get(), help())));
        let outcomes = [(); 4].map(|()| {
            for writer in &mut writers {
                noise
                    .by_ref()
                    .take(30_000)
                    .for_each(|bits| writer.call(bits >> 1, bits as u32 >> 2));
                let name: Vec<_> = noise
                    .by_ref()
                    .take(MAX_NAME_BYTES)
                    .map(|bits| bits as u8)
                    .collect();
                (0..3).for_each(|_| {
                    writer.record(&Record::Mark(Marker {
                        name: Text(&name),
                        ..Marker::default()
                    }))
                });
            }
            let mut store = Flaky(Tail::whole(lane.as_fd()), 0);
            let before = ALLOCATIONS.get();
            (
                [(); 2].map(|()| saver.save(pool, &mut store, ClockPair::default)),
                ALLOCATIONS.get() - before,
            )
        });
        is_over.store(true, Relaxed);
        (
            outcomes,
            threads.map(|thread| thread.join().map(|(before, after)| after - before).unwrap()),
        )
    });
    assert_eq!(
        (outcomes, allocations),
        ([([Err(Errno::NOSPC), Ok(())], 0); 4], [0; 7])
    );
    assert!(queue.wakeups.load(Relaxed) >= 4 && !queue.wants_help());
    assert!(read(&lane) == expected(writers));
}

#[test]
fn only_a_saver_that_is_behind_offers_blocks_and_one_to_each_stream() {
    /// Takes all offers during the first write.
    struct Helping<'a>(Tail<'a>, &'a dyn Fn() -> bool, Option<usize>);
    impl Store for Helping<'_> {
        fn write(&mut self, block: &[u8], offset: u64) -> Result<(), Errno> {
            self.2
                .get_or_insert_with(|| (0..).take_while(|_| self.1()).count());
            self.0.write(block, offset)
        }
    }

    for (streams, chunks_each, offers) in [(3, 7, 0), (1, 30, 1), (3, 10, 3)] {
        let pool = new_pool();
        let lane = tempfile::tempfile().unwrap();
        let mut saver = Saver::new().unwrap();
        let mut writers = Vec::from_iter((1..=streams).map(|stream| Writer::new(pool, stream)));
        for writer in &mut writers {
            (0..chunks_each).for_each(|_| {
                writer.record(&Record::Mark(Marker {
                    name: Text(&[7; MAX_NAME_BYTES]),
                    ..Marker::default()
                }))
            });
        }
        let queue = saver.compression.clone();
        let mut store = Helping(Tail::whole(lane.as_fd()), &|| queue.help(pool), None);
        saver.save(pool, &mut store, ClockPair::default).unwrap();
        assert_eq!(store.2, Some(offers));
        assert!(read(&lane) == expected(writers));
    }
}

#[test]
fn the_longest_record_fits_a_large_chunk() {
    let long = Text(&[1; MAX_NAME_BYTES + MAX_LABEL_BYTES]);
    let marker = Marker {
        name: long,
        domain: long,
        category: long,
        file: long,
        line: u32::MAX,
        payload: Some(Number::Unsigned(u64::MAX)),
    };
    let mut record = Record::MarkerBegin {
        serial: u32::MAX,
        scope: Scope::Process,
        marker,
    };
    assert_eq!(record.cut_to_limits(), 4);
    assert!(record.encoded_len() + 100 < Size::Large.words() * 8);
}
