//! Walks the blocks of a lane, through its parts if it has any, and finds the next sound one after
//! damage.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use lanescope_format::block::{self, BlockHeader};
use lanescope_format::time::{ClockPair, Nanos};

use super::catalog::{PartFile, Recording};

/// A stretch of one file. Its offsets are the lane's, unless it is a prelude.
struct Piece {
    file: File,
    /// The offset in the lane of the file's first byte.
    base: u64,
    /// The offset at which the next block's header should be.
    offset: u64,
    /// The end as it was when the run was opened, so that every pass over a live run sees the same.
    end: u64,
    /// Bytes after this may be half a block, which the writer never vouched for.
    committed: u64,
    /// Whether the file was cut short. That is reported once, and not again as damage.
    is_cut: bool,
    /// Blocks after this time are passed over, since the parts repeat their names.
    until: Option<Nanos>,
    needs_keyframe: bool,
    /// Whether the piece stands for blocks that were dropped, and so has no place among the lane's
    /// offsets.
    is_prelude: bool,
}

/// This many files of a lane are open at once. An open file stays readable when a live process
/// removes it.
const MAX_OPEN_FILES: usize = 16;

pub struct Blocks {
    pieces: VecDeque<Piece>,
    /// The parts that are not open yet.
    later_parts: VecDeque<PartFile>,
    /// The lane's committed length and whether it was cut short, from which each piece gets its
    /// own.
    committed: u64,
    is_cut: bool,
    /// The offset at which the last piece so far ends. It is `None` if the lane may begin anywhere,
    /// as it does under a window.
    end: Option<u64>,
    /// The offset at which an earlier walk ended, if this one goes on from there.
    resumed_at: Option<u64>,
    offset: u64,
    /// The time from which no event is missing, if the earliest parts are gone.
    pub kept_from: Option<ClockPair>,
    /// Counts the stretches that were skipped because they were no block.
    pub damaged: u64,
    /// Counts the parts that a live process has removed since the run was opened.
    pub vanished: u64,
}

impl Blocks {
    pub fn open(recording: &Recording) -> io::Result<Self> {
        Self::open_from(recording, None)
    }

    /// Goes on from `offset`, where an earlier walk ended, and only as far as the writer has
    /// committed.
    pub fn resume(recording: &Recording, offset: u64) -> io::Result<Self> {
        let blocks = Self::open_from(recording, Some(offset))?;
        Ok(Self {
            offset: offset.max(blocks.offset),
            ..blocks
        })
    }

    fn open_from(recording: &Recording, resumed_at: Option<u64>) -> io::Result<Self> {
        let mut this = Self {
            pieces: VecDeque::new(),
            later_parts: recording
                .parts
                .iter()
                .flat_map(|parts| parts.files.clone())
                .collect(),
            committed: recording
                .status
                .map_or(recording.file_len, |status| status.length),
            is_cut: recording.missing_bytes() > 0,
            end: None,
            resumed_at,
            offset: recording.first_block,
            kept_from: None,
            damaged: 0,
            vanished: 0,
        };
        let lane_len = recording
            .parts
            .as_ref()
            .map_or(recording.file_len, |parts| parts.lane_len);
        if recording.identity.extras.has_parts {
            this.open_parts()?;
            this.begin_at_oldest_part(recording, lane_len)?;
        } else if let Some(summary) = recording
            .parts
            .as_ref()
            .and_then(|parts| parts.summary.as_ref())
        {
            this.begin_with_summary(summary)?;
        } else {
            let file = File::open(&recording.path)?;
            let next_offset = this.later_parts.front().map(|part| part.offset);
            // The process may have replaced these blocks by a summary since the run was opened.
            let has_vanished = next_offset.is_some() && file.metadata()?.len() < lane_len;
            this.vanished += u64::from(has_vanished);
            if !has_vanished {
                this.push(Piece::of(file, 0, recording.first_block..lane_len));
            }
        }
        this.open_parts()?;
        Ok(this)
    }

    /// Under a window, the first part that is left begins with a keyframe of what was open, and the
    /// lane file has the names before it.
    fn begin_at_oldest_part(&mut self, recording: &Recording, lane_len: u64) -> io::Result<()> {
        let Some(first) = self
            .pieces
            .front_mut()
            .filter(|first| first.base > recording.first_block)
        else {
            return Ok(());
        };
        first.needs_keyframe = true;
        self.offset = first.base;
        self.kept_from = first.first_clock()?;
        let names = Piece::of(
            File::open(&recording.path)?,
            0,
            recording.first_block..lane_len,
        );
        let until = self.kept_from.map(|pair| pair.nanos);
        self.push_prelude(Piece {
            is_cut: true,
            until,
            ..names
        });
        Ok(())
    }

