//! Finds what each thread and stream of one process was in at its end.
//!
//! A thread's stack comes from its unfinished spans. Where the agent saw the thread stuck, it also
//! noted the line that each Python frame had reached. A thread with neither has its last sample.

use std::collections::BTreeMap;
use std::sync::Arc;

use lanescope_model::{Batch, DeviceOp, Process, SiteRef, Sites, SpanKind};
use rustc_hash::FxHashMap;

use super::{Frame, StreamState, ThreadState};
use crate::why::Place;

/// Past this many streams, those that have been quiet for longest are left out.
const MAX_STREAMS: usize = 10_000;
/// An older sample says nothing of the end.
const SAMPLE_AGE_NS: i64 = 1_000_000_000;

#[derive(Default)]
struct ThreadEvidence {
    name: Option<String>,
    spans: Vec<Frame>,
    /// The time at which the thread was seen stuck, and its Python frames then, the innermost
    /// first.
    stuck: Option<(i64, Vec<Frame>)>,
    sample: Vec<Frame>,
}

#[derive(Default)]
pub struct Stacks {
    threads: BTreeMap<u32, ThreadEvidence>,
    /// For each thread, the end of its latest finished span.
    last_ends: FxHashMap<u32, i64>,
    streams: BTreeMap<(Arc<str>, u64), StreamState>,
    pub pending_launches: u64,
    pub oldest_launch: Option<Place>,
}

fn place(sites: &Sites, name: SiteRef, location: SiteRef) -> Place {
    let file = sites[location].file.as_deref().map(String::from);
    let line = sites[location].line;
    Place {
        name: sites[name].name.to_string(),
        file,
        line,
    }
}

fn frame(sites: &Sites, kind: &'static str, name: SiteRef, location: SiteRef) -> Frame {
    let place = place(sites, name, location);
    Frame {
        kind,
        place,
        reached: name != location,
        library: sites[name].is_library,
        start_ns: None,
    }
}

impl Stacks {
    pub fn add(&mut self, batch: &Batch, process: &Process) {
        let sites = &batch.sites;
        for spans in batch.spans.chunk_by(|one, next| one.tid == next.tid) {
            if let Some(last) = spans.iter().rfind(|span| !span.unfinished) {
                self.last_ends.insert(last.tid, last.end_ns);
            }
        }
        let open = batch
            .spans
            .iter()
            .filter(|span| span.unfinished && !span.detached && span.end_ns >= process.end_ns);
        for span in open {
            let frame = Frame {
                start_ns: Some(span.start_ns),
                ..frame(sites, span.kind.name(), span.site, span.location)
            };
            self.threads.entry(span.tid).or_default().spans.push(frame);
        }
        for stuck in &batch.blocked_threads {
            let frames = stuck.frames.iter().map(|site| Frame {
                reached: true,
                ..frame(sites, SpanKind::Python.name(), *site, *site)
            });
            self.threads.entry(stuck.tid).or_default().stuck =
                Some((stuck.time_ns, frames.collect()));
        }
        for sample in batch.samples.iter().filter(|sample| {
            process.exit != Some(0) && sample.time_ns > process.end_ns - SAMPLE_AGE_NS
        }) {
            let lines = [sample.location]
                .into_iter()
                .map(Some)
                .chain(std::iter::repeat(None));
            let frames = sample
                .functions
                .iter()
                .rev()
                .zip(lines)
                .map(|(site, line)| frame(sites, "sample", *site, line.unwrap_or(*site)));
            self.threads.entry(sample.tid).or_default().sample = frames.collect();
        }
        for thread in &batch.threads {
            self.threads
                .entry(thread.tid)
                .and_modify(|evidence| evidence.name = Some(thread.name.clone()));
        }
        self.add_ops(batch);
    }

