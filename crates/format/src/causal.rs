//! The board: memory that a causal profile's launcher shares with every process under it.
//!
//! The launcher says which code an address belongs to, and chooses each experiment. The agents
//! count samples and progress, and hold threads back. The board starts as zeros, and all of it is
//! safe to use in a signal handler.

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use rustix::mm::{MapFlags, ProtFlags};

/// The launcher resolves addresses in blocks of this size.
pub const BLOCK_BYTES: u32 = 256;
pub const MAX_LOCATIONS: usize = 1 << 16;
const MAX_BLOCKS: usize = 1 << 15;
const MAX_PROBES: usize = 64;
const DELAY_BITS: u32 = 48;

/// Numbers a line or a function that experiments may select, from 1. 0 stands for code that is out
/// of scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LocationId(pub u16);

/// Sets `key` to `wanted` if it is still 0. Returns whether this call set it, or `None` if it has
/// another value.
fn claim(key: &AtomicU64, wanted: u64) -> Option<bool> {
    match key.load(Acquire) {
        0 => key
            .compare_exchange(0, wanted, AcqRel, Acquire)
            .map_or_else(|set| (set == wanted).then_some(false), |_| Some(true)),
        set => (set == wanted).then_some(false),
    }
}

#[repr(C)]
struct Named<T> {
    hash: AtomicU64,
    /// The name's length plus one. It is 0 until the name has been written.
    len: AtomicU32,
    name: [AtomicU8; 1012],
    value: T,
}

/// Values by name, in the order in which they were added. It takes no lock.
#[repr(C)]
pub struct NamedValues<T, const N: usize> {
    entries: [Named<T>; N],
    /// A name could not be added, because all entries were taken.
    pub has_overflowed: AtomicBool,
}

impl<T, const N: usize> NamedValues<T, N> {
    /// Returns the index of the entry for `name`, or `None` if there is no room for it.
    pub fn find_or_add(&self, name: &[u8]) -> Option<usize> {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) | 1;
        let found = self
            .entries
            .iter()
            .enumerate()
            .find_map(|(index, entry)| Some((index, entry, claim(&entry.hash, hash)?)));
        let Some((index, entry, is_new)) = found else {
            self.has_overflowed.store(true, Relaxed);
            return None;
        };
        if is_new {
            entry
                .name
                .iter()
                .zip(name)
                .for_each(|(own, byte)| own.store(*byte, Relaxed));
            entry
                .len
                .store(name.len().min(entry.name.len()) as u32 + 1, Release);
        }
        Some(index)
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        self.entries.get(index).map(|entry| &entry.value)
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.entries
            .iter()
            .take_while(|entry| entry.len.load(Acquire) > 0)
            .map(|entry| &entry.value)
    }

    pub fn name(&self, index: usize) -> Option<Vec<u8>> {
        let entry = self.entries.get(index)?;
        let len = entry.len.load(Acquire).checked_sub(1)?;
        Some(
            entry
                .name
                .iter()
                .take(len as usize)
                .map(|byte| byte.load(Relaxed))
                .collect(),
        )
    }
}

/// A counter, laid out as coz.h's macros expect it.
#[repr(C)]
pub struct Counter {
    pub count: AtomicU64,
    unused: u64,
}

/// The counters of one progress point. A mark is a visit; a region is an arrival and later a
/// departure.
#[repr(C)]
pub struct Point {
    pub visits: Counter,
    pub arrivals: Counter,
    pub departures: Counter,
}

#[repr(C)]
pub struct Module {
    pub is_out_of_scope: AtomicBool,
}

/// The locations of [`BLOCK_BYTES`] consecutive addresses of one module.
#[repr(C)]
pub struct Block {
    key: AtomicU64,
    is_resolved: AtomicBool,
    locations: [AtomicU16; BLOCK_BYTES as usize],
}

impl Block {
    /// Returns the module's index, and the block's first address in it.
    pub fn place(&self) -> (usize, u32) {
        let key = self.key.load(Acquire);
        ((key >> 32) as usize - 1, key as u32)
    }

    /// Gives the agents the location of each address in the block.
    pub fn resolve(&self, locations: impl Iterator<Item = LocationId>) {
        self.locations
            .iter()
            .zip(locations)
            .for_each(|(own, location)| own.store(location.0, Relaxed));
        self.is_resolved.store(true, Release);
    }
}

/// The virtual delay so far: nanoseconds in the low 48 bits, and the experiment's number above
/// them. So it only ever rises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Delay(pub u64);

