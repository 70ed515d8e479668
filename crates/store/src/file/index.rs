//! The index at the end of the file, which says what each block holds and where.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use lanescope_ingest::Header;
use lanescope_model::table::Table;
use lanescope_model::{Fit, HostClock, Loss, Process, ProcessId};
use serde::{Deserialize, Serialize};

use super::parts::{self, PartId};
use crate::cache::FileStamp;
use crate::filter::{Bounds, Key, KeyBounds};

/// Some bytes of the file, with their checksum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    #[serde(with = "postcard::fixint::le")]
    pub offset: u64,
    #[serde(with = "postcard::fixint::le")]
    pub len: u64,
    #[serde(with = "postcard::fixint::le")]
    pub crc: u32,
}

impl Extent {
    /// The size of a serialised extent. The file ends with that of its index.
    pub const BYTES: usize = 20;
}

/// The rows of one part in one block.
#[derive(Serialize, Deserialize)]
pub struct Chunk {
    pub part: PartId,
    pub rows: usize,
    pub bounds: KeyBounds,
    pub extent: Extent,
    /// The distinct sites that name its rows, for the tables that can be sought by name.
    pub names: Option<Extent>,
}

#[derive(Serialize, Deserialize)]
pub struct BlockEntry {
    pub process: ProcessId,
    pub first_span_id: u64,
    /// The table of sites, which neighbouring blocks share.
    pub sites: Extent,
    pub chunks: Vec<Chunk>,
    /// The list of the spans in later blocks that are parents of its spans, unless there are none.
    pub enclosers: Option<Extent>,
    pub largest_parent: i64,
}

impl BlockEntry {
    pub fn chunk(&self, part: PartId) -> Option<&Chunk> {
        self.chunks.iter().find(|chunk| chunk.part == part)
    }

    pub fn bounds(&self, chunk: &Chunk, key: Key) -> Bounds {
        let min = self.first_span_id.cast_signed();
        match key {
            Key::Id if chunk.part == parts::SPANS => Bounds {
                min,
                max: min + chunk.rows as i64 - 1,
            },
            Key::Parent if chunk.part == parts::SPANS => Bounds {
                min,
                max: self.largest_parent,
            },
            _ => chunk.bounds.get(key),
        }
    }

    /// Whether two builds of the file cut the trace into this block alike.
    pub fn has_rows_of(&self, other: &Self) -> bool {
        let rows = |chunk: &Chunk| (chunk.part, chunk.rows, chunk.bounds);
        self.process == other.process
            && self
                .chunks
                .iter()
                .map(rows)
                .eq(other.chunks.iter().map(rows))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Index {
    pub header: StoredHeader,
    /// The blocks are in order of their process, and then in the order in which the source gave
    /// them.
    pub blocks: Vec<BlockEntry>,
    /// The reasons of the warnings and errors among the blocks' losses.
    pub loss_reasons: BTreeSet<String>,
}

/// A [`Header`] in a form that keeps the fields which users' JSON leaves out.
#[derive(Serialize, Deserialize)]
pub struct StoredHeader {
    /// Each process, and whether it has vanished. The header of a live run is never read back.
    processes: Vec<(Process, bool)>,
    clocks: Vec<(String, Fit, Vec<ProcessId>)>,
    losses: Vec<Loss>,
    size_bytes: u64,
    clock_offsets: lanescope_model::ClockOffsets,
    is_run: bool,
    /// The trace has more names once one of these changes.
    pub missing_binaries: Vec<FileStamp>,
}

impl StoredHeader {
    pub fn new(header: &Header) -> Self {
        let Header {
            processes,
            losses,
            size_bytes,
            clock_offsets,
            clocks,
            is_run,
            missing_binaries,
        } = header.clone();
        Self {
            processes: processes
                .iter()
                .map(|process| (process.clone(), process.has_vanished))
                .collect(),
            clocks: clocks
                .into_iter()
                .map(|clock| (clock.host, clock.fit, clock.processes))
                .collect(),
            losses,
            size_bytes,
            clock_offsets,
            is_run,
            missing_binaries: missing_binaries.into_iter().map(FileStamp::of).collect(),
        }
    }

    pub fn restore(&self) -> Header {
        let process = |(process, has_vanished)| Process {
            has_vanished,
            ..process
        };
        let clock = |(host, fit, processes)| HostClock {
            host,
            fit,
            processes,
        };
        Header {
            processes: self.processes.iter().cloned().map(process).collect(),
            losses: self.losses.clone(),
            size_bytes: self.size_bytes,
            clock_offsets: self.clock_offsets,
            clocks: self.clocks.iter().cloned().map(clock).collect(),
            is_run: self.is_run,
            missing_binaries: self
                .missing_binaries
                .iter()
                .map(|stamp| stamp.path.clone())
                .collect(),
        }
    }
}

/// Some thousands of rows of one process, which are read together. This is only a handle.
#[derive(Clone)]
pub struct Block {
    pub(crate) index: Arc<Index>,
    pub(crate) number: usize,
}

impl Block {
    pub(crate) fn entry(&self) -> &BlockEntry {
        &self.index.blocks[self.number]
    }

    /// Returns its place among the trace's blocks.
    pub fn number(&self) -> usize {
        self.number
    }

    pub fn process(&self) -> ProcessId {
        self.entry().process
    }

    pub fn first_span_id(&self) -> u64 {
        self.entry().first_span_id
    }

    pub fn rows(&self, table: &Table) -> usize {
        self.chunk_of(table).map_or(0, |chunk| chunk.rows)
    }

    /// Returns a range that holds the key's value in each row, or `None` if no row has a value.
    pub fn bounds(&self, table: &Table, key: Key) -> Option<RangeInclusive<i64>> {
        self.entry().bounds(self.chunk_of(table)?, key).range()
    }

    fn chunk_of(&self, table: &Table) -> Option<&Chunk> {
        self.entry().chunk(parts::of_table(table)?)
    }
}
