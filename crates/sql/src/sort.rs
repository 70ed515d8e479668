//! A stable external sort that is fast when many rows share a key, as under `GROUP BY name`.
//!
//! It never compares rows. Each chunk is first cut into pieces, whose rows all have one key, and
//! only the pieces are sorted. Pieces differ greatly in size, so memory is counted in bytes.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io::{self, Write};
use std::ops::Range;

use lanescope_model::table::Cell;
use lanescope_model::values::Values;
use lanescope_spill::ScratchFile;

use crate::chunk::{Chunk, Groups, Packer};
use crate::condition::real_ordinal;

/// The buffer through which each run is read.
const BUFFER_BYTES: usize = 128 << 10;

pub struct SortKey<'a> {
    pub values: &'a Values,
    pub is_descending: bool,
}

impl SortKey<'_> {
    /// Appends bytes that compare as SQLite compares the row's value, whatever follows them.
    fn put(&self, row: usize, out: &mut Vec<u8>) {
        let start = out.len();
        let unsigned = |ordinal: i64| (ordinal ^ i64::MIN).to_be_bytes();
        out.push(u8::from(!self.values.nulls[row]));
        match self.values.cell(row) {
            Cell::Null => {}
            Cell::Integer(number) => out.extend(unsigned(number)),
            Cell::Real(number) => out.extend(unsigned(real_ordinal(number))),
            Cell::Text(text) => {
                // UTF-8 has no byte 255, so adding 1 frees 0 to end the text.
                out.extend(text.bytes().map(|byte| byte + 1));
                out.push(0);
            }
        }
        if self.is_descending {
            out[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }
}

/// Pieces that lie end to end. Each has the lengths of its key and of its packed rows, as two
/// `u32`s, and then those two.
pub struct Pieces(Vec<u8>);

const HEADER_BYTES: usize = 8;

struct Piece<'a> {
    key: &'a [u8],
    rows: &'a [u8],
    whole: &'a [u8],
}

impl<'a> Piece<'a> {
    /// The piece with which `bytes` start, if all of it is there.
    #[inline]
    fn first_of(bytes: &'a [u8]) -> Option<Self> {
        let (key_len, rest) = bytes.split_first_chunk()?;
        let (rows_len, rest) = rest.split_first_chunk()?;
        let (key, rest) = rest.split_at_checked(u32::from_ne_bytes(*key_len) as usize)?;
        let rows = rest.get(..u32::from_ne_bytes(*rows_len) as usize)?;
        let whole = &bytes[..HEADER_BYTES + key.len() + rows.len()];
        Some(Self { key, rows, whole })
    }
}

impl Pieces {
    /// Cuts a chunk into pieces of at most `max_rows`. This is most of the work, and needs no
    /// sorter, so it can run on any core.
    pub fn new(chunk: &Chunk, keys: &[SortKey], max_rows: usize) -> Self {
        let mut bytes = Vec::new();
        let mut packer = Packer::new(chunk);
        Groups::new(chunk.len(), keys.iter().map(|key| key.values)).for_each(|group| {
            for rows in group.chunks(max_rows) {
                let start = bytes.len();
                bytes.extend([0; HEADER_BYTES]);
                keys.iter()
                    .for_each(|key| key.put(rows[0] as usize, &mut bytes));
                let key_end = bytes.len();
                packer.pack(rows, &mut bytes);
                let lengths = [key_end - start - HEADER_BYTES, bytes.len() - key_end];
                let header = lengths.map(|length| (length as u32).to_ne_bytes());
                bytes[start..][..HEADER_BYTES].copy_from_slice(header.as_flattened());
            }
        });
        Self(bytes)
    }