impl Delay {
    pub fn nanos(self) -> u64 {
        self.0 & ((1 << DELAY_BITS) - 1)
    }

    /// The value that the delay had when its experiment began.
    pub fn at_start(self) -> Self {
        Self(self.0 - self.nanos())
    }
}

#[repr(C)]
pub struct Board {
    /// The speedup in percent in the low byte, and the selected location above it.
    experiment: AtomicU32,
    /// The [`Delay`] that every thread must have been held back by.
    delay: AtomicU64,
    /// The CPU time of samples whose code was not resolved yet.
    pub unresolved_ns: AtomicU64,
    /// How long threads have run, and how long they were ready to but had no core.
    pub scheduled_ns: [AtomicU64; 2],
    pub points: NamedValues<Point, 256>,
    /// The binaries that samples fell in, by path.
    pub modules: NamedValues<Module, 1024>,
    /// The CPU time of each location's samples.
    pub sampled_ns: [AtomicU64; MAX_LOCATIONS],
    /// The indices of the blocks that are to be resolved, each plus one, in the order in which they
    /// were first sampled.
    requests: [AtomicU32; MAX_BLOCKS],
    request_count: AtomicU32,
    blocks: [Block; MAX_BLOCKS],
}

impl Board {
    /// The board's file lies beside the run, since one profile has many runs.
    pub fn path_for(run_folder: &Path) -> PathBuf {
        run_folder.with_extension("board")
    }

    pub fn create(path: &Path) -> io::Result<&'static Self> {
        lanescope_sys::file::check_file_size_limit(size_of::<Self>() as u64)?;
        File::create_new(path)?.set_len(size_of::<Self>() as u64)?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> io::Result<&'static Self> {
        let file = File::options().read(true).write(true).open(path)?;
        if file.metadata()?.len() != size_of::<Self>() as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is a whole board, is never undone, and holds only atomics, for which
        // any bytes do.
        unsafe {
            let board = rustix::mm::mmap(
                std::ptr::null_mut(),
                size_of::<Self>(),
                protection,
                MapFlags::SHARED,
                file,
                0,
            )?;
            Ok(&*board.cast())
        }
    }

    /// Selects a location and a speedup. The delay that threads still owe from the last experiment
    /// is forgiven.
    pub fn begin_experiment(&self, location: LocationId, speedup_percent: u8) {
        self.experiment.store(
            u32::from(location.0) << 8 | u32::from(speedup_percent),
            Relaxed,
        );
        let _ = self.delay.fetch_update(AcqRel, Acquire, |delay| {
            Some(Delay(delay).at_start().0.wrapping_add(1 << DELAY_BITS))
        });
    }

    /// Returns the selected location, and its speedup in percent.
    pub fn experiment(&self) -> (LocationId, u8) {
        let experiment = self.experiment.load(Relaxed);
        (LocationId((experiment >> 8) as u16), experiment as u8)
    }

    #[inline]
    pub fn delay(&self) -> Delay {
        Delay(self.delay.load(Acquire))
    }

    /// Raises the delay to `to`, unless it is higher already or another experiment has begun.
    pub fn raise_delay(&self, to: Delay) {
        let raise =
            |delay| (Delay(delay).at_start() == to.at_start() && delay < to.0).then_some(to.0);
        let _ = self.delay.fetch_update(AcqRel, Acquire, raise);
    }

    /// Looks up an address. The first call for its block asks the launcher, and the result is
    /// `None` until that has answered.
    pub fn location(&self, module: usize, address: u32) -> Option<LocationId> {
        let key = (module as u64 + 1) << 32 | u64::from(address / BLOCK_BYTES * BLOCK_BYTES);
        let start = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        let mut indices = (start..start + MAX_PROBES).map(|index| index % MAX_BLOCKS);
        let (index, is_new) =
            indices.find_map(|index| Some((index, claim(&self.blocks[index].key, key)?)))?;
        if is_new {
            self.requests
                .get(self.request_count.fetch_add(1, Relaxed) as usize)?
                .store(index as u32 + 1, Release);
        }
        let block = Some(&self.blocks[index]).filter(|block| block.is_resolved.load(Acquire))?;
        Some(LocationId(
            block.locations[(address % BLOCK_BYTES) as usize].load(Relaxed),
        ))
    }

    /// The block that was the `number`th to be asked for, from 0, if so many have been.
    pub fn request(&self, number: usize) -> Option<&Block> {
        self.blocks
            .get(self.requests.get(number)?.load(Acquire).checked_sub(1)? as usize)
    }
}
