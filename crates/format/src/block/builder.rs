//! Builds blocks from a pool's words. It never calls an allocator, whose lock may be held by a
//! thread that is waiting for this very save.

use std::io;

use super::buffer::Buffer;
use super::compressor::{Compressor, Content};
use super::{BlockHeader, Columns, Segment};
use crate::block::varint;
use crate::time::ClockPair;
use crate::word::{self, Head, Word};

/// A block is full once it holds this many words.
pub(crate) const TARGET_WORDS: usize = 64 << 10;
/// A block is also full once it holds this many segments.
pub(crate) const MAX_SEGMENTS: usize = 2 << 10;
pub const MAX_SEGMENT_WORDS: usize = 32 << 10;
const MAX_WORDS: usize = TARGET_WORDS + MAX_SEGMENT_WORDS;
const MAX_VARINT_BYTES: usize = 10;
/// The most events that [`BlockBuilder::add_run`] takes at once.
const RUN_EVENTS: usize = 1024;

pub struct BlockBuilder {
    columns: Columns<Buffer>,
    /// Scratch space for a run of calls: four bytes for each head, of which the last says how many
    /// of the others its varint takes.
    varints: Buffer,
    words: usize,
    segments: usize,
    compressor: Compressor,
    frame: Buffer,
    block: Buffer,
}

impl BlockBuilder {
    pub fn new() -> io::Result<Self> {
        let segment_bytes = 5 * MAX_VARINT_BYTES * MAX_SEGMENTS;
        let columns = Columns {
            segments: Buffer::new(segment_bytes)?,
            heads: Buffer::new(5 * MAX_WORDS)?,
            low_deltas: Buffer::new(MAX_WORDS)?,
            high_deltas: Buffer::new(4 * MAX_WORDS)?,
            records: Buffer::new(size_of::<Word>() * MAX_WORDS)?,
        };
        Ok(Self {
            columns,
            varints: Buffer::new(4 * RUN_EVENTS)?,
            words: 0,
            segments: 0,
            compressor: Compressor::new()?,
            frame: Buffer::new(zstd::compress_bound(size_of::<Word>() * MAX_WORDS))?,
            // A word takes at most ten bytes of the columns, and the eleventh is for what
            // compression adds.
            block: Buffer::new(segment_bytes + 11 * MAX_WORDS)?,
        })
    }

    pub fn is_full(&self) -> bool {
        self.words >= TARGET_WORDS || self.segments >= MAX_SEGMENTS
    }

    /// Adds a segment. The builder must not be full, and `words` must be no longer than
    /// [`MAX_SEGMENT_WORDS`].
    pub fn add(&mut self, segment: Segment, words: &[Word]) {
        let before = self.columns.low_deltas.len();
        let mut rest = words;
        while !rest.is_empty() {
            if rest[0].head.is_call() {
                rest = &rest[self.add_run(rest)..];
            }
            // The event that ended the run may be of any kind, and takes the general way.
            let Some((word, record)) = word::events(rest).next() else {
                break;
            };
            let Columns {
                heads,
                low_deltas,
                high_deltas,
                records,
                ..
            } = &mut self.columns;
            varint::put(heads, word.head.0.into());
            low_deltas.put(&[word.delta as u8]);
            varint::put(high_deltas, (word.delta >> 8).into());
            if !record.is_empty() {
                records.put(&word::as_bytes(record)[..word.head.argument() as usize]);
            }
            rest = &rest[1 + record.len()..];
        }
        let events = (self.columns.low_deltas.len() - before) as u64;
        for field in [
            segment.stream.0.into(),
            segment.tid.into(),
            segment.position,
            segment.base.0,
            events,
        ] {
            varint::put(&mut self.columns.segments, field);
        }
        self.words += words.len();
        self.segments += 1;
    }

    /// The fast path, for the calls and returns that are nearly all events. It takes events from
    /// the front of `words` while they have no record, a head of at most three varint bytes and a
    /// delta of at most 15 bits, and returns how many it took.
    ///
    /// The work is split into separate simple loops so that the compiler can vectorize them.
    fn add_run(&mut self, words: &[Word]) -> usize {
        let words = &words[..words.len().min(RUN_EVENTS)];
        let are_plain = |words: &[Word]| {
            let (heads, deltas) = words.iter().fold((0, 0), |all, word| {
                (all.0 | word.head.0, all.1 | word.delta)
            });
            Head(heads).is_call() && heads >> 21 | deltas >> 15 == 0
        };
        let grouped = 16
            * words
                .as_chunks::<16>()
                .0
                .iter()
                .take_while(|group| are_plain(*group))
                .count();
        let taken = grouped
            + words[grouped..]
                .chunks(1)
                .take_while(|single| are_plain(single))
                .count();

        let Columns {
            heads,
            low_deltas,
            high_deltas,
            ..
        } = &mut self.columns;
        let varints = &mut self.varints.room().as_chunks_mut::<4>().0[..taken];
        let deltas = low_deltas.room()[..taken]
            .iter_mut()
            .zip(&mut high_deltas.room()[..taken]);
        for (
            (
                Word {
                    head: Head(head),
                    delta,
                },
                varint,
            ),
            (low, high),
        ) in words.iter().zip(&mut *varints).zip(deltas)
        {
            let second = u32::from(head >> 7 != 0);
            let third = u32::from(head >> 14 != 0);
            let bytes = head & 0x7f
                | second << 7
                | (head << 1) & 0x7f00
                | third << 15
                | (head << 2) & 0x7f_0000;
            *varint = (bytes | (1 + second + third) << 24).to_le_bytes();
            *low = *delta as u8;
            *high = (delta >> 8) as u8;
        }
        let room = heads.room();
        let mut len = 0;
        for varint in varints {
            room[len..len + 4].copy_from_slice(varint);
            len += usize::from(varint[3]);
        }
        heads.keep(len);
        low_deltas.keep(taken);
        high_deltas.keep(taken);
        taken
    }