    fn write_sorted(&self, out: &mut impl Write) -> io::Result<()> {
        /// Most comparisons are settled by the start of the key, and so stay within the list.
        struct Entry {
            key_start: [u64; 3],
            offset: usize,
        }
        let piece = |entry: &Entry| Piece::first_of(&self.0[entry.offset..]).expect("it is whole");
        let mut entries = Vec::new();
        let mut offset = 0;
        while let Some(Piece { key, whole, .. }) = Piece::first_of(&self.0[offset..]) {
            let mut start = [[0; 8]; 3];
            let length = key.len().min(size_of_val(&start));
            start.as_flattened_mut()[..length].copy_from_slice(&key[..length]);
            let key_start = start.map(u64::from_be_bytes);
            entries.push(Entry { key_start, offset });
            offset += whole.len();
        }
        entries.sort_by(|left, right| {
            let by_start = left.key_start.cmp(&right.key_start);
            by_start.then_with(|| piece(left).key.cmp(piece(right).key))
        });
        (entries.iter()).try_for_each(|entry| out.write_all(piece(entry).whole))
    }
}

pub struct Sorter {
    max_pending_bytes: usize,
    pending: Pieces,
    file: ScratchFile,
    /// The bytes of the file that each sorted run takes.
    runs: Vec<Range<u64>>,
}

impl Sorter {
    pub fn new(max_pending_bytes: usize) -> Self {
        Self {
            max_pending_bytes,
            pending: Pieces(Vec::new()),
            file: ScratchFile::default(),
            runs: Vec::new(),
        }
    }

    pub fn push(&mut self, pieces: &Pieces) -> io::Result<()> {
        if self.pending.0.len() > self.max_pending_bytes {
            let start = self.file.size_bytes();
            self.pending.write_sorted(&mut self.file)?;
            self.runs.push(start..self.file.size_bytes());
            self.pending.0.clear();
        }
        self.pending.0.extend_from_slice(&pieces.0);
        Ok(())
    }

    pub fn finish(self) -> io::Result<Sorted> {
        let mut last = Vec::with_capacity(self.pending.0.len());
        self.pending.write_sorted(&mut last)?;
        let spilled = self.runs.into_iter().map(|unread| (Vec::new(), unread));
        let mut runs = BinaryHeap::new();
        for (number, (buffer, unread)) in spilled.chain([(last, 0..0)]).enumerate() {
            let mut run = Run {
                number,
                buffer,
                offset: 0,
                unread,
            };
            if run.fill(&self.file)? {
                runs.push(run);
            }
        }
        let file = self.file;
        Ok(Sorted { runs, file })
    }
}

struct Run {
    number: usize,
    buffer: Vec<u8>,
    /// The offset of the next piece in the buffer.
    offset: usize,
    unread: Range<u64>,
}

impl Run {
    fn piece(&self) -> Option<Piece<'_>> {
        Piece::first_of(&self.buffer[self.offset..])
    }

    /// Reads until the next piece is whole. Returns false at the end of the run.
    fn fill(&mut self, file: &ScratchFile) -> io::Result<bool> {
        while self.piece().is_none() {
            if self.unread.is_empty() {
                return Ok(false);
            }
            self.buffer.drain(..std::mem::take(&mut self.offset));
            let more = (self.unread.end - self.unread.start).min(BUFFER_BYTES as u64);
            self.buffer.extend(file.read(self.unread.start, more)?);
            self.unread.start += more;
        }
        Ok(true)
    }
}

/// The greatest run, which a heap gives first, has the least key and among equals is the earliest.
impl Ord for Run {
    fn cmp(&self, other: &Self) -> Ordering {
        let [own, others] =
            [self, other].map(|run| (run.piece().map(|piece| piece.key), run.number));
        others.cmp(&own)
    }
}

impl PartialOrd for Run {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Run {}

pub struct Sorted {
    runs: BinaryHeap<Run>,
    file: ScratchFile,
}

impl Sorted {
    /// Appends the next pieces until the chunk has at least so many rows, or none is left.
    pub fn fill(&mut self, chunk: &mut Chunk, rows: usize) -> io::Result<()> {
        while chunk.len() < rows
            && let Some(mut run) = self.runs.peek_mut()
        {
            let piece = run.piece().expect("a run in the heap has a whole piece");
            chunk.unpack(piece.rows)?;
            run.offset += piece.whole.len();
            if !run.fill(&self.file)? {
                PeekMut::pop(run);
            }
        }
        Ok(())
    }
}
