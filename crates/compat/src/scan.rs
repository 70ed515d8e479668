//! Reads from the store only the tables that a file needs, one process at a time.

use std::ops::RangeInclusive;

use anyhow::Result;
use lanescope_export::check_cancelled;
use lanescope_model::{Batch, Loss, Process, TableSet};
use lanescope_store::{Filter, Trace};

fn filter(process: &Process, tables: TableSet) -> Filter {
    Filter::new(tables).processes(process.id.0..=process.id.0)
}

/// Visits, in order, the process's rows of `tables` that touch `window`.
pub fn each(
    trace: &Trace,
    process: &Process,
    tables: TableSet,
    window: &RangeInclusive<i64>,
    mut visit: impl FnMut(&Batch) -> Result<()>,
) -> Result<()> {
    let filter = filter(process, tables).touching(window.clone());
    for batch in trace.map_blocks(&filter, |batch| batch)? {
        check_cancelled()?;
        let mut batch = batch?;
        batch.keep_within(window);
        visit(&batch)?;
    }
    Ok(())
}

/// Whether some batch of the process's `tables` passes the test. It stops at the first that does.
pub fn any(
    trace: &Trace,
    process: &Process,
    tables: TableSet,
    test: impl Fn(&Batch) -> bool,
) -> Result<bool> {
    let filter = filter(process, tables);
    for block in trace.blocks(&filter)? {
        if test(&trace.read(&block, &filter)?) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives all losses of the trace, in the order in which `report` has them.
pub fn losses(trace: &Trace) -> Result<Vec<Loss>> {
    let mut losses = Vec::new();
    let mut batches = trace.scan(&Filter::new(TableSet::of(&["losses"])))?;
    while let Some(batch) = batches.advance()? {
        losses.append(&mut batch.losses);
    }
    losses.sort();
    Ok(losses)
}
