//! Hands the records of waits to [`Waits`], with all that it needs to make their rows.

use lanescope_model::Batch;

use super::State;
use crate::run::waits::{Context, Waits};

impl State {
    pub(super) fn with_waits(&mut self, batch: &mut Batch, work: impl FnOnce(&mut Waits, Context)) {
        let context = Context {
            process: &self.process,
            clock: &mut self.clock,
            definitions: &self.definitions,
            batch,
        };
        work(&mut self.waits, context);
    }

    /// Adds the waits that never ended. A Python thread's line is the innermost of the user's at
    /// which it was seen to be blocked.
    pub(super) fn finish_waits(&mut self, batch: &mut Batch) {
        let blocked_threads = std::mem::take(&mut self.blocked_threads);
        let line_of = |tid, since_ns| {
            let thread = blocked_threads.get(&tid)?;
            let frames = (thread.seen_ns >= since_ns).then(|| thread.frames())?;
            frames.min_by_key(|frame| frame.is_library)
        };
        self.with_waits(batch, |waits, context| waits.finish(line_of, context));
    }
}
