//! One pass over a trace, several processes at once, for any number of analyses.

use lanescope_model::{Batch, Process};
use lanescope_store::Trace;

use crate::Result;

/// Each worker holds a decoder and a fold, so their number bounds the memory.
const MAX_WORKERS: usize = 8;

pub trait Fold: Send {
    /// What is kept only while one process is read.
    type InProcess: Default;

    fn add(&mut self, state: &mut Self::InProcess, batch: &mut Batch) -> Result<()>;
    fn end_process(&mut self, state: Self::InProcess, process: &Process) -> Result<()>;
    fn merge(&mut self, other: Self);
}

impl Fold for () {
    type InProcess = ();

    fn add(&mut self, (): &mut (), _: &mut Batch) -> Result<()> {
        Ok(())
    }

    fn end_process(&mut self, (): (), _: &Process) -> Result<()> {
        Ok(())
    }

    fn merge(&mut self, (): ()) {}
}

/// Runs two folds in one pass. The second sees what the first leaves of each batch.
impl<A: Fold, B: Fold> Fold for (A, B) {
    type InProcess = (A::InProcess, B::InProcess);

    fn add(&mut self, state: &mut Self::InProcess, batch: &mut Batch) -> Result<()> {
        self.0.add(&mut state.0, batch)?;
        self.1.add(&mut state.1, batch)
    }

    fn end_process(&mut self, state: Self::InProcess, process: &Process) -> Result<()> {
        self.0.end_process(state.0, process)?;
        self.1.end_process(state.1, process)
    }

    fn merge(&mut self, other: Self) {
        self.0.merge(other.0);
        self.1.merge(other.1);
    }
}

pub fn over_process<F: Fold>(trace: &Trace, process: &Process, fold: &mut F) -> Result<()> {
    let mut batches = trace.batches_of(process.id);
    let mut state = F::InProcess::default();
    while let Some(batch) = batches.advance()? {
        fold.add(&mut state, batch)?;
    }
    fold.end_process(state, process)
}

pub fn over_trace<F: Fold>(trace: &Trace, new: impl Fn() -> F + Sync) -> Result<F> {
    let folds = trace.share_out_processes(MAX_WORKERS, &new, |fold, process| {
        over_process(trace, process, fold)
    })?;
    let merge = |mut fold: F, other| {
        fold.merge(other);
        fold
    };
    Ok(folds.into_iter().reduce(merge).unwrap_or_else(new))
}
