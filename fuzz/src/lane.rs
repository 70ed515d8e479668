//! Turns a lane file into a form without checksums and compression, and back. Those would have the
//! reader reject nearly every mutation before it decoded anything.

use lanescope_format::block::{BlockBuilder, BlockHeader, BlockReader, MAX_SEGMENT_WORDS, Segment};
use lanescope_format::record::StreamId;
use lanescope_format::run::lane::PREAMBLE_LEN;
use lanescope_format::time::{ClockPair, Ticks};
use lanescope_format::word::{self, Head, Tag, Word};

/// The bytes before each piece but the first, which is the preamble and the identity. A piece's
/// first byte is its kind.
const MARK: &[u8] = b"\xfe\xfd";
const SEGMENT: u8 = 0;
const WORD: u8 = 1;
const RECORD: u8 = 2;
const BLOCK_END: u8 = 3;
/// The most events in a row that are kept if they are only calls. More of those teach the fuzzer
/// nothing.
const MAX_WORDS_KEPT: usize = 12;
const IDENTITY_LEN: std::ops::Range<usize> = 12..16;
const IDENTITY_CHECKSUM: std::ops::Range<usize> = 16..20;
const STATUS: std::ops::Range<usize> = 20..60;

/// Returns the plain form of a lane file.
pub fn unseal(file: &[u8]) -> Vec<u8> {
    let identity_len = file
        .get(IDENTITY_LEN)
        .and_then(|bytes| bytes.try_into().ok())
        .map_or(0, u32::from_le_bytes);
    let (head, mut rest) = file.split_at(file.len().min(PREAMBLE_LEN + identity_len as usize));
    let mut plain = head.to_vec();
    let mut reader = BlockReader::default();
    let mut add = |kind: u8, fields: postcard::Result<Vec<u8>>, tail: &[u8]| {
        plain.extend([MARK, &[kind], &fields.unwrap_or_default(), tail].concat())
    };
    while let Some((header, after)) = rest.split_first_chunk()
        && let Some(header) = BlockHeader::decode(header)
        && let Some((payload, after)) = after.split_at_checked(header.payload_len as usize)
        && let Ok(mut events) = reader.open(&header, payload)
    {
        while let Ok(Some(Segment {
            stream, tid, base, ..
        })) = events.next_segment()
        {
            add(SEGMENT, postcard::to_stdvec(&(stream.0, tid, base.0)), &[]);
            let mut before = base.0;
            let mut words = 0;
            while let Ok(Some(event)) = events.next_event() {
                let delta = event.ticks.0.wrapping_sub(before) as u32;
                words = if event.head.tag() == Tag::Record {
                    0
                } else {
                    words + 1
                };
                match words {
                    0 => add(RECORD, postcard::to_stdvec(&delta), event.record),
                    1..=MAX_WORDS_KEPT => {
                        add(WORD, postcard::to_stdvec(&(event.head.0, delta)), &[])
                    }
                    _ => continue,
                }
                before = event.ticks.0;
            }
        }
        add(
            BLOCK_END,
            postcard::to_stdvec(&(header.definitions, header.is_keyframe, header.clock)),
            &[],
        );
        rest = after;
    }
    plain
}

/// Makes a lane file with valid checksums from a plain form, however that was mutated.
pub fn seal(plain: &[u8]) -> Vec<u8> {
    let mut pieces = crate::split(plain, MARK);
    let mut file = pieces.next().unwrap_or_default().to_vec();
    let (Some(identity), Ok(mut builder)) = (file.get(PREAMBLE_LEN..), BlockBuilder::new()) else {
        return file;
    };
    let len = identity.len() as u32;
    let checksum = crc32fast::hash(identity);
    file[IDENTITY_LEN].copy_from_slice(&len.to_le_bytes());
    file[IDENTITY_CHECKSUM].copy_from_slice(&checksum.to_le_bytes());

    let mut positions = std::collections::BTreeMap::<u32, u64>::new();
    let mut segment = Segment {
        stream: StreamId(1),
        tid: 1,
        position: 0,
        base: Ticks(0),
    };
    let mut words = Vec::new();
    for (kind, fields) in pieces.filter_map(<[u8]>::split_first) {
        if matches!(*kind, SEGMENT | BLOCK_END) && !words.is_empty() {
            let position = positions.entry(segment.stream.0).or_default();
            if builder.is_full() || words.len() > MAX_SEGMENT_WORDS {
                break;
            }
            builder.add(
                Segment {
                    position: *position,
                    ..segment
                },
                &words,
            );
            *position += words.drain(..).len() as u64;
        }
        let _ = match *kind {
            SEGMENT => postcard::from_bytes(fields).map(|(stream, tid, base)| {
                segment = Segment {
                    stream: StreamId(stream),
                    tid,
                    position: 0,
                    base: Ticks(base),
                }
            }),
            WORD => postcard::from_bytes(fields).map(|(head, delta)| {
                words.extend(
                    Some(Word {
                        head: Head(head),
                        delta,
                    })
                    .filter(|word| word.head.tag() != Tag::Record),
                )
            }),
            BLOCK_END => postcard::from_bytes::<(_, _, ClockPair)>(fields).map(
                |(definitions, is_keyframe, clock)| {
                    file.extend(
                        builder
                            .finish_as(definitions, is_keyframe, clock)
                            .unwrap_or_default(),
                    )
                },
            ),
            _ => postcard::take_from_bytes(fields)
                .map(|(delta, record)| words.extend(word::of_record(record, delta))),
        };
    }
    let len = file.len() as u64;
    file[STATUS][..8].copy_from_slice(&len.to_le_bytes());
    let checksum = crc32fast::hash(&file[STATUS]);
    file[STATUS.end..PREAMBLE_LEN].copy_from_slice(&checksum.to_le_bytes());
    file
}
