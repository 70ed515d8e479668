//! Keeps the finished rows by process, and gives them out in batches.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use crate::run::{Error, Result};
use crate::{Scan, Source};
use lanescope_model::{
    Batch, Counter, Detail, DeviceOp, FileOp, Launch, Message, Parameter, ParameterValue, Pause,
    Process, Progress, Rewind, SiteRef, Sites, Span, Wait,
};
use lanescope_spill::{BLOCK_ROWS, Block, Spool};
use rustc_hash::FxHashMap;

use super::names::{Name, Names};
use super::rows::{DIRECTIONS, Event, Nesting, Row, Setting, What};
use super::{Membership, Owner};

pub struct Writer {
    spool: Spool,
    /// By process.
    blocks: Vec<Vec<Block>>,
    process: u32,
    pending: Vec<Row>,
}

impl Writer {
    pub fn new(processes: usize) -> Self {
        Self {
            spool: Spool::default(),
            blocks: vec![Vec::new(); processes],
            process: 0,
            pending: Vec::new(),
        }
    }

    pub fn push(&mut self, process: u32, row: Row) -> io::Result<()> {
        if process != self.process || self.pending.len() == BLOCK_ROWS {
            self.flush()?;
        }
        self.process = process;
        self.pending.push(row);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.pending.is_empty() {
            self.blocks[self.process as usize].push(self.spool.write(&self.pending)?);
            self.pending.clear();
        }
        Ok(())
    }

    pub fn finish(
        mut self,
        names: Names,
        arguments: Spool,
        owners: Vec<Owner>,
        size_bytes: u64,
    ) -> io::Result<Imported> {
        self.flush()?;
        let input_per_block = size_bytes
            / self
                .blocks
                .iter()
                .map(|blocks| blocks.len() as u64)
                .sum::<u64>()
                .max(1);
        Ok(Imported(Arc::new(Tables {
            spool: self.spool,
            blocks: self.blocks,
            names,
            arguments,
            owners,
            input_per_block,
        })))
    }
}

struct Tables {
    spool: Spool,
    blocks: Vec<Vec<Block>>,
    names: Names,
    arguments: Spool,
    owners: Vec<Owner>,
    input_per_block: u64,
}

pub struct Imported(Arc<Tables>);

impl Source for Imported {
    fn scan(&self, process: &Process, progress: Progress) -> Result<Box<dyn Scan>> {
        Ok(Box::new(Reader {
            tables: self.0.clone(),
            process: process.id.0 as usize,
            next_block: 0,
            sites: FxHashMap::default(),
            progress,
        }))
    }
}

struct Reader {
    tables: Arc<Tables>,
    process: usize,
    next_block: usize,
    sites: FxHashMap<Name, SiteRef>,
    progress: Progress,
}

impl Scan for Reader {
    fn fill(&mut self, batch: &mut Batch) -> Result<bool> {
        // Slots are reused, so that a trace of many names is not held twice.
        const MAX_SITES: usize = 1 << 16;
        let block = self.tables.blocks[self.process]
            .get(self.next_block)
            .copied();
        if block.is_none() && self.next_block > 0 {
            return Ok(false);
        }
        if self.sites.len() > MAX_SITES {
            self.sites
                .drain()
                .for_each(|(_, slot)| batch.sites.release(slot));
        }
        if self.next_block == 0 {
            let owner = &self.tables.owners[self.process];
            batch.threads.clone_from(&owner.threads);
            batch.devices.clone_from(&owner.devices);
            batch
                .communicators
                .extend(owner.membership.iter().flat_map(Membership::rows));
        }
        let rows = block.map_or(Ok(Vec::new()), |block| self.tables.spool.read(block));
        rows.and_then(|rows| rows.into_iter().try_for_each(|row| self.add(row, batch)))
            .and_then(|()| self.tables.names.check())
            .map_err(|cause| Error::Unreadable {
                path: std::env::temp_dir(),
                cause,
            })?;
        self.next_block += 1;
        self.progress.advance(self.tables.input_per_block);
        Ok(true)
    }
}

