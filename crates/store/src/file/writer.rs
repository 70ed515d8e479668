//! Writes the file, from a run's decoder or from an importer.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;

use lanescope_ingest::Header;
use lanescope_ingest::run::{Decoder, Run};
use lanescope_model::{Batch, Process, ProcessId, Progress, Sites, SpanId};
use lanescope_spill::ScratchFile;
use serde::Serialize;

use super::TableFile;
use super::blocks::{FullBlock, Gatherer};
use super::index::{BlockEntry, Chunk, Extent, Index, StoredHeader};
use super::parts::{self, PartId, Visitor};
use crate::cache::{self, Entry};
use crate::codec::{Packer, StoredRow};
use crate::filter::KeyBounds;
use crate::parallel::{self, MAX_THREADS, SpareCore};
use crate::parents::Enclosers;
use crate::{Error, Result};

/// The file's bytes so far. Several processes are written at once, so their chunks interleave.
struct Output(Mutex<ScratchFile>);

impl Output {
    fn append(&self, bytes: &[u8]) -> io::Result<Extent> {
        let crc = crc32fast::hash(bytes);
        let offset = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .append(bytes)?;
        Ok(Extent {
            offset,
            len: bytes.len() as u64,
            crc,
        })
    }

    fn append_value(&self, value: &impl Serialize) -> io::Result<Extent> {
        let mut packer = Packer::default();
        packer.value(value)?;
        self.append(&packer.into_bytes())
    }
}

pub struct Writer {
    output: Output,
    processes: BTreeMap<ProcessId, ProcessWriter>,
    /// The rows that [`Self::add`] has taken of one process, and not yet written.
    gathering: Option<(ProcessId, Gatherer)>,
}

impl Writer {
    pub fn new() -> Self {
        Self {
            output: Output(Mutex::new(cache::new_draft())),
            processes: BTreeMap::new(),
            gathering: None,
        }
    }

    /// Takes the rows of a batch. Processes may take turns, but each change of process ends a
    /// block.
    pub fn add(&mut self, batch: &mut Batch) -> io::Result<()> {
        if self
            .gathering
            .as_ref()
            .is_some_and(|(process, _)| *process != batch.process)
        {
            self.end_block()?;
        }
        let (_, gatherer) = self
            .gathering
            .get_or_insert_with(|| (batch.process, Gatherer::default()));
        gatherer
            .add(batch)
            .map_or(Ok(()), |block| self.write(batch.process, block))
    }

    fn end_block(&mut self) -> io::Result<()> {
        self.gathering.take().map_or(Ok(()), |(process, gatherer)| {
            self.write(process, gatherer.finish())
        })
    }

    fn write(&mut self, process: ProcessId, block: FullBlock) -> io::Result<()> {
        let writer = self
            .processes
            .entry(process)
            .or_insert_with(|| ProcessWriter::new(process));
        writer.write(block, &self.output)
    }

    /// Decodes and writes these processes, several at once.
    pub fn add_run(&mut self, run: &Run, processes: &[Process], progress: &Progress) -> Result<()> {
        let write_one = |written: &mut Vec<_>, process: &Process| {
            let mut writer = ProcessWriter::new(process.id);
            writer.write_all(run.decoder(process, progress.clone())?, &self.output)?;
            written.push((process.id, writer));
            Ok::<_, Error>(())
        };
        let written = parallel::share_out(processes, MAX_THREADS, Vec::new, write_one)?;
        self.processes.extend(written.into_iter().flatten());
        Ok(())
    }

    /// Adds the index. The file stays in the cache if it is given an entry there.
    pub fn finish(mut self, header: &Header, entry: Option<&Entry>) -> io::Result<TableFile> {
        self.end_block()?;
        let mut index = Index {
            header: StoredHeader::new(header),
            blocks: Vec::new(),
            loss_reasons: BTreeSet::new(),
        };
        for mut process in self.processes.into_values() {
            process.write_enclosers(&self.output)?;
            index.blocks.append(&mut process.blocks);
            index.loss_reasons.append(&mut process.loss_reasons);
        }
        let trailer =
            postcard::to_stdvec(&self.output.append_value(&index)?).map_err(io::Error::other)?;
        self.output.append(&trailer)?;
        let mut draft = self
            .output
            .0
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(entry) = entry {
            entry.keep_tables(&mut draft);
        }
        // A draft that was not kept loses its name, so that even a kill leaves nothing behind.
        draft.unlink();
        Ok(TableFile::new(draft, index))
    }
}

