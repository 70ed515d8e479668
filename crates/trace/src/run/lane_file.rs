//! Walks the blocks of a lane file, and finds the next sound one after damage.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use lanescope_wire::block::{self, BlockHeader};

use super::catalog::Image;

pub struct Blocks {
    file: File,
    /// Where the next header should be.
    offset: u64,
    /// The length when the run was opened, so that every scan of a live run sees the same.
    len: u64,
    /// Bytes after this may be half a block, which the writer never vouched for.
    committed: u64,
    /// The end of a cut file is reported as that, and not again as damage.
    is_cut: bool,
    /// Stretches that were no block.
    pub damaged: u64,
}

impl Blocks {
    pub fn open(image: &Image) -> io::Result<Self> {
        Ok(Self {
            file: File::open(&image.path)?,
            offset: image.first_block,
            len: image.file_len,
            committed: image.status.map_or(image.file_len, |status| status.length),
            is_cut: image.missing_bytes() > 0,
            damaged: 0,
        })
    }

    /// From `offset`, where an earlier walk ended, and only as far as the writer has vouched for.
    pub fn resume(image: &Image, offset: u64) -> io::Result<Self> {
        let blocks = Self::open(image)?;
        Ok(Self { offset: offset.max(blocks.offset), len: blocks.committed.min(blocks.len), ..blocks })
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Steps over the next block, whose payload [`Self::read_payload`] can then give.
    pub fn next_header(&mut self) -> io::Result<Option<BlockHeader>> {
        let expected = self.offset;
        let header = self.find_header()?;
        let end =
            self.offset + header.map_or(0, |header| BlockHeader::LEN as u64 + u64::from(header.payload_len));
        let header = header.filter(|_| end <= self.len);
        let skipped = header.is_none() && !self.is_cut || header.is_some() && self.offset > expected;
        self.damaged += u64::from(skipped && expected < self.committed);
        self.offset = if header.is_some() { end } else { self.len };
        Ok(header)
    }

    pub fn read_payload(&self, header: &BlockHeader, payload: &mut Vec<u8>) -> io::Result<()> {
        payload.resize(header.payload_len as usize, 0);
        self.file.read_exact_at(payload, self.offset - u64::from(header.payload_len))
    }

    fn find_header(&mut self) -> io::Result<Option<BlockHeader>> {
        let mut window = vec![0; BlockHeader::LEN];
        loop {
            window.truncate(self.len.saturating_sub(self.offset).try_into().unwrap_or(usize::MAX));
            if window.len() < BlockHeader::LEN {
                return Ok(None);
            }
            match self.file.read_exact_at(&mut window, self.offset) {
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