    fn begin_with_summary(&mut self, summary: &PartFile) -> io::Result<()> {
        self.offset = summary.offset;
        let Some(file) = self.open_unless_vanished(summary)? else {
            return Ok(());
        };
        let mut piece = Piece {
            needs_keyframe: true,
            ..Piece::of(file, 0, 0..summary.len)
        };
        self.kept_from = piece.first_clock()?;
        self.damaged += u64::from(summary.len == 0);
        self.end = Some(summary.offset);
        self.push_prelude(piece);
        Ok(())
    }

    fn open_unless_vanished(&mut self, part: &PartFile) -> io::Result<Option<File>> {
        match File::open(&part.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.vanished += 1;
                self.end = None;
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    fn open_parts(&mut self) -> io::Result<()> {
        while self.pieces.len() < MAX_OPEN_FILES
            && let Some(part) = self.later_parts.pop_front()
        {
            if let Some(file) = self.open_unless_vanished(&part)? {
                self.push(Piece::of(
                    file,
                    part.offset,
                    part.offset..part.offset + part.len,
                ));
            }
        }
        Ok(())
    }

    fn push(&mut self, mut piece: Piece) {
        self.damaged += u64::from(
            self.end
                .replace(piece.end)
                .is_some_and(|end| end < piece.base),
        );
        piece.committed = self
            .later_parts
            .front()
            .map_or(u64::MAX, |next| next.offset)
            .min(self.committed);
        piece.is_cut = self.is_cut && self.later_parts.is_empty();
        if let Some(offset) = self.resumed_at {
            piece.offset = offset.max(piece.offset);
            piece.end = piece.committed.min(piece.end);
        }
        self.pieces.push_back(piece);
    }

    fn push_prelude(&mut self, piece: Piece) {
        if self.resumed_at.is_none_or(|offset| offset < self.offset) {
            self.pieces.push_front(Piece {
                is_prelude: true,
                ..piece
            });
        }
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Steps over the next block, whose payload [`Self::read_payload`] can then give.
    pub fn next_header(&mut self) -> io::Result<Option<BlockHeader>> {
        while let Some(piece) = self.pieces.front_mut() {
            let header = piece.next_header(&mut self.damaged)?;
            self.offset = if piece.is_prelude {
                self.offset
            } else {
                piece.offset
            };
            match header
                .filter(|header| piece.until.is_none_or(|until| header.clock.nanos <= until))
            {
                Some(header) if header.is_keyframe && !piece.needs_keyframe => {}
                Some(header) => return Ok(Some(header)),
                None => {
                    self.pieces.pop_front();
                    self.open_parts()?;
                }
            }
        }
        Ok(None)
    }

    pub fn read_payload(&self, header: &BlockHeader, payload: &mut Vec<u8>) -> io::Result<()> {
        let piece = self.pieces.front().ok_or(io::ErrorKind::UnexpectedEof)?;
        payload.resize(header.payload_len as usize, 0);
        piece.file.read_exact_at(
            payload,
            piece.offset - piece.base - u64::from(header.payload_len),
        )
    }
}

impl Piece {
    fn of(file: File, base: u64, blocks: Range<u64>) -> Self {
        let Range { start: offset, end } = blocks;
        Self {
            file,
            base,
            offset,
            end,
            committed: end,
            is_cut: false,
            until: None,
            needs_keyframe: false,
            is_prelude: false,
        }
    }

    fn first_clock(&mut self) -> io::Result<Option<ClockPair>> {
        let unread = std::mem::replace(&mut self.offset, self.base);
        let header = self.find_header()?;
        self.offset = unread;
        Ok(header.map(|header| header.clock))
    }

    fn next_header(&mut self, damaged: &mut u64) -> io::Result<Option<BlockHeader>> {
        let expected = self.offset;
        let header = self.find_header()?;
        let end = self.offset
            + header.map_or(0, |header| {
                BlockHeader::LEN as u64 + u64::from(header.payload_len)
            });
        let header = header.filter(|_| end <= self.end);
        let skipped =
            header.is_none() && !self.is_cut || header.is_some() && self.offset > expected;
        *damaged += u64::from(skipped && expected < self.committed.min(self.end));
        self.offset = if header.is_some() { end } else { self.end };
        Ok(header)
    }

    fn find_header(&mut self) -> io::Result<Option<BlockHeader>> {
        let mut window = vec![0; BlockHeader::LEN];
        loop {
            window.truncate(
                self.end
                    .saturating_sub(self.offset)
                    .try_into()
                    .unwrap_or(usize::MAX),
            );
            if window.len() < BlockHeader::LEN {
                return Ok(None);
            }
            match self
                .file
                .read_exact_at(&mut window, self.offset - self.base)
            {
                // A salvage has trimmed the file since it was opened.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
                other => other?,
            }
            let mut starts = memchr::memmem::find_iter(&window, &block::MAGIC);
            if let Some((start, header)) =
                starts.find_map(|at| Some((at, BlockHeader::decode(window[at..].first_chunk()?)?)))
            {
                self.offset += start as u64;
                return Ok(Some(header));
            }
            self.offset += (window.len() - BlockHeader::LEN + 1) as u64;
            window.resize(64 << 10, 0);
        }
    }
}
