//! The level-of-detail index: each process's lanes, and each lane's [`Strip`]s.
//!
//! The index lists an event only if it is long, or far from its neighbours. All others are summed
//! in [bursts](Burst), whose events are read from the store when someone looks closely. Idle time
//! and slices of sampled stacks are in no table of the store, so all of those are listed.
//!
//! The file lives in the store's cache and only the binary that built it reads it, so its layout
//! may change freely.

mod build;
mod causes;
mod cursor;
mod encoding;
mod events;
mod file;
mod labels;
mod layout;
mod strip;

use std::io;

use anyhow::Result;
use lanescope_model::ProcessId;
use lanescope_store::Trace;
use serde::{Deserialize, Serialize};

pub use self::cursor::{Cursor, Direction};
pub use self::events::{BlockDigest, EventRef, Events, StoreRow};
use self::file::Extent;
pub use self::file::Reader;
pub use self::labels::{Label, LabelId, LabelIds, Labeller, Labels};
#[cfg(test)]
pub use self::strip::tests::strip_of;
pub use self::strip::{Burst, Group, Item, Leaf, Strip, Summary};
use crate::time::{Origin, Window};

/// Tells the lanes of one process apart, and gives their order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LaneKey {
    /// A stream's ops or, with no stream, the device's idle time by cause.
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
    /// A lane that is shared by threads which found no room for their own.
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

/// What a lane shows, under the name that the page has for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LaneKind {
    Idle,
    Stream,
    Causes,
    Thread,
    Samples,
    Ranges,
    Counter,
}

impl LaneKey {
    pub fn kind(&self) -> LaneKind {
        match self {
            Self::Device { stream: None, .. } => LaneKind::Idle,
            Self::Device { .. } => LaneKind::Stream,
            Self::Causes => LaneKind::Causes,
            Self::Thread { part, .. } | Self::FurtherThreads { part, .. } => match part {
                ThreadPart::Spans => LaneKind::Thread,
                ThreadPart::Samples => LaneKind::Samples,
                ThreadPart::Overlapping => LaneKind::Ranges,
            },
            Self::Counter { .. } => LaneKind::Counter,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Lane {
    pub process: ProcessId,
    pub key: LaneKey,
    pub thread_name: Option<String>,
    pub levels: u32,
    pub start_ns: i64,
    pub end_ns: i64,
    /// A counter's least and greatest reading.
    pub readings: Option<(f64, f64)>,
    strips: Extent,
}

impl Lane {
    /// The lane's strips, in order of their level.
    pub fn strips(&self, file: &Reader) -> io::Result<Vec<Strip>> {
        file.value(self.strips)
    }

    /// Visits the items that touch the window, strip by strip, in a lane that has no bursts.
    pub fn each_listed_item(
        &self,
        file: &Reader,
        window: Window,
        mut visit: impl FnMut(Item) -> io::Result<()>,
    ) -> io::Result<()> {
        for strip in self.strips(file)? {
            let mut cursor = Cursor::new(&strip, file, Direction::Forwards);
            while let Some(leaf) = cursor.next_leaf(|group| group.summary.touches(window))? {
                if let Leaf::Item(item) = leaf
                    && item.touches(window)
                {
                    visit(item)?;
                }
            }
        }
        Ok(())
    }
}

/// The part of the file that is held in memory.
#[derive(Serialize, Deserialize)]
struct Catalogue {
    labels: Vec<Label>,
    /// The lanes, in order of rank, process and key.
    lanes: Vec<Lane>,
    digests: Vec<BlockDigest>,
    /// Where the two answers lie that are the same for every request, as JSON.
    overview: Extent,
    flames: Extent,
}

pub struct Index {
    pub(crate) trace: Trace,
    pub(crate) file: Reader,
    pub(crate) events: Events,
    pub(crate) lanes: Vec<Lane>,
    pub(crate) digests: Vec<BlockDigest>,
    overview: Extent,
    flames: Extent,
}

impl Index {
    /// Opens the trace's index, which it first builds unless the store's cache has it.
    pub fn open(trace: Trace) -> Result<Self> {
        let blocks = trace.blocks(&build::filter())?;
        let file = trace.cached_file("viewer", |file| build::write(&trace, &blocks, file))?;
        let file = Reader::new(file)?;
        let Catalogue {
            labels,
            lanes,
            digests,
            overview,
            flames,
        } = file.catalogue()?;
        let events = Events::new(trace.clone(), blocks, Labels::new(labels));
        Ok(Self {
            trace,
            file,
            events,
            lanes,
            digests,
            overview,
            flames,
        })
    }

    pub(crate) fn labels(&self) -> &Labels {
        &self.events.labels
    }

    pub(crate) fn origin(&self) -> Origin {
        Origin::of(&self.trace)
    }

    pub(crate) fn strips(&self, lane: usize) -> io::Result<Vec<Strip>> {
        self.lanes[lane].strips(&self.file)
    }

    pub(crate) fn cursor(&self, strip: &Strip, direction: Direction) -> Cursor<'_> {
        Cursor::new(strip, &self.file, direction)
    }

    pub(crate) fn overview_json(&self) -> io::Result<Vec<u8>> {
        self.file.bytes(self.overview)
    }

    /// The flame graphs of the whole trace.
    pub(crate) fn flames_json(&self) -> io::Result<Vec<u8>> {
        self.file.bytes(self.flames)
    }
}
