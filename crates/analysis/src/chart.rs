//! Makes a flame chart of one thread's samples: a function is one slice for as long as samples in a
//! row show it.

use lanescope_model::Sample;

/// Samples are in a row unless the time between them is more than this many times the later one's
/// weight.
const MAX_STRETCH: i64 = 2;

/// A stretch of time in which every sample had `function` at this depth.
pub struct Slice<F> {
    pub function: F,
    pub depth: usize,
    pub start_ns: i64,
    pub end_ns: i64,
}

/// The chart of one thread as it is built. `F` identifies a function.
pub struct Chart<F> {
    /// The functions of the last sample, from the root, each with the start of its slice.
    open: Vec<(F, i64)>,
    end_ns: i64,
}

impl<F> Default for Chart<F> {
    fn default() -> Self {
        Self {
            open: Vec::new(),
            end_ns: i64::MIN,
        }
    }
}

impl<F: Copy + PartialEq> Chart<F> {
    /// Takes the next sample and its `stack`, from the root. Returns the slices that it ends, the
    /// innermost first.
    pub fn add(&mut self, sample: &Sample, stack: &[F]) -> Vec<Slice<F>> {
        if sample.time_ns <= self.end_ns {
            return Vec::new();
        }
        let (start_ns, kept) =
            if sample.time_ns.saturating_sub(self.end_ns) <= MAX_STRETCH * sample.weight_ns {
                (
                    self.end_ns,
                    self.open
                        .iter()
                        .zip(stack)
                        .take_while(|((open, _), next)| open == *next)
                        .count(),
                )
            } else {
                (sample.time_ns - sample.weight_ns, 0)
            };
        let ended = self.close(kept);
        // A callee starts strictly later than its caller, which is how viewers tell them apart.
        self.open
            .extend(stack.iter().copied().zip(start_ns..).skip(kept));
        self.end_ns = sample.time_ns;
        ended
    }

    pub fn finish(mut self) -> Vec<Slice<F>> {
        self.close(0)
    }

    fn close(&mut self, kept: usize) -> Vec<Slice<F>> {
        let end_ns = self.end_ns;
        let ended = self.open.drain(kept..).enumerate().rev();
        let slice = |(index, (function, start_ns))| Slice {
            function,
            depth: kept + index,
            start_ns,
            end_ns,
        };
        ended
            .map(slice)
            .filter(|slice| slice.start_ns < end_ns)
            .collect()
    }
}