impl Reader {
    fn site(&mut self, name: Option<Name>, sites: &mut Sites) -> SiteRef {
        let Some(name) = name else {
            return SiteRef::UNKNOWN;
        };
        *self
            .sites
            .entry(name)
            .or_insert_with(|| sites.add(self.tables.names.site(name)))
    }

    fn text<T: for<'a> From<&'a str>>(&self, name: Name) -> T {
        T::from(&self.tables.names.text(name))
    }

    fn add(
        &mut self,
        Row {
            tid,
            event,
            nesting,
        }: Row,
        batch: &mut Batch,
    ) -> io::Result<()> {
        let base_ns = self.tables.owners[self.process].base_ns;
        let (
            Event { name, what, .. },
            Nesting {
                self_ns,
                depth,
                recursive,
                misnested,
            },
        ) = (event, nesting);
        let (start_ns, end_ns) = (event.start_ns + base_ns, event.end_ns + base_ns);
        match what {
            What::Span(span) => batch.spans.push(Span {
                tid,
                kind: span.kind,
                site: self.site(Some(name), &mut batch.sites),
                location: self.site(span.location, &mut batch.sites),
                start_ns,
                end_ns,
                self_ns,
                depth,
                detail: span.correlation.map_or(Detail::None, Detail::Correlation),
                arguments: match span.arguments {
                    Some(block) => {
                        batch.arguments.push(self.tables.arguments.read(block)?);
                        NonZeroU32::new(batch.arguments.len() as u32)
                    }
                    None => None,
                },
                unfinished: span.unfinished,
                recursive,
                detached: span.detached,
                misnested,
            }),
            What::Op(op) => batch.device_ops.push(DeviceOp {
                device: self.text(op.device),
                stream: op.stream,
                kind: op.kind,
                site: self.site(Some(name), &mut batch.sites),
                location: self.site(op.location, &mut batch.sites),
                start_ns,
                end_ns,
                bytes: op.bytes,
                direction: op.direction.map(|index| DIRECTIONS[usize::from(index)]),
                shape: op.shape,
                correlation: op.correlation,
                launch: op.launch.map(|(tid, time_ns)| Launch {
                    tid,
                    time_ns: time_ns + base_ns,
                    has_span: true,
                }),
                graph_node: None,
                queued: None,
            }),
            What::Counter {
                device,
                value,
                unit,
            } => batch.counters.push(Counter {
                device: device.map(|device| self.text(device)),
                name: self.text(name),
                time_ns: start_ns,
                value,
                unit: unit.map(|unit| self.text(unit)),
                sampled: None,
            }),
            What::Parameter(setting) => batch.parameters.push(Parameter {
                tid,
                time_ns: start_ns,
                name: self.text(name),
                value: match setting {
                    Setting::Number(number) => ParameterValue::Number(number),
                    Setting::Text(text) => ParameterValue::Text(self.text(text)),
                },
            }),
            What::Message(message) => batch.messages.push(Message {
                tid,
                operation: message.operation,
                communicator: self.text(name),
                peer: message.peer,
                tag: message.tag,
                sent_bytes: message.sent_bytes,
                received_bytes: message.received_bytes,
                start_ns,
                end_ns,
                wait: message.wait.map(|(tid, time_ns)| Wait {
                    tid,
                    start_ns: time_ns + base_ns,
                }),
                cancelled: message.cancelled,
            }),
            What::FileOp {
                request,
                descriptor,
                result,
            } => batch.file_ops.push(FileOp {
                tid,
                request,
                path: self.text(name),
                descriptor,
                start_ns,
                end_ns,
                result,
            }),
            What::Pause => batch.pauses.push(Pause { start_ns, end_ns }),
            What::Rewind => batch.rewinds.push(Rewind {
                tid,
                start_ns,
                end_ns,
            }),
            What::Link { .. } => {}
        }
        Ok(())
    }
}
