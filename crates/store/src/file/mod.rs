//! The file that holds a trace's tables: chunks of compressed rows, then an index, then the extent
//! of that index. Every read is checked against a checksum, so damage is found and never misread.
//! Only the binary that wrote a file reads it, so its layout is no promise.

mod blocks;
mod index;
mod parts;
mod writer;

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use lanescope_model::{Batch, SiteCache, SiteRef, Sites, TableSet};
use lanescope_spill::ScratchFile;
use serde::de::DeserializeOwned;

pub use self::index::Block;
use self::index::{BlockEntry, Chunk, Extent, Index};
pub use self::parts::PartSet;
use self::parts::{PartId, Visitor};
pub use self::writer::Writer;
use crate::codec::{StoredRow, Unpacker};
use crate::filter::{Bounds, Filter, Key};
use crate::parents::{self, Encloser};

/// How many tables of sites stay decoded. It is more than the threads that read at once.
const RECENT_SITE_TABLES: usize = 16;

pub struct TableFile {
    storage: ScratchFile,
    pub index: Arc<Index>,
    /// The most recently used table comes last.
    recent_sites: Mutex<VecDeque<(Extent, Sites)>>,
}

/// A block that a filter has picked, with those of its parts that may hold a wanted row.
pub struct Pick {
    pub block: Block,
    pub parts: PartSet,
}

fn read_checked(storage: &ScratchFile, extent: Extent) -> io::Result<Vec<u8>> {
    let bytes = storage.read(extent.offset, extent.len)?;
    if crc32fast::hash(&bytes) != extent.crc {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "a checksum does not match",
        ));
    }
    Ok(bytes)
}

fn read_value<T: DeserializeOwned>(storage: &ScratchFile, extent: Extent) -> io::Result<T> {
    Unpacker(&read_checked(storage, extent)?).value()
}

impl TableFile {
    fn new(storage: ScratchFile, index: Index) -> Self {
        Self {
            storage,
            index: Arc::new(index),
            recent_sites: Mutex::default(),
        }
    }

    pub fn open(storage: ScratchFile) -> io::Result<Self> {
        let trailer_offset = storage.size_bytes().saturating_sub(Extent::BYTES as u64);
        let trailer = storage.read(trailer_offset, Extent::BYTES as u64)?;
        let index = read_value(
            &storage,
            postcard::from_bytes(&trailer).map_err(io::Error::other)?,
        )?;
        Ok(Self::new(storage, index))
    }

    pub fn has_same_blocks(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|file| &file.index.blocks);
        own.len() == others.len()
            && own
                .iter()
                .zip(others)
                .all(|(own, other)| own.has_rows_of(other))
    }

    fn sites(&self, extent: Extent) -> io::Result<Sites> {
        let lock = || {
            self.recent_sites
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        let mut recent = lock();
        let known = recent.iter().rposition(|(known, _)| *known == extent);
        let sites = match known.and_then(|position| recent.remove(position)) {
            Some((_, sites)) => sites,
            None => {
                drop(recent);
                let sites = read_value(&self.storage, extent)?;
                recent = lock();
                sites
            }
        };
        if recent.len() >= RECENT_SITE_TABLES {
            recent.pop_front();
        }
        recent.push_back((extent, sites.clone()));
        Ok(sites)
    }

    fn enclosers(&self, block: &BlockEntry) -> io::Result<Vec<Encloser>> {
        block
            .enclosers
            .map_or(Ok(Vec::new()), |extent| read_value(&self.storage, extent))
    }

    pub fn pick(&self, filter: &Filter) -> io::Result<Vec<Pick>> {
        let blocks = &self.index.blocks;
        let first = blocks.partition_point(|block| block.process.0 < *filter.processes.start());
        let end = blocks.partition_point(|block| block.process.0 <= *filter.processes.end());
        let wanted = PartSet::of_tables(filter.tables);
        let mut name_verdicts = SiteCache::default();
        let mut picks = Vec::new();
        for (number, block) in blocks.iter().enumerate().take(end).skip(first) {
            let mut parts = Vec::new();
            for chunk in block
                .chunks
                .iter()
                .filter(|chunk| wanted.contains(chunk.part))
            {
                if filter
                    .ranges()
                    .all(|(key, range)| block.bounds(chunk, key).meets(range))
                    && self.may_have_parent(block, chunk, filter.range(Key::Parent))?
                    && self.may_have_name(block, chunk, filter, &mut name_verdicts)?
                {
                    parts.push(chunk.part);
                }
            }
            // A process without rows has one empty block, which a pass over everything must see.
            let parts = PartSet::from_iter(parts);
            if !parts.is_empty() || block.chunks.is_empty() && filter.tables == TableSet::ALL {
                picks.push(Pick {
                    block: Block {
                        index: self.index.clone(),
                        number,
                    },
                    parts,
                });
            }
        }
        Ok(picks)
    }

    /// The bounds of a block's parents reach to the outermost call, so this looks at them one by
    /// one.
    fn may_have_parent(
        &self,
        block: &BlockEntry,
        chunk: &Chunk,
        wanted: Option<Bounds>,
    ) -> io::Result<bool> {
        let Some(wanted) = wanted.filter(|wanted| !block.bounds(chunk, Key::Id).meets(*wanted))
        else {
            return Ok(true);
        };
        let is_wanted =
            |span: &Encloser| Bounds::of(Some(span.id.get().cast_signed())).meets(wanted);
        Ok(self.enclosers(block)?.iter().any(is_wanted))
    }

    fn may_have_name(
        &self,
        block: &BlockEntry,
        chunk: &Chunk,
        filter: &Filter,
        verdicts: &mut SiteCache<bool>,
    ) -> io::Result<bool> {
        let Some((test, extent)) = filter.name_test.as_ref().zip(chunk.names) else {
            return Ok(true);
        };
        let sites = self.sites(block.sites)?;
        let names: Vec<SiteRef> = read_value(&self.storage, extent)?;
        Ok(names
            .into_iter()
            .any(|name| verdicts.get(&sites, name, |site| test(&site.name))))
    }

    pub fn read(&self, number: usize, parts: PartSet, wants_parents: bool) -> io::Result<Batch> {
        let block = &self.index.blocks[number];
        let mut batch = Batch::of_process(block.process, self.sites(block.sites)?);
        batch.first_span_id = block.first_span_id;
        parts::visit(
            &mut batch,
            &mut ChunkReader {
                storage: &self.storage,
                block,
                parts,
            },
        )?;
        if wants_parents && !batch.spans.is_empty() {
            batch.parents =
                parents::of_block(&batch.spans, block.first_span_id, &self.enclosers(block)?);
        }
        Ok(batch)
    }
}

struct ChunkReader<'a> {
    storage: &'a ScratchFile,
    block: &'a BlockEntry,
    parts: PartSet,
}

impl Visitor for ChunkReader<'_> {
    fn visit<R: StoredRow>(&mut self, part: PartId, rows: &mut Vec<R>) -> io::Result<()> {
        let asked_as = if part == parts::ARGUMENTS {
            parts::SPANS
        } else {
            part
        };
        if let Some(chunk) = self
            .block
            .chunk(part)
            .filter(|_| self.parts.contains(asked_as))
        {
            *rows = R::unpack(
                &mut Unpacker(&read_checked(self.storage, chunk.extent)?),
                chunk.rows,
            )?;
        }
        Ok(())
    }
}
