//! Takes blocks apart, trusting none of their lengths.

use super::decompressor::Decompressor;
use super::{BlockHeader, Columns, MAX_BYTES, Segment};
use crate::block::varint;
use crate::record::StreamId;
use crate::time::Ticks;
use crate::word::{Head, Tag, Word};

/// The block does not hold what its header or its own lengths say.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged;

/// Holds the buffers that one block after another is decompressed into.
#[derive(Default)]
pub struct BlockReader {
    columns: Columns<Vec<u8>>,
    decompressor: Decompressor,
}

impl BlockReader {
    /// Checks and decompresses a block's payload.
    pub fn open(
        &mut self,
        header: &BlockHeader,
        mut payload: &[u8],
    ) -> Result<Events<'_>, Damaged> {
        if crc32fast::hash(payload) != header.payload_crc {
            return Err(Damaged);
        }
        for column in self.columns.each() {
            let len = take_varint(&mut payload)? as usize;
            let frame_len = take_varint(&mut payload)? as usize;
            let frame = payload
                .split_off(..frame_len)
                .filter(|_| len <= MAX_BYTES)
                .ok_or(Damaged)?;
            column.clear();
            if len > 0 && !self.decompressor.decompress(frame, len, column) {
                return Err(Damaged);
            }
        }
        let Columns {
            segments,
            heads,
            low_deltas,
            high_deltas,
            records,
        } = &self.columns;
        Ok(Events {
            segments,
            heads,
            low_deltas,
            high_deltas,
            records,
            left: 0,
            ticks: 0,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event<'a> {
    pub head: Head,
    pub ticks: Ticks,
    /// The encoded record. It is empty unless the head says that one follows.
    pub record: &'a [u8],
}

/// A cursor over one block: take a segment, then all of its events, then the next segment.
pub struct Events<'a> {
    segments: &'a [u8],
    heads: &'a [u8],
    low_deltas: &'a [u8],
    high_deltas: &'a [u8],
    records: &'a [u8],
    /// How many events of the current segment have not been taken.
    left: u64,
    /// The time of the last event that was taken.
    ticks: u64,
}

impl<'a> Events<'a> {
    pub fn next_segment(&mut self) -> Result<Option<Segment>, Damaged> {
        if self.segments.is_empty() {
            return Ok(None);
        }
        let mut field = || take_varint(&mut self.segments);
        let segment = Segment {
            stream: StreamId(field()? as u32),
            tid: field()? as u32,
            position: field()?,
            base: Ticks(field()?),
        };
        self.left = field()?;
        self.ticks = segment.base.0;
        Ok(Some(segment))
    }

    /// The fast path. It offers `take` the calls and returns that come next in the segment, until
    /// one has a long head or delta, or `take` refuses it. Returns how many were taken.
    #[inline(always)]
    pub fn take_plain(&mut self, mut take: impl FnMut(Head, Ticks) -> bool) -> u64 {
        let mut heads = self.heads;
        let mut ticks = self.ticks;
        let mut taken = 0;
        let most = self
            .low_deltas
            .len()
            .min(self.high_deltas.len())
            .min(self.left as usize);
        for (low, high) in self.low_deltas[..most]
            .iter()
            .zip(&self.high_deltas[..most])
        {
            let bits = |byte: &u8, index: u32| u32::from(byte & 0x7f) << (7 * index);
            let (head, rest) = match heads {
                [a @ ..0x80, rest @ ..] => (bits(a, 0), rest),
                [a, b @ ..0x80, rest @ ..] => (bits(a, 0) | bits(b, 1), rest),
                [a, b, c @ ..0x80, rest @ ..] => (bits(a, 0) | bits(b, 1) | bits(c, 2), rest),
                _ => break,
            };
            let next = ticks.wrapping_add(u64::from(*high) << 8 | u64::from(*low));
            if head & 2 != 0 || *high >= 0x80 || !take(Head(head), Ticks(next)) {
                break;
            }
            heads = rest;
            ticks = next;
            taken += 1;
        }
        self.heads = heads;
        self.ticks = ticks;
        self.left -= taken as u64;
        self.low_deltas = &self.low_deltas[taken..];
        self.high_deltas = &self.high_deltas[taken..];
        taken as u64
    }

    /// Takes the next event, or returns `None` at the end of the segment.
    #[inline(always)]
    pub fn next_event(&mut self) -> Result<Option<Event<'a>>, Damaged> {
        if self.left == 0 {
            return Ok(None);
        }
        self.left -= 1;
        let head = Head(take_varint(&mut self.heads)? as u32);
        let low = *self.low_deltas.split_off_first().ok_or(Damaged)?;
        let delta = (take_varint(&mut self.high_deltas)? as u32) << 8 | u32::from(low);
        self.ticks = self.ticks.wrapping_add(Word { head, delta }.elapsed());
        let record = match head.tag() {
            Tag::Record => self
                .records
                .split_off(..head.argument() as usize)
                .ok_or(Damaged)?,
            _ => &[],
        };
        Ok(Some(Event {
            head,
            ticks: Ticks(self.ticks),
            record,
        }))
    }
}

#[inline(always)]
fn take_varint(bytes: &mut &[u8]) -> Result<u64, Damaged> {
    varint::take(bytes).ok_or(Damaged)
}
