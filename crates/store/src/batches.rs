//! Gives out a trace's rows batch by batch, from the file of tables or straight from a run.

use std::ops::Range;

use lanescope_ingest::run::Decoder;
use lanescope_model::{Batch, Loss, Pause, ProcessId, Sites, SpanId, TableSet};

use crate::parallel::InOrder;
use crate::{Filter, Result, Trace};

/// Like an iterator, but each batch is only lent.
///
/// A process's batches come together. A thread's calls come in the order in which they end, and a
/// call starts strictly later than its caller unless it is `misnested`.
pub struct Batches {
    trace: Trace,
    header: Option<Batch>,
    reader: Reader,
    /// The positions of the processes that `reader` has yet to begin.
    processes_left: Range<usize>,
    batch: Batch,
    has_dropped_time_as_pause: bool,
    last_process: Option<ProcessId>,
}

enum Reader {
    Idle,
    Run {
        decoder: Box<Decoder>,
        next_span_id: u64,
    },
    Blocks(InOrder<Result<Batch>>),
}

impl Batches {
    pub(crate) fn whole(trace: &Trace, header: Option<Batch>, processes: Range<usize>) -> Self {
        Self {
            trace: trace.clone(),
            header,
            reader: Reader::Idle,
            processes_left: processes,
            batch: Batch::default(),
            has_dropped_time_as_pause: false,
            last_process: None,
        }
    }

    pub(crate) fn of_blocks(trace: &Trace, blocks: InOrder<Result<Batch>>) -> Self {
        Self {
            reader: Reader::Blocks(blocks),
            ..Self::whole(trace, Some(trace.header_batch()), 0..0)
        }
    }

    /// Adds a pause for the time whose events a flight recorder has dropped. A profile needs that,
    /// or it would count this time as the own time of the spans that were open.
    pub fn with_dropped_time_as_pause(self) -> Self {
        Self {
            has_dropped_time_as_pause: true,
            ..self
        }
    }

    pub fn advance(&mut self) -> Result<Option<&mut Batch>> {
        if let Some(header) = self.header.take() {
            self.batch = header;
            return Ok(Some(&mut self.batch));
        }
        while !self.read_batch()? {
            if !self.begin_next_process()? {
                return Ok(None);
            }
        }
        let process = self.trace.process(self.batch.process);
        let is_first_of_process = self.last_process.replace(process.id) != Some(process.id);
        if is_first_of_process && self.has_dropped_time_as_pause && process.kept_from_ns.is_some() {
            self.batch.pauses.push(Pause {
                start_ns: process.start_ns,
                end_ns: process.recorded_from_ns(),
            });
        }
        Ok(Some(&mut self.batch))
    }

    /// Returns the batch that [`Self::advance`] last gave.
    pub fn current(&self) -> &Batch {
        &self.batch
    }

    /// Returns false once the reader has no more.
    fn read_batch(&mut self) -> Result<bool> {
        self.batch.clear_rows();
        match &mut self.reader {
            Reader::Idle => Ok(false),
            Reader::Run {
                decoder,
                next_span_id,
            } => {
                let is_filled = decoder.fill(&mut self.batch)?;
                self.batch.first_span_id = *next_span_id;
                *next_span_id += self.batch.spans.len() as u64;
                self.trace
                    .add_loss_reasons(Loss::reasons_worth_a_warning(&self.batch.losses));
                Ok(is_filled)
            }
            Reader::Blocks(blocks) => Ok(blocks
                .next()
                .transpose()?
                .map(|batch| self.batch = batch)
                .is_some()),
        }
    }

    /// Returns false if no process is left.
    fn begin_next_process(&mut self) -> Result<bool> {
        self.reader = Reader::Idle;
        let left = self
            .trace
            .processes()
            .get(self.processes_left.clone())
            .unwrap_or_default();
        let Some((first, last)) = left.first().zip(left.last()) else {
            return Ok(false);
        };
        if let Some(run) = self.trace.run_to_decode() {
            self.processes_left.start += 1;
            self.batch = Batch::of_process(first.id, Sites::default());
            self.reader = Reader::Run {
                decoder: Box::new(run.decoder(first, self.trace.progress().clone())?),
                next_span_id: SpanId::first_of(first.id).get(),
            };
        } else {
            let filter = Filter::new(TableSet::ALL).processes(first.id.0..=last.id.0);
            self.processes_left = 0..0;
            self.reader = Reader::Blocks(self.trace.decode(&filter, |batch| batch)?);
        }
        Ok(true)
    }
}
