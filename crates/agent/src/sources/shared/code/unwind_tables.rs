//! A module's `.eh_frame` and its index, in memory of the agent's own. The loader's copy may be
//! unmapped at any moment, even while a signal handler reads it.

use std::fs::File;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use framehop::ExplicitModuleSectionInfo;
use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use crate::arch::frames;
use crate::hook::objects::Object;

/// Larger tables are mapped from their file, which costs no memory.
const MAX_COPIED_BYTES: usize = 256 << 10;

pub type Unwinder = frames::Unwinder<Section>;

/// The bytes of a section. They run on to the end of its segment, since the loader does not know
/// where a section ends.
#[derive(Clone)]
pub struct Section {
    segment: Arc<dyn Deref<Target = [u8]> + Send + Sync>,
    start: usize,
    /// The section's address in the file, before the load bias.
    address: u64,
}

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.segment[self.start..]
    }
}

#[derive(Clone)]
pub struct UnwindTables {
    index: Section,
    frames: Section,
}

/// Copies or maps the tables of an object whose file is at `path`.
pub fn of(object: &Object, path: &Path) -> Option<UnwindTables> {
    let index_at = object.unwind_index()?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(index_at as u64);
    let index = EhFrameHdr::new(object.rest_of_segment(index_at)?.0, LittleEndian)
        .parse(&bases, 8)
        .ok()?;
    let frames_at = index.eh_frame_ptr().direct().ok()? as usize;
    let first = index_at.min(frames_at);
    let (bytes, file_offset) = object.rest_of_segment(first)?;
    let segment: Arc<dyn Deref<Target = [u8]> + Send + Sync> = match map(path, file_offset, bytes) {
        Some(mapped) => Arc::new(mapped),
        None => Arc::new(bytes.to_vec()),
    };
    let section = |at: usize| {
        let address = at.wrapping_sub(object.bias()) as u64;
        (at - first < bytes.len()).then(|| Section {
            segment: segment.clone(),
            start: at - first,
            address,
        })
    };
    Some(UnwindTables {
        index: section(index_at)?,
        frames: section(frames_at)?,
    })
}

/// Maps large tables from their file. It returns `None` for small ones, and if the file no longer
/// holds what was loaded.
fn map(path: &Path, offset: u64, loaded: &[u8]) -> Option<memmap2::Mmap> {
    let file = File::open(Some(path).filter(|_| loaded.len() > MAX_COPIED_BYTES)?).ok()?;
    file.metadata()
        .ok()
        .filter(|file| file.len() >= offset + loaded.len() as u64)?;
    // SAFETY: like the loader, this trusts that nobody cuts a binary short while it is in use.
    let mapped = unsafe {
        memmap2::MmapOptions::new()
            .offset(offset)
            .len(loaded.len())
            .map(&file)
    }
    .ok()?;
    (mapped[..4096] == loaded[..4096]).then_some(mapped)
}

impl UnwindTables {
    pub fn for_unwinder(&self, code: &Range<usize>, bias: usize) -> framehop::Module<Section> {
        let extent =
            |section: &Section| Some(section.address..section.address + section.len() as u64);
        let sections = ExplicitModuleSectionInfo {
            base_svma: 0,
            text_svma: None,
            text: None,
            stubs_svma: None,
            stub_helper_svma: None,
            got_svma: None,
            unwind_info: None,
            eh_frame_svma: extent(&self.frames),
            eh_frame: Some(self.frames.clone()),
            eh_frame_hdr_svma: extent(&self.index),
            eh_frame_hdr: Some(self.index.clone()),
            debug_frame: None,
            text_segment_svma: None,
            text_segment: None,
        };
        framehop::Module::new(
            String::new(),
            code.start as u64..code.end as u64,
            bias as u64,
            sections,
        )
    }

    /// Returns where the function that holds `address` begins. Both addresses are before the load
    /// bias.
    pub fn function_start(&self, address: u64) -> Option<u64> {
        let Self { index, frames } = self;
        lanescope_symbols::function_start((index.address, index), (frames.address, frames), address)
    }
}
