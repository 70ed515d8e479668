//! Writes and reads files of records, in chunks of one size.
//!
//! No record crosses from one chunk to the next, so reading can go on after a damaged one.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;

use crate::field::{Field, Fixed, Value};
use crate::record::{Record, Unread, put_with_length, take_fields};
use crate::{Definition, Event, FILE_START};

/// The length of a chunk's header, which holds the numbers of its first and last event.
const HEADER_LEN: usize = FILE_START.len() + 16;
const END_OF_CHUNK: u8 = 0x00;
const END_OF_FILE: [u8; 2] = [0x02, 0x01];
const TIMESTAMP: u8 = 0x05;

struct Chunks<W> {
    out: W,
    chunk_len: usize,
    chunk: Vec<u8>,
    events_before: u64,
    events: u64,
}

impl<W: Write> Chunks<W> {
    fn new(out: W, chunk_len: usize) -> Self {
        Self {
            out,
            chunk_len,
            chunk: vec![0; HEADER_LEN],
            events_before: 0,
            events: 0,
        }
    }

    #[inline(always)]
    fn overflows(&self) -> bool {
        self.chunk.len() + END_OF_FILE.len() > self.chunk_len
    }

    /// Ends the chunk at `len`, and starts the next with `opening` and what lay beyond.
    #[cold]
    fn carry_over(&mut self, len: usize, opening: &[u8]) -> io::Result<()> {
        let rest = self.chunk.split_off(len);
        self.chunk.resize(self.chunk_len, END_OF_CHUNK);
        self.flush()?;
        self.chunk.extend(opening.iter().chain(&rest));
        if self.overflows() {
            Err(io::Error::other("a record is too large for OTF2"))
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        let numbers = [self.events_before + 1, self.events].map(u64::to_le_bytes);
        self.chunk[..HEADER_LEN].copy_from_slice(&[&FILE_START, numbers.as_flattened()].concat());
        self.out.write_all(&self.chunk)?;
        self.chunk.truncate(HEADER_LEN);
        self.events_before = self.events;
        Ok(())
    }

    fn finish(mut self) -> io::Result<W> {
        self.chunk.extend(END_OF_FILE);
        self.flush().map(|()| self.out)
    }
}

pub struct DefinitionWriter<W> {
    chunks: Chunks<W>,
    count: u64,
}

impl<W: Write> DefinitionWriter<W> {
    pub fn new(out: W, chunk_len: usize) -> Self {
        Self {
            chunks: Chunks::new(out, chunk_len),
            count: 0,
        }
    }

    pub fn write(&mut self, definition: &impl Record) -> io::Result<()> {
        let len = self.chunks.chunk.len();
        definition.put(&mut self.chunks.chunk);
        self.count += 1;
        if self.chunks.overflows() {
            self.chunks.carry_over(len, &[])
        } else {
            Ok(())
        }
    }

    pub fn finish(self) -> io::Result<()> {
        self.chunks.finish().map(drop)
    }

    /// Ends the file, and writes `first` over the first definition, which must be as long. Returns
    /// the number of definitions.
    pub fn finish_with_first(self, first: &Definition) -> io::Result<u64>
    where
        W: Seek,
    {
        let mut out = self.chunks.finish()?;
        let mut bytes = Vec::new();
        first.put(&mut bytes);
        out.seek(SeekFrom::Start(HEADER_LEN as u64))?;
        out.write_all(&bytes).map(|()| self.count)
    }
}

pub struct EventWriter<W> {
    chunks: Chunks<W>,
    time: Option<u64>,
}

impl<W: Write> EventWriter<W> {
    pub fn new(out: W, chunk_len: usize) -> Self {
        Self {
            chunks: Chunks::new(out, chunk_len),
            time: None,
        }
    }

    /// Writes an event with its attributes. Times must not go back.
    #[inline(always)]
    pub fn write(
        &mut self,
        time: u64,
        attributes: &[(u32, Value)],
        event: &Event,
    ) -> io::Result<()> {
        let len = self.chunks.chunk.len();
        let chunk = &mut self.chunks.chunk;
        let has_timestamp = self.time.replace(time) != Some(time);
        if has_timestamp {
            chunk.extend_from_slice(&timestamp(time));
        }
        if !attributes.is_empty() {
            put_attributes(attributes, chunk);
        }
        event.put(chunk);
        if self.chunks.overflows() {
            // Every chunk starts with a time.
            let opening = if has_timestamp {
                &[][..]
            } else {
                &timestamp(time)
            };
            self.chunks.carry_over(len, opening)?;
        }
        self.chunks.events += 1;
        Ok(())
    }