    fn stream(&mut self, op: &DeviceOp) -> &mut StreamState {
        self.streams
            .entry((op.device.clone(), op.stream))
            .or_insert_with(|| StreamState {
                device: op.device.to_string(),
                stream: op.stream,
                pending: None,
                launch_ns: None,
                last_finished: None,
                last_end_ns: None,
            })
    }

    fn add_ops(&mut self, batch: &Batch) {
        if self.streams.len() > MAX_STREAMS {
            let mut ends: Vec<_> = self
                .streams
                .values()
                .map(|stream| stream.last_end_ns)
                .collect();
            let middle = ends.len() / 2;
            let median_ns = *ends.select_nth_unstable(middle).1;
            self.streams
                .retain(|_, stream| stream.last_end_ns > median_ns || stream.pending.is_some());
        }
        for op in batch.device_ops.iter().rev() {
            let stream = self.stream(op);
            if stream.last_end_ns < Some(op.end_ns) {
                stream.last_finished = Some(place(&batch.sites, op.site, op.location));
                stream.last_end_ns = Some(op.end_ns);
            }
        }
        let Some(backlog) = &batch.backlog else {
            return;
        };
        for op in &backlog.ops {
            let stream = self.stream(op);
            stream.pending = Some(place(&batch.sites, op.site, op.location));
            stream.launch_ns = op.launch.map(|launch| launch.time_ns);
        }
        self.pending_launches = backlog.launches;
        self.oldest_launch = backlog.oldest.map(|(_, line)| Place {
            name: "launch".into(),
            ..place(&batch.sites, line, line)
        });
    }

    /// Returns the threads with the main one first, and the streams with those that are held up
    /// first.
    pub fn finish(self, process: &Process) -> (Vec<ThreadState>, Vec<StreamState>) {
        let thread = |(tid, mut evidence): (u32, ThreadEvidence)| {
            evidence
                .spans
                .sort_by_key(|frame| std::cmp::Reverse(frame.start_ns));
            let since_ns = evidence
                .spans
                .first()
                .and_then(|frame| frame.start_ns)
                .max(self.last_ends.get(&tid).copied());
            let mut frames = match evidence.stuck {
                Some((time_ns, lines)) => with_lines(evidence.spans, lines, time_ns),
                None => evidence.spans,
            };
            if frames.is_empty() {
                frames = evidence.sample;
            }
            ThreadState {
                tid,
                name: evidence.name,
                since_ns,
                frames,
            }
        };
        let mut threads: Vec<_> = self
            .threads
            .into_iter()
            .map(thread)
            .filter(|thread| !thread.frames.is_empty())
            .collect();
        threads.sort_by_key(|thread| thread.tid != process.pid);
        let mut streams: Vec<_> = self.streams.into_values().collect();
        streams.sort_by_key(|stream| {
            (
                stream.pending.is_none(),
                std::cmp::Reverse(stream.last_end_ns),
            )
        });
        (threads, streams)
    }
}

/// Gives the spans the lines that they had reached at `time_ns`, and adds the frames that have no
/// span. Both lists have the innermost first.
fn with_lines(spans: Vec<Frame>, lines: Vec<Frame>, time_ns: i64) -> Vec<Frame> {
    let mut frames = spans.clone();
    let mut next = frames
        .iter()
        .take_while(|frame| frame.kind == SpanKind::Api.name())
        .count();
    for line in lines {
        let is_same = |frame: &Frame| {
            (&frame.place.name, &frame.place.file) == (&line.place.name, &line.place.file)
        };
        match frames[next..].iter().position(is_same) {
            Some(skipped) => {
                next += skipped;
                frames[next] = Frame {
                    start_ns: frames[next].start_ns,
                    ..line
                };
            }
            // The thread has moved on since.
            None if spans
                .first()
                .is_some_and(|top| top.kind == line.kind && top.start_ns > Some(time_ns)) =>
            {
                return spans;
            }
            None => frames.insert(next, line),
        }
        next += 1;
    }
    frames
}
