//! Tells which processes are the program and what its steps are, without drawing any findings.

use lanescope_model::{ProcessId, Step};
use lanescope_store::Trace;

use super::program::{Model, members};
use super::{Explainer, StepTimes};
use crate::{Error, Result, fold};

/// The program's processes and their steps.
///
/// Each rank's process is chosen among that rank's alone. So the trace may be a share of a job, as
/// long as it has whole ranks.
pub struct Outline {
    model: Model,
    /// The processes that are the program, one for each rank and in their order.
    pub program: Vec<ProcessId>,
    /// The steps of the program's first process, if it has any.
    pub step_times: Option<StepTimes>,
}

impl Outline {
    pub fn of(trace: &Trace) -> Result<Self> {
        Self::new(
            fold::over_trace(trace, || Explainer::for_outline(trace))?,
            trace,
        )
    }

    /// Takes an explainer that has read all of the trace.
    pub(crate) fn new(mut explainer: Explainer<()>, trace: &Trace) -> Result<Self> {
        let (model, _) = explainer.take_model()?;
        let tracks = members::of(&model, trace);
        let steps = tracks.first().and_then(|track| track.steps.as_ref());
        Ok(Self {
            program: tracks.iter().map(|track| track.process).collect(),
            step_times: steps.map(|steps| steps.times.clone()),
            model,
        })
    }

    /// Lists the steps of the program, by process and then in order of time.
    pub fn steps(&self) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for track in &self.model.tracks {
            if self.program.contains(&track.process) {
                steps.append(&mut self.model.steps_of(track).map_err(Error::Spill)?);
            }
        }
        Ok(steps)
    }
}