    /// Returns the block's bytes, and leaves the builder empty whatever happens.
    pub fn finish(&mut self, definitions: bool, clock: ClockPair) -> io::Result<&[u8]> {
        self.finish_as(definitions, false, clock)
    }

    /// Does what [`Self::finish`] does, and can mark the block as part of a keyframe.
    pub fn finish_as(
        &mut self,
        definitions: bool,
        is_keyframe: bool,
        clock: ClockPair,
    ) -> io::Result<&[u8]> {
        self.block.clear();
        self.block.keep(BlockHeader::LEN);
        self.words = 0;
        self.segments = 0;
        let mut outcome = Ok(());
        for (index, column) in self.columns.each().into_iter().enumerate() {
            let content = if index == Columns::<Buffer>::LOW_DELTAS {
                Content::Noise
            } else {
                Content::Repetitive
            };
            self.frame.clear();
            if !column.is_empty() {
                outcome = outcome.and(self.compressor.compress(column, content, &mut self.frame));
            }
            varint::put(&mut self.block, column.len() as u64);
            varint::put(&mut self.block, self.frame.len() as u64);
            self.block.put(&self.frame);
            column.clear();
        }
        outcome?;
        let (header, payload) = self.block.as_mut_slice().split_at_mut(BlockHeader::LEN);
        let payload_len = payload.len() as u32;
        let payload_crc = crc32fast::hash(payload);
        header.copy_from_slice(
            &BlockHeader {
                definitions,
                is_keyframe,
                payload_len,
                payload_crc,
                clock,
            }
            .encode(),
        );
        Ok(&self.block)
    }

    pub(crate) fn last_block(&self) -> &[u8] {
        &self.block
    }
}

#[cfg(test)]
mod tests {
    use super::super::BlockReader;
    use super::*;
    use crate::record::StreamId;
    use crate::time::Ticks;
    use crate::word::Tag;

    #[test]
    fn the_largest_block_of_noise_fits_and_reads_back() {
        let noise: Vec<_> = (0..MAX_WORDS as u64).map(crate::shared_hash).collect();
        let event = |bits: &u64| Word {
            head: Head::new(Tag::Enter, *bits as u32 >> 2),
            delta: (bits >> 32) as u32,
        };
        let record = |bits: &[u64]| {
            let bytes: Vec<_> = bits[1..]
                .iter()
                .flat_map(|bits| bits.to_le_bytes())
                .collect();
            Vec::from_iter(word::of_record(&bytes, 0))
        };
        let mut builder = BlockBuilder::new().unwrap();
        for has_records in [false, true] {
            let (small, large) = noise.split_at(32 * (MAX_SEGMENTS - 1));
            let mut expected = Vec::new();
            for bits in small.chunks(32).chain([&large[..MAX_SEGMENT_WORDS]]) {
                let words = if has_records {
                    record(bits)
                } else {
                    bits.iter().map(event).collect()
                };
                let stream = StreamId(u32::MAX);
                let tid = u32::MAX;
                assert!(!builder.is_full());
                builder.add(
                    Segment {
                        stream,
                        tid,
                        position: bits[0],
                        base: Ticks(bits[1]),
                    },
                    &words,
                );
                expected.extend(word::events(&words).map(|(word, _)| word.head));
            }
            let (header, payload) = builder
                .finish(false, ClockPair::default())
                .unwrap()
                .split_first_chunk()
                .unwrap();
            let mut reader = BlockReader::default();
            let mut heads = Vec::new();
            let mut events = reader
                .open(&BlockHeader::decode(header).unwrap(), payload)
                .unwrap();
            while events.next_segment().unwrap().is_some() {
                heads.extend(
                    std::iter::from_fn(|| events.next_event().unwrap()).map(|event| event.head),
                );
            }
            assert!(heads == expected);
        }
    }
}
