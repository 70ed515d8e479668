//! Finds the self time that each function spent within an import.
//!
//! An import is known only once it ends, which is after all the calls within it.

use lanescope_model::{Span, SpanKind};

use super::ended::Logs;
use super::{FunctionId, Purpose};

#[derive(Default)]
pub struct Imports(Logs);

impl Imports {
    /// Takes a batch's spans, and asks `identify` about each of them. Whenever an import ends,
    /// `found` gets its thread, and each function in it with some of that function's self time.
    #[inline]
    pub fn add(
        &mut self,
        spans: &[Span],
        mut identify: impl FnMut(&Span) -> (FunctionId, Purpose),
        mut found: impl FnMut(u32, FunctionId, i64),
    ) {
        self.0.each(spans, |span, log| {
            if span.kind == SpanKind::Marker {
                return;
            }
            let (function, purpose) = identify(span);
            log.push(function, span.self_ns);
            if purpose == Purpose::Import {
                for entry in log.take_latest() {
                    found(span.tid, entry.key, entry.time_ns);
                }
            }
        });
    }
}
