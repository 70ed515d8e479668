//! How the exports read a trace.

use std::ops::RangeInclusive;

use anyhow::Result;
use lanescope_model::{Batch, ProcessId, TableSet};
use lanescope_store::{Batches, Filter, Trace};

use crate::{WHOLE, check_cancelled};

/// One pass over the events that touch a window, and over all rows that have no time, such as
/// threads, devices and losses.
///
/// It reads only the blocks that the store's index points to. A pass over all tables and all time
/// does not wait for that index: where there is none yet, it decodes the run itself.
#[must_use]
pub struct Pass<'a> {
    trace: &'a Trace,
    window: &'a RangeInclusive<i64>,
    process: Option<ProcessId>,
    tables: Option<TableSet>,
    has_dropped_time_as_pause: bool,
}

impl<'a> Pass<'a> {
    /// A pass over all processes. Its first batch holds the processes, the clocks and the known
    /// losses.
    pub fn over_trace(trace: &'a Trace, window: &'a RangeInclusive<i64>) -> Self {
        Self {
            trace,
            window,
            process: None,
            tables: None,
            has_dropped_time_as_pause: false,
        }
    }

    pub fn over_process(
        trace: &'a Trace,
        process: ProcessId,
        window: &'a RangeInclusive<i64>,
    ) -> Self {
        Self {
            process: Some(process),
            ..Self::over_trace(trace, window)
        }
    }

    /// Reads only these tables, and always from the store's columns. That suits a writer that makes
    /// several passes, even if it names every table.
    pub fn needing(self, tables: TableSet) -> Self {
        Self {
            tables: Some(tables),
            ..self
        }
    }

    /// See [`Batches::with_dropped_time_as_pause`].
    pub fn with_dropped_time_as_pause(self) -> Self {
        Self {
            has_dropped_time_as_pause: true,
            ..self
        }
    }

    /// Visits each batch. It fails once the export is cancelled.
    pub fn each_batch(self, mut visit: impl FnMut(&Batch) -> Result<()>) -> Result<()> {
        let mut batches = self.batches()?;
        if self.has_dropped_time_as_pause {
            batches = batches.with_dropped_time_as_pause();
        }
        while let Some(batch) = batches.advance()? {
            check_cancelled()?;
            if *self.window != WHOLE {
                batch.keep_within(self.window);
            }
            visit(batch)?;
        }
        Ok(())
    }

    fn batches(&self) -> Result<Batches> {
        if self.tables.is_none() && *self.window == WHOLE && !self.trace.is_cached() {
            return Ok(self
                .process
                .map_or_else(|| self.trace.batches(), |id| self.trace.batches_of(id)));
        }
        let filter =
            Filter::new(self.tables.unwrap_or(TableSet::ALL)).touching(self.window.clone());
        let Some(ProcessId(id)) = self.process else {
            return Ok(self.trace.scan(&filter)?);
        };
        let mut batches = self.trace.scan(&filter.processes(id..=id))?;
        // The first batch is about the whole trace.
        batches.advance()?;
        Ok(batches)
    }
}
