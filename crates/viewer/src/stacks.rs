//! The call trees of a window, of calls and of samples. Flame graphs and a range's statistics are
//! both made from them.

use std::io;

use anyhow::Result;
use lanescope_analysis::call_tree::{
    CallTree, Edges, Sink, SpanSink, Times, sum_playback, sum_spans,
};
use lanescope_analysis::nesting::{self, Kind, Playback};
use lanescope_model::{Process, Sites, Span};
use lanescope_store::Trace;

use crate::index::{LabelIds, Labeller, Lane, LaneKind, Reader};
use crate::time::{Origin, Window};

/// Narrows a window to the time from which a flight recorder has all of the process's events.
/// Returns `None` if nothing is left of it.
pub fn kept_part(trace: &Trace, process: &Process, window: Window) -> Option<Window> {
    let kept_from_ns = process
        .kept_from_ns
        .map(|time_ns| Origin::of(trace).to_page(time_ns));
    let from_ns = kept_from_ns.map_or(window.from_ns, |time_ns| time_ns.max(window.from_ns));
    (from_ns <= window.to_ns).then_some(Window { from_ns, ..window })
}

/// Sums a process's calls and markers from the store. The tree's labels are label ids.
pub fn sum_calls(
    trace: &Trace,
    process: &Process,
    window: Window,
    ids: &impl LabelIds,
    sink: &mut impl Sink,
) -> Result<()> {
    let Some(window) = kept_part(trace, process, window) else {
        return Ok(());
    };
    let mut sink = Labelling {
        sink,
        ids,
        labeller: Labeller::default(),
    };
    sum_spans(
        trace,
        process,
        &Origin::of(trace).to_trace(window),
        Edges::Clipped,
        &mut sink,
    )
    .map(drop)
}

/// Sums the slices of a lane of samples, and does nothing for any other lane.
pub fn sum_samples(
    trace: &Trace,
    lane: &Lane,
    file: &Reader,
    window: Window,
    sink: &mut impl Sink,
) -> Result<()> {
    let window = kept_part(trace, trace.process(lane.process), window);
    let Some(window) = window.filter(|_| lane.key.kind() == LaneKind::Samples) else {
        return Ok(());
    };
    let mut playback = Playback::default();
    lane.each_listed_item(file, window, |slice| {
        playback.push(
            &(),
            nesting::Item::span(Kind::Call, slice.label.0, slice.start_ns, slice.end_ns),
        )
    })?;
    Ok(sum_playback(
        playback,
        &(window.from_ns..=window.to_ns),
        sink,
    )?)
}

struct Labelling<'a, S, I> {
    sink: &'a mut S,
    ids: &'a I,
    labeller: Labeller,
}

impl<S: Sink, I> Sink for Labelling<'_, S, I> {
    fn take(&mut self, tree: &CallTree<u32>, times: &[Times]) -> io::Result<()> {
        self.sink.take(tree, times)
    }
}

impl<S: Sink, I: LabelIds> SpanSink for Labelling<'_, S, I> {
    #[inline]
    fn label(&mut self, sites: &Sites, span: &Span) -> io::Result<u32> {
        Ok(self.labeller.of_span(span, sites, self.ids).0)
    }
}