    /// Returns how many events there are.
    pub fn finish(self) -> io::Result<u64> {
        let events = self.chunks.events;
        self.chunks.finish().map(|_| events)
    }
}

#[inline(always)]
fn timestamp(time: u64) -> [u8; 9] {
    let mut bytes = [TIMESTAMP; 9];
    bytes[1..].copy_from_slice(&time.to_le_bytes());
    bytes
}

fn put_attributes(attributes: &[(u32, Value)], out: &mut Vec<u8>) {
    out.push(Event::Attributes { values: Vec::new() }.code());
    put_with_length(out, |out| {
        (attributes.len() as u64).put(out);
        attributes.iter().for_each(|attribute| attribute.put(out));
    });
}

#[derive(Debug, PartialEq)]
pub enum Entry<R> {
    /// The time of the events that follow.
    Time(u64),
    Record(R),
    /// A record that was passed over by its length.
    Unknown,
    /// The rest of a chunk, or of the file, cannot be read.
    Damage,
}

/// An iterator over a file's entries. It reports damage and goes on, and never fails.
pub struct Reader<R, I> {
    input: I,
    chunk_len: usize,
    has_times: bool,
    chunk: Vec<u8>,
    /// The offset of the next record in the chunk, or `None` between two chunks.
    position: Option<usize>,
    has_ended: bool,
    records: PhantomData<R>,
}

impl<I: Read> Reader<Event, I> {
    pub fn of_events(input: I, chunk_len: usize) -> Self {
        Self {
            has_times: true,
            ..Self::of_definitions(input, chunk_len)
        }
    }
}

impl<R: Record, I: Read> Reader<R, I> {
    pub fn of_definitions(input: I, chunk_len: usize) -> Self {
        Self {
            input,
            chunk_len,
            has_times: false,
            chunk: Vec::new(),
            position: None,
            has_ended: false,
            records: PhantomData,
        }
    }

    /// Reads the next chunk, and returns the offset of its first record.
    fn read_chunk(&mut self) -> Option<usize> {
        self.chunk.clear();
        let read = self
            .input
            .by_ref()
            .take(self.chunk_len as u64)
            .read_to_end(&mut self.chunk);
        self.has_ended = read.is_err() || self.chunk.is_empty();
        (self.chunk.starts_with(&FILE_START) && self.chunk.len() >= HEADER_LEN)
            .then_some(HEADER_LEN)
    }

    fn take_entry(&self, code: u8, bytes: &mut &[u8]) -> Option<Entry<R>> {
        if self.has_times && code == TIMESTAMP {
            return Fixed::take(bytes).map(|time| Entry::Time(time.0));
        }
        match R::from_fields(code, take_fields::<R>(code, bytes)?) {
            Ok(record) => Some(Entry::Record(record)),
            Err(Unread::UnknownCode) => Some(Entry::Unknown),
            Err(Unread::Damaged) => None,
        }
    }

    fn damage(&mut self) -> Entry<R> {
        self.has_ended |= self.chunk.len() < self.chunk_len;
        Entry::Damage
    }
}

impl<R: Record, I: Read> Iterator for Reader<R, I> {
    type Item = Entry<R>;

    fn next(&mut self) -> Option<Entry<R>> {
        while !self.has_ended {
            let Some(position) = self.position.take().or_else(|| self.read_chunk()) else {
                return Some(self.damage());
            };
            let (code, mut rest) = match &self.chunk[position..] {
                rest if rest.starts_with(&END_OF_FILE) => break,
                // The library leaves room for one more record, at its largest, and fills that with
                // zeros.
                rest @ [END_OF_CHUNK, ..] if rest.iter().all(|byte| *byte == END_OF_CHUNK) => {
                    continue;
                }
                [] | [..TIMESTAMP, ..] => return Some(self.damage()),
                [code, rest @ ..] => (*code, rest),
            };
            let Some(entry) = self.take_entry(code, &mut rest) else {
                return Some(self.damage());
            };
            self.position = Some(self.chunk.len() - rest.len());
            return Some(entry);
        }
        self.has_ended = true;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK_LEN: usize = 64;

    /// Three events to each time.
    fn file() -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = EventWriter::new(&mut bytes, CHUNK_LEN);
        (0..100).for_each(|region| {
            writer
                .write(u64::from(region / 3), &[], &Event::Enter { region })
                .unwrap()
        });
        assert_eq!(writer.finish().unwrap(), 100);
        bytes
    }

    /// The regions, and how much damage there was.
    fn read(bytes: &[u8]) -> (Vec<u32>, usize) {
        let mut regions = Vec::new();
        let mut damage = 0;
        let mut now = 0;
        for entry in Reader::of_events(bytes, CHUNK_LEN) {
            match entry {
                Entry::Time(time) => now = time,
                Entry::Record(Event::Enter { region }) if now == u64::from(region / 3) => {
                    regions.push(region)
                }
                _ => damage += 1,
            }
        }
        (regions, damage)
    }

    #[test]
    fn events_keep_their_times_from_chunk_to_chunk() {
        assert_eq!(read(&file()), ((0..100).collect(), 0));
    }

    #[test]
    fn a_cut_is_seen_wherever_it_is() {
        let bytes = file();
        (0..bytes.len()).for_each(|len| assert_eq!(read(&bytes[..len]).1, 1, "at {len}"));
    }

    #[test]
    fn damage_costs_no_more_than_its_chunk() {
        let mut bytes = file();
        bytes[CHUNK_LEN + HEADER_LEN] = END_OF_CHUNK;
        let (regions, damage) = read(&bytes);
        assert_eq!((regions.last(), damage), (Some(&99), 1));
        assert!((90..100).contains(&regions.len()));
    }
}
