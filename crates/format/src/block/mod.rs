//! Blocks: the checksummed, compressed units that a lane file grows by. A block decodes alone.
//!
//! A block holds segments, each a run of events from one stream. Events are split into columns before
//! compression: heads repeat as the program loops, while the low byte of a delta is close to noise.

mod buffer;
mod builder;
mod compressor;
mod decompressor;
mod reader;
pub mod varint;

pub use self::builder::{BlockBuilder, MAX_SEGMENT_WORDS};
pub(crate) use self::builder::{MAX_SEGMENTS, TARGET_WORDS};
pub use self::reader::{BlockReader, Damaged, Event, Events};
use crate::record::StreamId;
use crate::time::{ClockPair, Nanos, Ticks};
use lanescope_sys::bytes_at;

pub const MAGIC: [u8; 4] = *b"\xf5LSB";
/// No column, and no compressed block, is larger. Readers check this before they allocate.
pub const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockHeader {
    /// Holds what must be known before any event is read: sites and pauses.
    pub definitions: bool,
    /// Repeats what was open as its [part](crate::run::parts) began, for a reader that has no earlier one.
    pub is_keyframe: bool,
    pub payload_len: u32,
    payload_crc: u32,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub stream: StreamId,
    /// 0 for a stream that belongs to no thread.
    pub tid: u32,
    /// Words of the stream before this segment. A jump shows that a block is missing.
    pub position: u64,
    /// What the first delta counts from.
    pub base: Ticks,
}

#[derive(Default)]
struct Columns<T> {
    segments: T,
    heads: T,
    low_deltas: T,
    high_deltas: T,
    records: T,
}

impl<T> Columns<T> {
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