struct ProcessWriter {
    process: ProcessId,
    next_span_id: u64,
    blocks: Vec<BlockEntry>,
    /// The blocks from this one on wait for their table of sites to be written.
    first_without_sites: usize,
    enclosers: Enclosers,
    loss_reasons: BTreeSet<String>,
}

impl ProcessWriter {
    fn new(process: ProcessId) -> Self {
        Self {
            process,
            next_span_id: SpanId::first_of(process).get(),
            blocks: Vec::new(),
            first_without_sites: 0,
            enclosers: Enclosers::default(),
            loss_reasons: BTreeSet::new(),
        }
    }

    /// Compresses on a second core, as soon as one is spare, while this thread goes on decoding.
    fn write_all(&mut self, mut decoder: Decoder, output: &Output) -> Result<()> {
        let mut batch = Batch::of_process(self.process, Sites::default());
        let mut gatherer = Some(Gatherer::default());
        let mut next_block = || -> Result<Option<FullBlock>> {
            while let Some(open) = &mut gatherer
                && decoder.fill(&mut batch)?
            {
                if let Some(block) = open.add(&mut batch) {
                    return Ok(Some(block));
                }
            }
            Ok(gatherer.take().map(Gatherer::finish))
        };
        let core = loop {
            let Some(block) = next_block()? else {
                return Ok(());
            };
            let is_more_to_come = block.closed_sites.is_none();
            self.write(block, output).map_err(Error::Cache)?;
            if let Some(core) = is_more_to_come.then(SpareCore::take).flatten() {
                break core;
            }
        };
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(2);
            let compressing = scope.spawn(move || {
                let _core = core;
                receiver
                    .into_iter()
                    .try_for_each(|block| self.write(block, output))
            });
            while let Some(block) = next_block()?
                && sender.send(block).is_ok()
            {}
            drop(sender);
            compressing
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .map_err(Error::Cache)
        })
    }

    fn write(
        &mut self,
        FullBlock {
            mut rows,
            closed_sites,
        }: FullBlock,
        output: &Output,
    ) -> io::Result<()> {
        let first_span_id = self.next_span_id;
        self.next_span_id += rows.spans.len() as u64;
        self.enclosers.add_block(&rows.spans, first_span_id);
        self.loss_reasons
            .extend(lanescope_model::Loss::reasons_worth_a_warning(&rows.losses));
        let mut chunk_writer = ChunkWriter {
            output,
            chunks: Vec::new(),
        };
        parts::visit(&mut rows, &mut chunk_writer)?;
        self.blocks.push(BlockEntry {
            process: self.process,
            first_span_id,
            sites: Extent::default(),
            chunks: chunk_writer.chunks,
            enclosers: None,
            largest_parent: self.next_span_id.cast_signed() - 1,
        });
        if let Some(sites) = closed_sites {
            let extent = output.append_value(&sites)?;
            self.blocks[self.first_without_sites..]
                .iter_mut()
                .for_each(|block| block.sites = extent);
            self.first_without_sites = self.blocks.len();
        }
        Ok(())
    }

    fn write_enclosers(&mut self, output: &Output) -> io::Result<()> {
        for (block, enclosers) in self.blocks.iter_mut().zip(&self.enclosers.by_block) {
            if let Some(last) = enclosers.last() {
                block.largest_parent = last.id.get().cast_signed();
                block.enclosers = Some(output.append_value(enclosers)?);
            }
        }
        Ok(())
    }
}

struct ChunkWriter<'a> {
    output: &'a Output,
    chunks: Vec<Chunk>,
}

impl Visitor for ChunkWriter<'_> {
    fn visit<R: StoredRow>(&mut self, part: PartId, rows: &mut Vec<R>) -> io::Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let bounds = rows
            .iter()
            .map(R::keys)
            .fold(KeyBounds::EMPTY, KeyBounds::union);
        let mut packer = Packer::default();
        R::pack(rows, &mut packer)?;
        let mut names = std::mem::take(&mut packer.names);
        names.sort_unstable_by_key(|site| site.index());
        names.dedup();
        self.chunks.push(Chunk {
            part,
            rows: rows.len(),
            bounds,
            extent: self.output.append(&packer.into_bytes())?,
            names: (!names.is_empty())
                .then(|| self.output.append_value(&names))
                .transpose()?,
        });
        Ok(())
    }
}
