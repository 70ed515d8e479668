//! Small questions that the stand-ins ask of the store before they write a file.

use anyhow::Result;
use lanescope_model::{Batch, Loss, Process, TableSet};
use lanescope_store::{Filter, Trace};

/// Whether some batch of the process's `tables` passes the test. It stops at the first that does.
pub fn any(
    trace: &Trace,
    process: &Process,
    tables: TableSet,
    test: impl Fn(&Batch) -> bool,
) -> Result<bool> {
    let filter = Filter::new(tables).processes(process.id.0..=process.id.0);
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
