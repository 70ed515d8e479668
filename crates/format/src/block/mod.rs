//! Blocks: the checksummed, compressed units that a lane file grows by. A block decodes alone.
//!
//! A block holds segments, each a run of events from one stream. Events are split into columns
//! before compression: heads repeat as the program loops, while the low byte of a delta is close to
//! noise.

mod buffer;
mod builder;
mod compressor;
mod decompressor;
mod reader;
pub mod varint;

use lanescope_sys::bytes_at;

pub use self::builder::{BlockBuilder, MAX_SEGMENT_WORDS};
pub(crate) use self::builder::{MAX_SEGMENTS, TARGET_WORDS};
pub use self::reader::{BlockReader, Damaged, Event, Events};
use crate::record::StreamId;
use crate::time::{ClockPair, Nanos, Ticks};

/// The first bytes of every block, which a reader searches for after damage.
pub const MAGIC: [u8; 4] = *b"\xf5LSB";
/// No column, and no compressed block, is larger. Readers check this before they allocate.
pub const MAX_BYTES: usize = 4 << 20;

/// The fixed-size start of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockHeader {
    /// The block holds definitions, such as sites and pauses, which must be known before any event
    /// is read.
    pub definitions: bool,
    /// The block is part of a [keyframe](crate::run::parts), and is read only if the blocks before
    /// it are gone.
    pub is_keyframe: bool,
    pub payload_len: u32,
    payload_crc: u32,
    /// Both clocks at the time of the save.
    pub clock: ClockPair,
}

impl BlockHeader {
    pub const LEN: usize = 36;

    fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[0..4].copy_from_slice(&MAGIC);
        bytes[4..8].copy_from_slice(
            &(u32::from(self.definitions) | u32::from(self.is_keyframe) << 1).to_le_bytes(),
        );
        bytes[8..12].copy_from_slice(&self.payload_len.to_le_bytes());
        bytes[12..16].copy_from_slice(&self.payload_crc.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.clock.ticks.0.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.clock.nanos.0.to_le_bytes());
        let crc = crc32fast::hash(&bytes[..32]);
        bytes[32..].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    /// Returns `None` unless the bytes are a header with a sound checksum and a possible length.
    pub fn decode(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let field = |offset| u32::from_le_bytes(bytes_at(bytes, offset));
        let sound = bytes[..4] == MAGIC && field(32) == crc32fast::hash(&bytes[..32]);
        (sound && field(8) as usize <= MAX_BYTES).then(|| Self {
            definitions: field(4) & 1 != 0,
            is_keyframe: field(4) & 2 != 0,
            payload_len: field(8),
            payload_crc: field(12),
            clock: ClockPair {
                ticks: Ticks(u64::from_le_bytes(bytes_at(bytes, 16))),
                nanos: Nanos(i64::from_le_bytes(bytes_at(bytes, 24))),
            },
        })
    }
}

/// Says where a run of events from one stream belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub stream: StreamId,
    /// The thread that wrote the events, or 0 for a stream that belongs to none.
    pub tid: u32,
    /// How many words the stream had before this segment. A jump shows that a block is missing.
    pub position: u64,
    /// The time that the first event's delta counts from.
    pub base: Ticks,
}

/// The parts of a block's payload, each compressed by itself.
#[derive(Default)]
struct Columns<T> {
    segments: T,
    heads: T,
    low_deltas: T,
    high_deltas: T,
    records: T,
}

impl<T> Columns<T> {
    /// The index of `low_deltas` in [`Self::each`].
    const LOW_DELTAS: usize = 2;

    fn each(&mut self) -> [&mut T; 5] {
        [
            &mut self.segments,
            &mut self.heads,
            &mut self.low_deltas,
            &mut self.high_deltas,
            &mut self.records,
        ]
    }
}
