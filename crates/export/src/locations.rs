//! One process's threads, streams and counters as Score-P's locations, for OTF2 and Cube alike.

use std::hash::Hash;
use std::sync::Arc;

use lanescope_model::{Batch, DeviceOp, Process, ProcessId};
use lanescope_otf2::meaning::{MASTER_THREAD, RANK_PREFIX};
use rustc_hash::FxHashMap;

use lanescope_analysis::nesting::{Note, Playback, Track};

/// Whose events a track has.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Owner {
    Thread(u32),
    Stream { device: Arc<str>, stream: u64 },
    Counters { device: Option<Arc<str>> },
}

impl Owner {
    pub fn of_op(op: &DeviceOp) -> Self {
        Self::Stream {
            device: op.device.clone(),
            stream: op.stream,
        }
    }

    pub fn device(&self) -> Option<&Arc<str>> {
        match self {
            Self::Thread(_) => None,
            Self::Stream { device, .. } => Some(device),
            Self::Counters { device } => device.as_ref(),
        }
    }
}

/// The root of the system tree, where the caller gave it no name.
pub const DEFAULT_MACHINE: &str = "Linux";

/// Gives each thread the next number when it is first seen. The main thread has 0.
pub struct ThreadNumbers<K = u32>(FxHashMap<K, usize>);

impl<K: Hash + Eq> ThreadNumbers<K> {
    pub fn new(main: K) -> Self {
        Self(FxHashMap::from_iter([(main, 0)]))
    }

    pub fn of(&mut self, thread: K) -> usize {
        let next = self.0.len();
        *self.0.entry(thread).or_insert(next)
    }
}

pub struct Locations<'a> {
    pub process: &'a Process,
    /// The rank in `MPI_COMM_WORLD`. A rank's child process inherits `Process::rank`, but has none
    /// here.
    pub rank: Option<u32>,
    pub thread_names: FxHashMap<u32, String>,
    pub product_names: FxHashMap<Arc<str>, String>,
    pub thread_numbers: ThreadNumbers,
}

impl<'a> Locations<'a> {
    /// Also returns an empty playback, whose first track is the master thread's.
    pub fn new<N: Note>(process: &'a Process) -> (Self, Playback<Owner, N>) {
        let locations = Self {
            process,
            rank: None,
            thread_names: FxHashMap::default(),
            product_names: FxHashMap::default(),
            thread_numbers: ThreadNumbers::new(process.pid),
        };
        let mut playback = Playback::default();
        playback.add_owner(&locations.master());
        (locations, playback)
    }

    pub fn master(&self) -> Owner {
        Owner::Thread(self.process.pid)
    }

    /// Notes the rank and the names of threads and devices that a batch has.
    pub fn learn(&mut self, batch: &Batch) {
        self.rank = self.rank.or(batch
            .communicators
            .first()
            .map(|communicator| communicator.rank));
        self.thread_names.extend(
            batch
                .threads
                .iter()
                .map(|thread| (thread.tid, thread.name.clone())),
        );
        self.product_names.extend(
            batch
                .devices
                .iter()
                .map(|device| (device.device.clone(), device.name.clone())),
        );
    }

    /// The process's start and end, widened to cover its items. This is `None` for a process that
    /// is not worth writing.
    pub fn times_ns<N: Note>(&self, playback: &Playback<Owner, N>) -> Option<[i64; 2]> {
        let Process {
            id,
            start_ns,
            end_ns,
            ..
        } = *self.process;
        match playback.times_ns() {
            Some([first_ns, last_ns]) => Some([start_ns.min(first_ns), end_ns.max(last_ns)]),
            None => (id == ProcessId(0) || self.rank.is_some())
                .then_some([start_ns, end_ns.max(start_ns)]),
        }
    }

    pub fn group_name(&self) -> String {
        self.rank
            .map_or("Process".into(), |rank| format!("{RANK_PREFIX}{rank}"))
    }

    pub fn name(&mut self, track: &Track<Owner>) -> String {
        let name = match &track.owner {
            Owner::Thread(tid) => match self.thread_numbers.of(*tid) {
                0 => MASTER_THREAD.into(),
                number => format!("Pthread thread {number}"),
            },
            // A stream with a number this large is known by its address.
            Owner::Stream { device, stream } if stream >> 16 > 0 => {
                format!("Device {device}, queue {stream:#x}")
            }
            Owner::Stream { device, stream } => format!("Device {device}, stream {stream}"),
            Owner::Counters {
                device: Some(device),
            } => format!("Device {device}, counters"),
            Owner::Counters { device: None } => "Counters".into(),
        };
        if track.side == 0 {
            name
        } else {
            format!("{name}, overlap {}", track.side)
        }
    }
}
