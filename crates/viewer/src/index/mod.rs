//! The level-of-detail index: each process's events as lanes, and each lane as [`Row`]s.
//!
//! It is a cache that only the binary which built it reads, so its layout may change freely.

mod build;
mod detail;
mod file;
mod labels;
mod layout;
mod packing;
pub mod row;

use std::fs::File;
use std::io;

use lanescope_model::ProcessId;
use serde::{Deserialize, Serialize};

pub use self::detail::Detail;
use self::file::Extent;
pub use self::file::Reader;
pub use self::labels::{Label, LabelId};
pub use self::row::{Extra, Group, Item, Row};

/// What JavaScript's numbers hold exactly, and sums of which fit ours.
pub const MAX_TIME_NS: i64 = 1 << 53;

/// Tells the lanes of one process apart, and gives their order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Track {
    /// With no stream, the device's idle time by cause.
    Device {
        device: Box<str>,
        stream: Option<u64>,
    },
    /// The time by cause of a process that has no device.
    Causes,
    Thread {
        tid: u32,
        part: ThreadPart,
    },
    /// One of the lanes that the threads share which found no room for their own.
    FurtherThreads {
        part: ThreadPart,
        number: usize,
    },
    Counter {
        device: Option<Box<str>>,
        name: Box<str>,
        unit: Option<Box<str>>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum ThreadPart {
    Spans,
    /// The spans that do not nest with the others.
    Overlapping,
    Samples,
}

impl Track {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Device { stream: None, .. } => "idle",
            Self::Device { .. } => "stream",
            Self::Causes => "causes",
            Self::Thread { part, .. } | Self::FurtherThreads { part, .. } => match part {
                ThreadPart::Spans => "thread",
                ThreadPart::Samples => "samples",
                ThreadPart::Overlapping => "ranges",
            },
            Self::Counter { .. } => "counter",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Lane {
    pub process: ProcessId,
    pub track: Track,
    /// A thread's name, or a device's.
    pub name: Option<String>,
    pub levels: u32,
    pub start_ns: i64,
    pub end_ns: i64,
    /// A counter's least and greatest.
    pub readings: Option<(f64, f64)>,
    /// When the process's dropped events end.
    pub kept_from_ns: i64,
    rows: Extent,
}

impl Lane {
    /// By level.
    pub fn rows(&self, file: &Reader) -> io::Result<Vec<Row>> {
        file.value(self.rows)
    }
}

#[derive(Serialize, Deserialize)]
struct Catalogue {
    /// Of the files that it was built from.
    fingerprint: u64,
    labels: Vec<Label>,
    /// By rank, process and track.
    lanes: Vec<Lane>,
    /// These are JSON.
    overview: Extent,
    flames: Extent,
}

pub struct Index {
    pub(crate) file: Reader,
    catalogue: Catalogue,
}

impl Index {
    pub(crate) fn open(file: File, fingerprint: u64) -> Option<Self> {
        let file = Reader::new(file).ok()?;
        let catalogue: Catalogue = file.catalogue().ok()?;
        (catalogue.fingerprint == fingerprint).then_some(Self { file, catalogue })
    }

    pub(crate) fn lanes(&self) -> &[Lane] {
        &self.catalogue.lanes
    }

    pub(crate) fn labels(&self) -> &[Label] {
        &self.catalogue.labels
    }

    pub(crate) fn detail(&self, item: &Item) -> io::Result<Detail> {
        if let Extra::Detail(extent) = item.extra {
            self.file.value(extent)
        } else {
            Ok(Detail::default())
        }
    }

    pub(crate) fn overview(&self) -> io::Result<Vec<u8>> {
        self.file.bytes(self.catalogue.overview)
    }

    /// Of the whole trace.
    pub(crate) fn flames(&self) -> io::Result<Vec<u8>> {
        self.file.bytes(self.catalogue.flames)
    }
}
